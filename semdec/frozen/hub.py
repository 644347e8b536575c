"""Fetching an encoder from the Hugging Face hub or a folder, and making sure that it is the one that was meant."""

import json
import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from semdec.config import Pooling
from semdec.errors import SemdecError, summary
from semdec.frozen.source import FrozenEncoder
from semdec.frozen.trials import ignores_padding, needs_any, text_part
from semdec.frozen.vocabulary import table_of
from semdec.kernels import has_bf16
from semdec.shards.manifest import EncoderInfo, VocabularyInfo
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
            return Pretrained(str(Path(name).resolve()), _revisions(Path(name))[-1], trust_remote_code)
        from transformers.utils import cached_file

        with _explained(name):
            return Pretrained(name, commit or Path(cached_file(name, "config.json")).parent.name, trust_remote_code)

    @staticmethod
    def recorded(info: EncoderInfo | VocabularyInfo, home: Place, trust_remote_code: bool) -> "Pretrained":
        """The model that the shard set or model folder `home` names. A folder may have moved into `home`."""
        if not Path(info.name).is_absolute():
            return Pretrained(info.name, info.revision, trust_remote_code)
        role = "encoder" if isinstance(info, EncoderInfo) else "vocabulary"
        inside = Location(home) / role
        for folder in filter(None, (inside.local, Path(info.name))):
            if info.revision in _revisions(folder):
                return Pretrained(str(folder.resolve()), info.revision, trust_remote_code)
        raise SemdecError(
            f"the {role} in {info.name} is missing, or is not the one that the shards were built with.",
            "Put the original files there" + (f", or in {inside}." if inside.local else "."),
        )

    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        folder = Path(self.name)  # without these files, transformers fails, or makes a tokenizer of special tokens
        if folder.is_absolute() and not any(any(folder.glob(name)) for name in ("token*", "vocab*", "*.model")):
            raise self._no_tokenizer()
        tokenizer = self._load(AutoTokenizer)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise SemdecError(f"{self.name} has no fast tokenizer.", "Use an encoder that has a tokenizer.json.")
        if len(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)) <= 1:
            raise self._no_tokenizer()
        return tokenizer

    def _no_tokenizer(self) -> SemdecError:
        return SemdecError(f"{self.name} has no tokenizer files.", "Save its tokenizer there with `save_pretrained`.")

    def settings(self, name: str) -> Any:
        """One of its JSON files, or None if it has no such file."""
        from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache

        try:
            if Path(self.name).is_absolute():
                return json.loads(path.read_bytes()) if (path := Path(self.name, name)).exists() else None
            if try_to_load_from_cache(self.name, name, revision=self.revision) is _CACHED_NO_EXIST:
                return None
            return json.loads(Path(hf_hub_download(self.name, name, revision=self.revision)).read_bytes())
        except Exception as error:  # the hub, the network and a damaged file each raise their own
            responses = (getattr(e, "response", None) for e in (error, error.__cause__))  # a mirror's is wrapped
            if any(getattr(response, "status_code", None) == 404 for response in responses):
                return None
            raise SemdecError(
                f"cannot read {name} of {self.name}, which would say how it pools: {summary(error)}.",
                "Try again with a network, or pass --pooling (most encoders have mean).",
            ) from error

    def encoder(
        self, pooling: Pooling | None, device: torch.device, layer: int | None = None
    ) -> tuple[FrozenEncoder, torch.dtype]:
        """The encoder, and the precision of its weights on disk. Only a GPU that has it computes in that."""
        from transformers import AutoModel

        if _adapter_of(Path(self.name)) and not find_spec("peft"):
            raise SemdecError(f"{self.name} holds an adapter.", "Install peft, or merge the adapter into its base.")
        model, report = self._load(AutoModel, dtype="auto", use_safetensors=True, output_loading_info=True)
        dtypes = {weight: weight.dtype for weight in model.parameters()}
        keeps_dtype = device.type == "cuda" and (torch.bfloat16 not in dtypes.values() or has_bf16(device))

        def on_device(part: torch.nn.Module) -> FrozenEncoder:
            encoder = FrozenEncoder(part, pooling)
            encoder.model.to(device, None if keeps_dtype else torch.float32)
            return encoder

        with _explained(self.name, self.trust_remote_code):  # code for another transformers may load, and not run
            encoder = text_part(model, on_device)
        if type(encoder.model) is not type(model):
            log.info(f"Of {self.name}, a {type(model).__name__}, the {type(encoder.model).__name__} reads the text.")
        missing = {name: weight for name, weight in model.named_parameters() if name in report["missing_keys"]}
        if needs_any(encoder, missing.values()):
            unused = "".join(f", and has {name} unused" for name in sorted(report["unexpected_keys"])[:1])
            raise SemdecError(
                f"{self.name} has no weights for {len(missing)} tensors, such as {min(missing)}{unused}.",
                "Save it with `save_pretrained` of the model itself, and not of a compiled or wrapped one.",
            )
        encoder.may_pad = ignores_padding(encoder)
        if layer is not None:
            encoder.take_b_from(layer)
        return encoder, dtypes[table_of(encoder.model)]

    def table(self) -> Tensor:
        """On the host, in its precision on disk."""
        encoder, dtype = self.encoder(None, torch.device("cpu"))
        return table_of(encoder.model).detach().to(dtype)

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

    left_out = [] if pooling else [f"its pooling ({' and '.join(modes)}), for which the mean stands in"]
    left_out += [f"its {name} module" for name in sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"})]
    if left_out:
        log.warning(f"Data A is not quite {pretrained.name}'s own vector. It leaves out {', '.join(left_out)}.")
    return pooling


def suggest_prompts(pretrained: Pretrained) -> None:
    """Those of a sentence-transformers model, with its default first."""
    with suppress(SemdecError):  # offline, a build with --pooling goes on without them
        settings = pretrained.settings("config_sentence_transformers.json") or {}
        prompts = {name: text for name, text in (settings.get("prompts") or {}).items() if text}
        names = sorted(prompts, key=lambda name: name != settings.get("default_prompt_name"))[:4]
        if flags := [f"--prefix {shlex.quote(prompts[name])} for its prompt {name!r}" for name in names]:
            log.warning(f"{pretrained.name} was trained with prompts, and gets none.\nPass {', or '.join(flags)}.")


def _adapter_of(folder: Path) -> Path | None:
    return path if folder.is_absolute() and (path := folder / "adapter_config.json").is_file() else None


def _revisions(folder: Path) -> list[str]:
    """A hash of the folder, and for an adapter a second that covers its base too. Sets of format 1 have the first."""
    own = _hash_folder(folder)
    if not (adapter := _adapter_of(folder.absolute())):
        return [own]
    with _explained(str(folder)):
        base = json.loads(adapter.read_bytes())["base_model_name_or_path"]
    theirs = "" if (folder / "config.json").exists() else Pretrained.find(base, None, False).revision
    return [own, xxhash.xxh3_128_hexdigest(adapter.read_bytes() + (own + theirs).encode())]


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
        if "tiktoken` file" in str(error) or "sentencepiece" in str(error).lower():  # transformers tries both
            cause = f"cannot read the tokenizer of {name}, which is in a .model file."
            raise SemdecError(cause, "Run `pip install sentencepiece protobuf`.") from error
        if "safetensors" in str(error) and isinstance(error, OSError):
            remedy = (
                "semdec unpickles nothing. If you trust its .bin file, convert it: load the model and its tokenizer\n"
                "with transformers, and call `save_pretrained` of both on a new folder."
            )
        elif runs_remote_code and not isinstance(error, OSError) and not transformers.__version__.startswith("4."):
            remedy = (
                "Its code may need transformers 4. Install semdec's extra [semantic-lite], or 'transformers==4.57.*'."
            )
        raise SemdecError(f"cannot load the encoder {name}: {summary(error)}.", remedy) from error
    finally:
        settings.set_verbosity(verbosity)
        if bars:
            settings.enable_progress_bar()
