"""Fetching an encoder from the Hugging Face hub or a folder, and making sure that it is the one that was meant."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash

from semdec.config import Pooling
from semdec.errors import SemdecError, summary
from semdec.frozen.source import FrozenEncoder
from semdec.frozen.vocabulary import table_of
from semdec.kernels import has_bf16
from semdec.shards.manifest import EncoderInfo
from semdec.shards.storage import Location, Place

log = logging.getLogger("semdec")

# Data A is normalized, so dividing by the root of the length is the same as the mean.
_POOLINGS: dict[str, Pooling] = {"cls": "cls", "mean": "mean", "mean_sqrt_len": "mean", "lasttoken": "last"}


@dataclass(frozen=True)
class Pretrained:
    name: str
    revision: str
    trust_remote_code: bool

    @staticmethod
    def find(name: str, commit: str | None, trust_remote_code: bool) -> "Pretrained":
        """A folder as it is now, or a hub model at this commit or else its latest."""
        if Path(name).is_dir():
            return Pretrained(str(Path(name).resolve()), _hash_folder(Path(name)), trust_remote_code)
        from transformers.utils import cached_file

        with _explained(name):
            return Pretrained(name, commit or Path(cached_file(name, "config.json")).parent.name, trust_remote_code)

    @staticmethod
    def recorded(info: EncoderInfo, home: Place, trust_remote_code: bool) -> "Pretrained":
        """The encoder that the shard set or model folder `home` names. A folder may have moved into `home`."""
        if not Path(info.name).is_absolute():
            return Pretrained(info.name, info.revision, trust_remote_code)
        inside = Location(home) / "encoder"
        for folder in filter(None, (inside.local, Path(info.name))):
            if _hash_folder(folder) == info.revision:
                return Pretrained(str(folder.resolve()), info.revision, trust_remote_code)
        raise SemdecError(
            f"the encoder in {info.name} is missing, or is not the one that the shards were built with.",
            "Put the original files there" + (f", or in {inside}." if inside.local else "."),
        )

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return self._load(AutoTokenizer)

    def settings(self, name: str) -> Any:
        """One of its JSON files, or None if it has no such file."""
        from transformers.utils import cached_file

        with _explained(self.name):
            try:
                path = cached_file(self.name, name, revision=None if Path(self.name).is_absolute() else self.revision)
            except OSError:
                return None
            return json.loads(Path(path).read_bytes()) if path else None

    def encoder(
        self, pooling: Pooling | None, device: torch.device, layer: int | None = None
    ) -> tuple[FrozenEncoder, torch.dtype]:
        """The encoder, and the precision of its weights on disk. Only a GPU that has it computes in that."""
        from transformers import AutoModel

        model, report = self._load(AutoModel, dtype="auto", use_safetensors=True, output_loading_info=True)
        if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
            log.warning(
                f"{self.name} has no weights for {len(missing)} tensors, such as {missing[0]}: they are random."
            )
        encoder = FrozenEncoder(model, pooling)
        dtype = table_of(encoder.model).dtype
        keeps_dtype = device.type == "cuda" and (dtype != torch.bfloat16 or has_bf16(device))
        encoder.model.to(device, None if keeps_dtype else torch.float32)
        with _explained(self.name, self.trust_remote_code):  # code for another transformers may load, and not run
            mask = torch.ones(2, 8, dtype=torch.long, device=device).tril(6)
            encoder.padded(mask, mask)
        if layer is not None:
            encoder.take_b_from(layer)
        return encoder, dtype

    def _load(self, auto_class: Any, **options: Any) -> Any:
        revision = None if Path(self.name).is_absolute() else self.revision
        with _explained(self.name, self.trust_remote_code):
            return auto_class.from_pretrained(
                self.name, revision=revision, trust_remote_code=self.trust_remote_code, **options
            )


def load_encoder(
    info: EncoderInfo, home: Place, trust_remote_code: bool, device: torch.device, needs_a: bool = True
) -> FrozenEncoder:
    """The encoder that the shard set or model folder `home` records."""
    encoder, _ = Pretrained.recorded(info, home, trust_remote_code).encoder(info.pooling, device, info.layer)
    if not needs_a:
        encoder.drop_later_layers()
    return encoder


def own_pooling(pretrained: Pretrained) -> Pooling | None:
    """How a sentence-transformers model pools, or None for any other. Warns of what else it does to its vector."""
    modules = {m["type"].rpartition(".")[2]: m["path"] for m in pretrained.settings("modules.json") or []}
    if "Pooling" not in modules:
        return None
    settings = pretrained.settings(f"{modules['Pooling']}/config.json") or {}
    named = settings.get("pooling_mode") or [key for key, on in settings.items() if key.startswith("pooling_") and on]
    keys = [named] if isinstance(named, str) else named
    modes = [key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token") for key in keys]
    pooling = _POOLINGS.get(modes[0]) if len(modes) == 1 else None

    prompts = (pretrained.settings("config_sentence_transformers.json") or {}).get("prompts") or {}
    left_out = [] if pooling else [f"its pooling ({' and '.join(modes)}), for which the mean stands in"]
    left_out += [f"its {name} module" for name in sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"})]
    left_out += [f"its prompt {prompt!r}" for prompt in sorted(set(filter(None, prompts.values())))[:2]]
    if left_out:
        log.warning(f"Data A is not quite {pretrained.name}'s own vector. It leaves out {', '.join(left_out)}.")
    return pooling


def _hash_folder(folder: Path) -> str:
    digest = xxhash.xxh3_128()
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("*.py"), *folder.glob("config.json")]):
        with path.open("rb") as file:
            while chunk := file.read(1 << 24):
                digest.update(chunk)
    return digest.hexdigest()


@contextmanager
def _explained(name: str, runs_remote_code: bool = False) -> Iterator[None]:
    """Keep transformers quiet but for its downloads, and turn its failures into short errors."""
    import transformers
    from huggingface_hub.utils import enable_progress_bars

    settings = transformers.utils.logging
    verbosity, bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity_error()
    if bars:
        settings.disable_progress_bar()
        enable_progress_bars()  # the hub's, which went off with those of transformers
    try:
        yield
    except Exception as error:  # a model's own code can raise anything
        if "trust_remote_code" in str(error) and not runs_remote_code:
            raise SemdecError(
                f"the encoder {name} comes with Python code of its own.",
                "Read that code, then pass --trust_remote_code (in Python, trust_remote_code=True) to run it.",
            ) from error
        remedy = "Check its name, the network and your hub login, or name a folder with safetensors weights."
        if runs_remote_code and not isinstance(error, OSError) and not transformers.__version__.startswith("4."):
            remedy = (
                "Its code may need transformers 4. Install semdec's extra [semantic-lite], or 'transformers==4.57.*'."
            )
        raise SemdecError(f"cannot load the encoder {name}: {summary(error)}.", remedy) from error
    finally:
        settings.set_verbosity(verbosity)
        if bars:
            settings.enable_progress_bar()
