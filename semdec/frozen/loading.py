"""Loading a pretrained model as a backbone, and checking that it is complete and safe to run."""

import json
import logging
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from semdec.device.kernels import has_bf16
from semdec.errors import SemdecError
from semdec.frozen.backbone import Backbone
from semdec.frozen.hub import Pretrained
from semdec.frozen.hub_errors import explain_loading_errors, untrusted_code_error
from semdec.frozen.media_backbone import MediaBackbone
from semdec.frozen.probes import depends_on_any, find_text_backbone, is_padding_invariant
from semdec.frozen.revisions import peft_adapter_config
from semdec.frozen.sentence_backbone import SentenceBackbone
from semdec.frozen.text_backbone import TextBackbone
from semdec.frozen.timm_models import check_timm_is_installed_if_needed, timm_loading_options, timm_processor
from semdec.frozen.vocabulary import embedding_matrix_of
from semdec.settings.run import Pooling
from semdec.shards.manifest import NOUNS, MediaInfo, MediaKind

log = logging.getLogger("semdec")

MediaBackboneT = TypeVar("MediaBackboneT", bound=MediaBackbone)

_SENTENCE_MODULES_WITHOUT_WEIGHTS = "Transformer", "Pooling", "Normalize", "Dropout"
_CLASSES_OUTSIDE_AUTO_MODEL = {
    "vision-encoder-decoder": "VisionEncoderDecoderModel",
    "speech-encoder-decoder": "SpeechEncoderDecoderModel",
}


class LoadedText(NamedTuple):
    """A text backbone, together with the stored precision of its embedding matrix."""

    backbone: TextBackbone
    embedding_dtype: torch.dtype
    """The precision of the embedding matrix on disk. The backbone may compute in another."""


def load_text_backbone(pretrained: Pretrained, pooling: Pooling | None, device: torch.device) -> LoadedText:
    """Load the part of a model that reads text."""
    model, loading_info = _load_model(pretrained)
    dtypes_on_disk = {weight: weight.dtype for weight in model.parameters()}
    compute_dtype = _compute_dtype(model, device)

    def wrap(module: torch.nn.Module) -> TextBackbone:
        backbone = TextBackbone(module, pooling)
        backbone.model.to(device, compute_dtype)
        return backbone

    with explain_loading_errors(
        pretrained.name, pretrained.trust_remote_code
    ):  # outdated remote code may load and then fail
        backbone = find_text_backbone(model, wrap)
    if type(backbone.model) is not type(model):
        log.info(f"Of {pretrained.name}, a {type(model).__name__}, the {type(backbone.model).__name__} reads the text.")
    _check_no_weight_is_missing(pretrained, model, loading_info, backbone)
    backbone.allows_padding = is_padding_invariant(backbone)
    return LoadedText(backbone, dtypes_on_disk[embedding_matrix_of(backbone.model)])


def is_sentence_transformer(pretrained: Pretrained) -> bool:
    modules = pretrained.read_json("modules.json") or []
    return any(module["type"].endswith(".Pooling") for module in modules)


def load_sentence_backbone(pretrained: Pretrained, prefix: str | None, device: torch.device) -> SentenceBackbone:
    """Load a model through sentence-transformers."""
    with redirect_stdout(sys.stderr):  # with WANDB_MODE=offline this import prints a line, which would corrupt --json
        from sentence_transformers import SentenceTransformer

    _check_sentence_modules_are_safe(pretrained)
    model_options = {"dtype": "auto", "use_safetensors": True} | pretrained.code_options("AutoModel")
    with explain_loading_errors(pretrained.name, pretrained.trust_remote_code):
        model = SentenceTransformer(
            pretrained.name,
            device="cpu",
            revision=pretrained.commit,
            trust_remote_code=pretrained.trust_remote_code,
            model_kwargs=model_options,
            config_kwargs=pretrained.code_options("AutoConfig"),
            processor_kwargs=pretrained.code_options("AutoTokenizer"),
        )
        backbone = SentenceBackbone(model.to(device, _compute_dtype(model, device)), prefix)
        backbone.allows_padding = is_padding_invariant(backbone)
    return backbone


def read_preprocessing(pretrained: Pretrained, kind: MediaKind) -> MediaInfo:
    """Return the current settings of the model's processor, in the form that a shard set records."""
    settings = json.loads(_load_processor(pretrained, kind).to_json_string())
    return MediaInfo(kind, {key: value for key, value in settings.items() if not key.endswith(("_type", "_class"))})


def load_media_backbone(
    backbone_class: type[MediaBackboneT],
    pretrained: Pretrained,
    media: MediaInfo,
    pooling: Pooling | None,
    device: torch.device,
) -> MediaBackboneT:
    """Load the part of a model that reads sound or pictures, with the processor settings in `media`.

    Without a `pooling`, Data A is the model's pooled output, or the mean of its last hidden state if it has no pooler.
    """
    processor = _load_processor(pretrained, media.kind)
    config = pretrained.read_json("config.json") or {}
    class_name = _CLASSES_OUTSIDE_AUTO_MODEL.get(config.get("model_type", ""), "AutoModel")
    model, loading_info = _load_model(pretrained, class_name, **timm_loading_options(config))
    with explain_loading_errors(pretrained.name, pretrained.trust_remote_code):
        backbone = backbone_class.find_in(model.float(), processor.from_dict(dict(media.processor)))
    backbone.model.to(device)
    _check_no_weight_is_missing(pretrained, model, loading_info, backbone)
    backbone.pooling = pooling or (None if backbone.has_pooled_output() else "mean")
    return backbone


def _load_processor(pretrained: Pretrained, kind: MediaKind) -> Any:
    """Load a feature extractor or an image processor.

    An image processor always uses Pillow, so that the features do not depend on whether torchvision is installed.
    """
    import transformers

    check_timm_is_installed_if_needed(pretrained)
    config = pretrained.load(transformers.AutoConfig)  # this gives the clearest error for a model that cannot load
    no_processor = SemdecError(
        f"{pretrained.name} has no processor for {NOUNS[kind]}.",
        f"Pass an --encoder that reads {NOUNS[kind]}, and has a preprocessor_config.json.",
    )
    with explain_loading_errors(pretrained.name):
        has_settings = pretrained.file("preprocessor_config.json") or pretrained.file("processor_config.json")
    if not has_settings and kind == "image" and config.model_type == "timm_wrapper":
        return timm_processor(config.pretrained_cfg)
    if not has_settings:
        raise no_processor
    try:
        if kind == "audio":
            processor = pretrained.load(transformers.AutoFeatureExtractor)
        elif transformers.__version__.startswith("4."):
            processor = pretrained.load(transformers.AutoImageProcessor, use_fast=False)
        else:
            processor = pretrained.load(transformers.AutoImageProcessor, backend="pil")
    except SemdecError as error:
        if isinstance(error.__cause__, ValueError) and "trust_remote_code" not in str(error):
            raise no_processor from None
        raise
    if hasattr(processor, "sampling_rate") != (kind == "audio"):
        raise no_processor
    return processor


def _load_model(pretrained: Pretrained, class_name: str = "AutoModel", **options: Any) -> tuple[Any, dict[str, Any]]:
    """Return the model, and transformers' report of its missing and unexpected weights."""
    import transformers

    if peft_adapter_config(Path(pretrained.name)) and not find_spec("peft"):
        raise SemdecError(f"{pretrained.name} holds an adapter.", "Install peft, or merge the adapter into its base.")
    model_class = getattr(transformers, class_name)
    return pretrained.load(model_class, dtype="auto", use_safetensors=True, output_loading_info=True, **options)


def _check_no_weight_is_missing(
    pretrained: Pretrained, model: Any, loading_info: dict[str, Any], backbone: Backbone
) -> None:
    """Refuse a checkpoint that lacks a weight that the features need. transformers would initialize it at random."""
    missing = {name: weight for name, weight in model.named_parameters() if name in loading_info["missing_keys"]}
    if not depends_on_any(backbone, missing.values()):
        return
    cause = f"{pretrained.name} has no weights for {len(missing)} tensors, such as {min(missing)}"
    if unexpected := loading_info["unexpected_keys"]:
        cause += f", and has {min(unexpected)} unused"
    raise SemdecError(
        f"{cause}.", "Save it with `save_pretrained` of the model itself, and not of a compiled or wrapped one."
    )


def _check_sentence_modules_are_safe(pretrained: Pretrained) -> None:
    """Refuse modules for which sentence-transformers would unpickle weights, or import untrusted code."""
    for module in pretrained.read_json("modules.json"):
        package, _, class_name = module["type"].rpartition(".")
        activation = None
        if class_name == "Dense":
            activation = (pretrained.read_json(f"{module['path']}/config.json") or {}).get("activation_function")
        has_custom_activation = activation and not activation.startswith("torch.nn.")
        if has_custom_activation or not package.startswith("sentence_transformers."):
            if not pretrained.trust_remote_code:
                raise untrusted_code_error(pretrained.name)
        elif class_name not in _SENTENCE_MODULES_WITHOUT_WEIGHTS:
            with explain_loading_errors(pretrained.name):
                if not pretrained.file(f"{module['path']}/model.safetensors"):
                    raise SemdecError(
                        f"the {class_name} module of {pretrained.name} has no safetensors, "
                        "and semdec unpickles nothing.",
                        "If you trust it, load it with sentence-transformers and `save` it to a new folder.",
                    )


def _compute_dtype(model: torch.nn.Module, device: torch.device) -> torch.dtype | None:
    """Return fp32, or None to keep the weights' precision on a GPU that supports it."""
    if device.type != "cuda":
        return torch.float32
    needs_bf16 = any(weight.dtype == torch.bfloat16 for weight in model.parameters())
    return torch.float32 if needs_bf16 and not has_bf16(device) else None
