"""Fetching an encoder from the Hugging Face hub or a folder, and making sure that it is the one that was meant."""

import json
import logging
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from semdec.device.kernels import has_bf16
from semdec.errors import SemdecError, quoted, summary
from semdec.frozen.backbone import Backbone
from semdec.frozen.byte_level import byte_level_table
from semdec.frozen.hub_errors import explained, untrusted
from semdec.frozen.media import MediaBackbone
from semdec.frozen.probes import ignores_padding, needs_any, text_part
from semdec.frozen.revisions import ORIGIN, adapter_of, folder_revisions
from semdec.frozen.sentences import SentenceBackbone
from semdec.frozen.text import TextBackbone
from semdec.frozen.vocabulary import BYTE_LEVEL, embedding_matrix_of
from semdec.settings.run import Pooling
from semdec.shards.manifest import EMBEDDING_FILE, NOUNS, EncoderInfo, MediaInfo, MediaKind, VocabularyInfo
from semdec.shards.storage import Location, PathOrUrl

log = logging.getLogger("semdec")

_WITHOUT_WEIGHTS = "Transformer", "Pooling", "Normalize", "Dropout"  # of sentence-transformers' modules
_WITHOUT_AUTO_MODEL = {
    "vision-encoder-decoder": "VisionEncoderDecoderModel",
    "speech-encoder-decoder": "SpeechEncoderDecoderModel",
}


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
    def recorded(info: EncoderInfo | VocabularyInfo, home: PathOrUrl, trust_remote_code: bool) -> "Pretrained":
        """The model that the shard set or model folder `home` names. It may have been copied into `home`."""
        role = "encoder" if isinstance(info, EncoderInfo) else "vocabulary"
        inside = Location(home) / role
        if not Path(info.name).is_absolute():
            if not (inside.local and (inside.local / ORIGIN).exists()):
                return Pretrained(info.name, info.revision, trust_remote_code)
            info = replace(info, name=str(inside.local.resolve()))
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
                f"Name the column of its files with --columns.{'image' if 'pixel' in reads else 'audio'}.",
            )

    def has_sentence_modules(self) -> bool:
        return any(module["type"].endswith(".Pooling") for module in self.settings("modules.json") or [])

    def sentence_encoder(self, prefix: str | None, device: torch.device) -> SentenceBackbone:
        """As `encoder`, through sentence-transformers."""
        with redirect_stdout(sys.stderr):  # with WANDB_MODE=offline this import prints a line, which would spoil --json
            from sentence_transformers import SentenceTransformer

        self._check_modules()
        options = {"dtype": "auto", "use_safetensors": True} | self._pinned("AutoModel")
        with explained(self.name, self.trust_remote_code):
            model = SentenceTransformer(
                self.name,
                device="cpu",
                revision=self._commit,
                trust_remote_code=self.trust_remote_code,
                model_kwargs=options,
                config_kwargs=self._pinned("AutoConfig"),
                processor_kwargs=self._pinned("AutoTokenizer"),
            )
            encoder = SentenceBackbone(model.to(device, _computing_dtype(model, device)), prefix)
            encoder.may_pad = ignores_padding(encoder)
        return encoder

    def encoder(self, pooling: Pooling | None, device: torch.device) -> tuple[TextBackbone, torch.dtype]:
        """The encoder, and the precision of its weights on disk."""
        model, report = self._model()
        dtypes = {weight: weight.dtype for weight in model.parameters()}
        computing = _computing_dtype(model, device)

        def on_device(part: torch.nn.Module) -> TextBackbone:
            encoder = TextBackbone(part, pooling)
            encoder.model.to(device, computing)
            return encoder

        with explained(self.name, self.trust_remote_code):  # code for another transformers may load, and not run
            encoder = text_part(model, on_device)
        if type(encoder.model) is not type(model):
            log.info(f"Of {self.name}, a {type(model).__name__}, the {type(encoder.model).__name__} reads the text.")
        self._check_weights(model, report, encoder)
        encoder.may_pad = ignores_padding(encoder)
        return encoder, dtypes[embedding_matrix_of(encoder.model)]

    def media_info(self, kind: MediaKind) -> MediaInfo:
        """With its processor's settings as they are now."""
        settings = json.loads(self._processor(kind).to_json_string())
        return MediaInfo(kind, {key: x for key, x in settings.items() if not key.endswith(("_type", "_class"))})

    def media_encoder(self, media: MediaInfo, pooling: Pooling | None, device: torch.device) -> MediaBackbone:
        """With no `pooling`, Data A is its own pooled output, or the mean if it has no such weights."""
        processor, model_type = self._processor(media.kind), (self.settings("config.json") or {}).get("model_type", "")
        model, report = self._model(_WITHOUT_AUTO_MODEL.get(model_type, "AutoModel"))
        with explained(self.name, self.trust_remote_code):
            encoder = MediaBackbone.part_of(model.float(), processor.from_dict({**media.processor}), media.kind)
        encoder.model.to(device)
        if media.padded_to:
            encoder.pad_to(media.padded_to)
        self._check_weights(model, report, encoder)
        encoder.pooling = pooling or (None if encoder.has_pooled_output() else "mean")
        return encoder

    def _processor(self, kind: MediaKind) -> Any:
        """For pictures it is Pillow's, so that features do not depend on whether torchvision is installed."""
        import transformers as T

        self._load(T.AutoConfig)  # whose errors say more
        pillow = {"use_fast": False} if T.__version__.startswith("4.") else {"backend": "pil"}
        remedy = f"Pass an --encoder that reads {NOUNS[kind]}, and has a preprocessor_config.json."
        with explained(self.name):
            has_one = any(map(self._file, ("preprocessor_config.json", "processor_config.json")))
        if not has_one:
            raise SemdecError(f"{self.name} has no processor for {NOUNS[kind]}.", remedy)
        try:
            found = (
                self._load(T.AutoImageProcessor, **pillow) if kind == "image" else self._load(T.AutoFeatureExtractor)
            )
        except SemdecError as error:
            if not isinstance(error.__cause__, ValueError) or "trust_remote_code" in str(error):
                raise
            found = None
        if found is None or hasattr(found, "sampling_rate") != (kind == "audio"):
            raise SemdecError(f"{self.name} has no processor for {NOUNS[kind]}.", remedy)
        return found

    def _model(self, kind: str = "AutoModel") -> tuple[Any, dict[str, Any]]:
        """And what transformers reports of its loading."""
        import transformers

        if adapter_of(Path(self.name)) and not find_spec("peft"):
            raise SemdecError(f"{self.name} holds an adapter.", "Install peft, or merge the adapter into its base.")
        return self._load(getattr(transformers, kind), dtype="auto", use_safetensors=True, output_loading_info=True)

    def _check_weights(self, model: Any, report: dict[str, Any], encoder: TextBackbone | MediaBackbone) -> None:
        missing = {name: weight for name, weight in model.named_parameters() if name in report["missing_keys"]}
        if needs_any(encoder, missing.values()):
            unused = "".join(f", and has {name} unused" for name in sorted(report["unexpected_keys"])[:1])
            raise SemdecError(
                f"{self.name} has no weights for {len(missing)} tensors, such as {min(missing)}{unused}.",
                "Save it with `save_pretrained` of the model itself, and not of a compiled or wrapped one.",
            )

    def embedding_matrix(self) -> Tensor:
        """On the host, in its precision on disk."""
        if not self._commit and (alone := self._file(EMBEDDING_FILE)):
            return load_file(alone)["table"]
        if (self.name, self.revision) == BYTE_LEVEL:
            with explained(self.name):
                return byte_level_table()
        encoder, dtype = self.encoder(None, torch.device("cpu"))
        return embedding_matrix_of(encoder.model).detach().to(dtype)

    def folder(self) -> Path:
        """Itself, or what has been fetched of it."""
        config = self._file("config.json")
        assert config
        return config.parent

    @property
    def _commit(self) -> str | None:
        return None if Path(self.name).is_absolute() else self.revision.partition("+")[0]

    def _load(self, auto_class: Any, **options: Any) -> Any:
        from transformers import AutoConfig

        options |= {"revision": self._commit, "trust_remote_code": self.trust_remote_code}
        if "+" in self.revision and auto_class is not AutoConfig:  # which may have its code in yet another place
            options["config"] = self._load(AutoConfig)
        with explained(self.name, self.trust_remote_code):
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
                    raise untrusted(self.name)
            elif kind not in _WITHOUT_WEIGHTS:
                with explained(self.name):
                    if not self._file(f"{path}/model.safetensors"):
                        raise SemdecError(
                            f"the {kind} module of {self.name} has no safetensors, and semdec unpickles nothing.",
                            "If you trust it, load it with sentence-transformers and `save` it to a new folder.",
                        )


def load_encoder(
    info: EncoderInfo, home: PathOrUrl, trust_remote_code: bool, device: torch.device, needs_a: bool = True
) -> Any:
    """The encoder that the shard set or model folder `home` records."""
    pretrained = Pretrained.recorded(info, home, trust_remote_code)
    if info.media:
        encoder: Backbone = pretrained.media_encoder(info.media, info.pooling, device)
    elif info.pooling == "sentence-transformers":
        encoder = pretrained.sentence_encoder(info.prefix or "", device)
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

    with explained(name):
        return Path(cached_file(name, file)).parents[file.count("/")].name
