"""Fetching an encoder from the Hugging Face hub or a folder, and making sure that it is the one that was meant."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from semdec.device.kernels import has_bf16
from semdec.errors import SemdecError, quoted, summary
from semdec.frozen.byte_level import byte_level_table
from semdec.frozen.revisions import adapter_of, folder_revisions
from semdec.frozen.sentences import SentenceEncoder
from semdec.frozen.source import FrozenEncoder
from semdec.frozen.trials import ignores_padding, needs_any, text_part
from semdec.frozen.vocabulary import BYTE_LEVEL, table_of
from semdec.settings.run import Pooling
from semdec.shards.manifest import EncoderInfo, VocabularyInfo
from semdec.shards.storage import Location, Place

log = logging.getLogger("semdec")

_WITHOUT_WEIGHTS = "Transformer", "Pooling", "Normalize", "Dropout"  # of sentence-transformers' modules


@dataclass(frozen=True)
class Pretrained:
    name: str
    revision: str
    trust_remote_code: bool

    @staticmethod
    def find(name: str, commit: str | None, trust_remote_code: bool) -> "Pretrained":
        """A folder as it is now, or a hub model at this revision or else its latest."""
        if Path(name).is_dir():
            name, revisions = str(Path(name).resolve()), folder_revisions(Path(name), _latest)
            if commit and commit.partition("+")[0] in revisions:
                return Pretrained(name, commit, trust_remote_code)
            found = Pretrained(name, revisions[-1], trust_remote_code)
        elif commit:
            return Pretrained(name, commit, trust_remote_code)
        else:
            found = Pretrained(name, _latest(name), trust_remote_code)
        commits = [_latest(*file) for file in sorted(dict(found._foreign_code().values()).items())]
        return replace(found, revision="+".join([found.revision, *commits]))

    @staticmethod
    def recorded(info: EncoderInfo | VocabularyInfo, home: Place, trust_remote_code: bool) -> "Pretrained":
        """The model that the shard set or model folder `home` names. A folder may have moved into `home`."""
        if not Path(info.name).is_absolute():
            return Pretrained(info.name, info.revision, trust_remote_code)
        role = "encoder" if isinstance(info, EncoderInfo) else "vocabulary"
        inside = Location(home) / role
        for folder in filter(None, (inside.local, Path(info.name))):
            if info.revision.partition("+")[0] in folder_revisions(folder, _latest):
                return Pretrained(str(folder.resolve()), info.revision, trust_remote_code)
        is_elsewhere = inside.local and inside.local.resolve() != Path(info.name)
        raise SemdecError(
            f"the {role} in {info.name} is missing, or is not the one that the shards were built with.",
            "Put the original files there" + (f", or in {inside}." if is_elsewhere else "."),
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
        try:
            return json.loads(path.read_bytes()) if (path := self._file(name)) else None
        except Exception as error:  # the hub, the network and a damaged file each raise their own
            raise SemdecError(
                f"cannot read {name} of {self.name}, which would say how it pools: {summary(error)}.",
                "Try again with a network, or pass --pooling (most encoders have mean).",
            ) from error

    def check_reads_text(self) -> None:
        """Whisper's decoder, for one, takes ids too, and would be given the name of a sound's file."""
        import transformers

        config = self._load(transformers.AutoConfig) if not adapter_of(Path(self.name)) else None
        kind = transformers.MODEL_MAPPING.get(type(config), None)
        reads = getattr(kind, "main_input_name", "input_ids")
        if reads != "input_ids" and not getattr(config, "text_config", None):
            raise SemdecError(
                f"{self.name} reads {'pictures' if 'pixel' in reads else 'sound'} ({reads}), and no text.",
                "Save its features as .npy files, and name those in a --columns.data_b.",
            )

    def has_sentence_modules(self) -> bool:
        return any(module["type"].endswith(".Pooling") for module in self.settings("modules.json") or [])

    def sentence_encoder(self, prefix: str | None, device: torch.device) -> SentenceEncoder:
        """As `encoder`, through sentence-transformers."""
        from sentence_transformers import SentenceTransformer

        self._check_modules()
        options = {"dtype": "auto", "use_safetensors": True} | self._pinned("AutoModel")
        with _explained(self.name, self.trust_remote_code):
            model = SentenceTransformer(
                self.name,
                device="cpu",
                revision=self._commit,
                trust_remote_code=self.trust_remote_code,
                model_kwargs=options,
                config_kwargs=self._pinned("AutoConfig"),
                processor_kwargs=self._pinned("AutoTokenizer"),
            )
            encoder = SentenceEncoder(model.to(device, _computing_dtype(model, device)), prefix)
            encoder.may_pad = ignores_padding(encoder)
        return encoder

    def encoder(self, pooling: Pooling | None, device: torch.device) -> tuple[FrozenEncoder, torch.dtype]:
        """The encoder, and the precision of its weights on disk."""
        from transformers import AutoModel

        if adapter_of(Path(self.name)) and not find_spec("peft"):
            raise SemdecError(f"{self.name} holds an adapter.", "Install peft, or merge the adapter into its base.")
        model, report = self._load(AutoModel, dtype="auto", use_safetensors=True, output_loading_info=True)
        dtypes = {weight: weight.dtype for weight in model.parameters()}
        computing = _computing_dtype(model, device)

        def on_device(part: torch.nn.Module) -> FrozenEncoder:
            encoder = FrozenEncoder(part, pooling)
            encoder.model.to(device, computing)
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
        return encoder, dtypes[table_of(encoder.model)]

    def table(self) -> Tensor:
        """On the host, in its precision on disk."""
        if (self.name, self.revision) == BYTE_LEVEL:
            with _explained(self.name):
                return byte_level_table()
        encoder, dtype = self.encoder(None, torch.device("cpu"))
        return table_of(encoder.model).detach().to(dtype)

    @property
    def _commit(self) -> str | None:
        return None if Path(self.name).is_absolute() else self.revision.partition("+")[0]

    def _load(self, auto_class: Any, **options: Any) -> Any:
        from transformers import AutoConfig

        options |= {"revision": self._commit, "trust_remote_code": self.trust_remote_code}
        if "+" in self.revision and auto_class is not AutoConfig:  # which may have its code in yet another place
            options["config"] = self._load(AutoConfig)
        with _explained(self.name, self.trust_remote_code):
            return auto_class.from_pretrained(self.name, **options, **self._pinned(auto_class.__name__))

    def _file(self, name: str) -> Path | None:
        from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache

        if not self._commit:
            return path if (path := Path(self.name, name)).exists() else None
        if try_to_load_from_cache(self.name, name, revision=self._commit) is _CACHED_NO_EXIST:
            return None
        try:
            return Path(hf_hub_download(self.name, name, revision=self._commit))
        except Exception as error:  # the hub and the network each raise their own
            responses = (getattr(e, "response", None) for e in (error, error.__cause__))  # a mirror's is wrapped
            if any(getattr(response, "status_code", None) == 404 for response in responses):
                return None
            raise

    def _foreign_code(self) -> dict[str, tuple[str, str]]:
        """For each of transformers' classes whose code would come from another repository: that, and the file."""
        found = {}
        for name in ("config.json", "tokenizer_config.json") if self.trust_remote_code else ():
            named = (self.settings(name) or {}).get("auto_map") or {}
            for kind, places in (named if isinstance(named, dict) else {"AutoTokenizer": named}).items():
                repository, _, module = next(filter(None, np.ravel(places))).rpartition("--")
                if repository and kind in ("AutoConfig", "AutoModel", "AutoTokenizer"):
                    found[kind] = repository, f"{module.rpartition('.')[0]}.py"
        return found

    def _pinned(self, kind: str) -> dict[str, str]:
        """The option that keeps this class's code at its recorded commit."""
        if not (commits := self.revision.split("+")[1:]) or kind not in (code := self._foreign_code()):
            return {}
        return {"code_revision": commits[sorted(dict(code.values())).index(code[kind][0])]}

    def _check_modules(self) -> None:
        """sentence-transformers would unpickle a module's weights, and some releases import whatever a folder names."""
        for module in self.settings("modules.json"):
            path, (package, _, kind) = module["path"], module["type"].rpartition(".")
            activation = (
                (self.settings(f"{path}/config.json") or {}).get("activation_function") if kind == "Dense" else ""
            )
            if not package.startswith("sentence_transformers.") or not (activation or "torch.nn.").startswith(
                "torch.nn."
            ):
                if not self.trust_remote_code:
                    raise _untrusted(self.name)
            elif kind not in _WITHOUT_WEIGHTS:
                with _explained(self.name):
                    if not self._file(f"{path}/model.safetensors"):
                        raise SemdecError(
                            f"the {kind} module of {self.name} has no safetensors, and semdec unpickles nothing.",
                            "If you trust it, load it with sentence-transformers and `save` it to a new folder.",
                        )


def load_encoder(
    info: EncoderInfo, home: Place, trust_remote_code: bool, device: torch.device, needs_a: bool = True
) -> FrozenEncoder:
    """The encoder that the shard set or model folder `home` records."""
    pretrained = Pretrained.recorded(info, home, trust_remote_code)
    if info.pooling == "sentence-transformers":
        encoder: FrozenEncoder = pretrained.sentence_encoder(info.prefix or "", device)
    else:
        encoder, _ = pretrained.encoder(info.pooling, device)
    if info.layer is not None:
        encoder.take_b_from(info.layer)
    if not needs_a:
        encoder.drop_later_layers()
    return encoder


def suggest_prompts(pretrained: Pretrained) -> None:
    """Those of a sentence-transformers model that has no default one."""
    prompts = (pretrained.settings("config_sentence_transformers.json") or {}).get("prompts") or {}
    if flags := [f"--prefix {quoted(text)} for its prompt {name!r}" for name, text in prompts.items() if text][:4]:
        log.info(f"{pretrained.name} has prompts, and gets none unless you pass {', or '.join(flags)}.")


def _computing_dtype(model: torch.nn.Module, device: torch.device) -> torch.dtype | None:
    """None for that of its weights on disk. Only a GPU that has it computes in that."""
    has_it = device.type == "cuda" and (has_bf16(device) or all(p.dtype != torch.bfloat16 for p in model.parameters()))
    return None if has_it else torch.float32


def _latest(name: str, file: str = "config.json") -> str:
    """A hub repository's commit."""
    from transformers.utils import cached_file

    with _explained(name):
        return Path(cached_file(name, file)).parents[file.count("/")].name


def _untrusted(name: str) -> SemdecError:
    return SemdecError(
        f"the encoder {name} comes with Python code of its own.",
        "Read that code, then pass --trust_remote_code (in Python, trust_remote_code=True) to run it.",
    )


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
    except SemdecError:
        raise
    except Exception as error:  # a model's own code can raise anything
        if "trust_remote_code" in str(error) and not runs_remote_code:
            raise _untrusted(name) from error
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
