"""What timm's models need beyond transformers' `TimmWrapperModel`, which loads and runs them."""

import json
from importlib import import_module
from typing import Any

from semdec.errors import SemdecError, first_line
from semdec.frozen.hub import Pretrained
from semdec.frozen.hub_errors import explain_loading_errors


def check_timm_is_installed_if_needed(pretrained: Pretrained) -> None:
    """Raise if this is one of timm's models, and timm cannot be imported."""
    with explain_loading_errors(pretrained.name):
        config_file = pretrained.file("config.json")
        if not config_file or "pretrained_cfg" not in json.loads(config_file.read_bytes()):
            return
    try:
        import_module("timm")
    except (ImportError, RuntimeError) as error:  # a torchvision that was built for another torch raises the second
        raise SemdecError(
            f"{pretrained.name} needs the package timm, which cannot be imported: {first_line(error)}.",
            "Run `pip install timm`, with the torchvision that was built for your torch.",
        ) from error


def timm_loading_options(config: dict[str, Any]) -> dict[str, Any]:
    """Return the options with which transformers loads a model that has this `config.json`, if it is timm's.

    timm saves the number of classes among the model's arguments, and transformers passes that argument itself.
    """
    if "pretrained_cfg" not in config or not config.get("model_args"):
        return {}
    return {"model_args": {name: value for name, value in config["model_args"].items() if name != "num_classes"}}


def timm_processor(pretrained_cfg: dict[str, Any]) -> Any:
    """Return a processor that resizes a whole picture with Pillow, and normalizes it as the model expects.

    transformers' own processor for timm always crops, and cannot be restored from its recorded settings.
    """
    import transformers
    from PIL import Image

    settings = import_module("timm.data").resolve_data_config(pretrained_cfg=pretrained_cfg)
    _, height, width = settings["input_size"]
    processor_class = getattr(transformers, "ViTImageProcessorPil", None) or transformers.ViTImageProcessor
    return processor_class(
        size={"height": height, "width": width},
        resample=Image.Resampling[settings["interpolation"].upper()],
        image_mean=list(settings["mean"]),
        image_std=list(settings["std"]),
    )


def has_channels_last(model: Any) -> bool:
    """Return whether this is a timm model whose output is (batch, height, width, channels), as Swin's is."""
    return getattr(getattr(model, "timm_model", None), "output_fmt", None) == "NHWC"
