"""Reading the user's DeepSpeed config, checking it against the run's settings, and filling in the rest."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from semdec.cluster.world import World
from semdec.device.kernels import has_bf16
from semdec.errors import SemdecError, first_line
from semdec.settings.run import TrainConfig

log = logging.getLogger("semdec")

# DeepSpeed copies a gradient that fits in its bucket, and reduces a larger one without a copy. So keep the bucket tiny.
_REDUCE_BUCKET_ELEMENTS = 1024


def read_ds_config(path: Path | None, train: TrainConfig, world: World) -> dict[str, Any]:
    """Return the DeepSpeed config from this file, or plain ZeRO-2 if there is none, with semdec's settings added."""
    try:
        user_config = json.loads(path.read_bytes()) if path else {"zero_optimization": {"stage": 2}}
        config = _normalize(user_config, path)
        _check_conflicts(config, path, train, world.size)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise SemdecError(
            f"{path} is not a DeepSpeed config: {first_line(error)}.",
            "Start from ds_configs/zero2.json, or leave out --deepspeed.",
        ) from error
    _set_defaults(config)
    _set_overrides(config, world.size)
    return config


def resolve_precision(config: dict[str, Any], train: TrainConfig, world: World) -> dict[str, Any]:
    """Return the config with `bf16.enabled` decided. All ranks must call this, and all reach the same decision."""
    any_rank_lacks_bf16 = world.all_reduce_max(not has_bf16(world.device))
    all_have_bf16 = not any_rank_lacks_bf16
    on_gpu = world.device.type == "cuda"
    if train.fixed_precision:
        use_bf16 = train.precision == "bf16"
    else:
        bf16_by_default = all_have_bf16 and (on_gpu or train.precision == "fastest")
        use_bf16 = config["bf16"].get("enabled", bf16_by_default)

    if use_bf16 and not all_have_bf16:
        if on_gpu:
            raise SemdecError("the run asks for bf16, and not every GPU has it.", "Pass --train.precision fp32.")
        log.warning("not every rank's CPU has bf16. Emulating it is slower than --train.precision fp32.")
    if all_have_bf16 and not use_bf16 and not on_gpu:
        log.info("This CPU has bf16, which is faster for large models: pass --train.precision bf16.")
    return config | {"bf16": config["bf16"] | {"enabled": use_bf16}}


def _normalize(user_config: dict[str, Any], path: Path | None) -> dict[str, Any]:
    """Return a copy of the config without the parts that it leaves to semdec's flags, and with a "bf16" section."""
    config = _drop_auto_values(user_config)
    config["bf16"] = config.pop("bfloat16", None) or config.get("bf16", {})  # DeepSpeed accepts both spellings
    deferred = [name for name in ("optimizer", "scheduler") if _defers_to_flags(name, user_config.get(name) or {})]
    if deferred:
        log.info(f"{path} leaves its {' and '.join(deferred)} to the flags, which set the optimizer and the schedule.")
    return {name: value for name, value in config.items() if name not in deferred}


def _drop_auto_values(config: Any) -> Any:
    """Remove every key whose value is "auto". As in the Hugging Face Trainer, that leaves the value to the flags."""
    if not isinstance(config, dict):
        return config
    return {name: _drop_auto_values(value) for name, value in config.items() if value != "auto"}


def _defers_to_flags(section_name: str, section: dict[str, Any]) -> bool:
    """Return whether a section is a scheduler or an Adam optimizer whose parameters are all "auto"."""
    values = list(section.get("params", {}).values())
    is_supported = section_name == "scheduler" or str(section.get("type")).lower() in ("adam", "adamw", "auto")
    return is_supported and bool(values) and all(value == "auto" for value in values)


def _set_defaults(config: dict[str, Any]) -> None:
    """Fill in the settings that the user's file may change."""
    zero = config["zero_optimization"]
    zero.setdefault("overlap_comm", False)  # it would synchronize with the device
    zero.setdefault("reduce_scatter", False)  # it would do the same all-reduce, with more Python overhead
    zero.setdefault("reduce_bucket_size", _REDUCE_BUCKET_ELEMENTS)
    config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    config.setdefault("communication_data_type", "fp32")
    config.setdefault("timers", {"throughput": {"enabled": False}})  # the timer would synchronize with the device


def _set_overrides(config: dict[str, Any], world_size: int) -> None:
    """Force the settings that `Engine` relies on."""
    # Our optimizer clips gradients and skips non-finite steps. DeepSpeed would synchronize three times to do so.
    config["bf16"]["check_grad_overflow"] = False
    config["zero_optimization"]["compute_grad_norm"] = False
    config["gradient_clipping"] = 0
    config["zero_allow_untested_optimizer"] = True
    # DeepSpeed sees a step as one backward pass per rank, and only requires these three to be consistent.
    config["train_batch_size"] = world_size
    config["train_micro_batch_size_per_gpu"] = 1
    config["gradient_accumulation_steps"] = 1


def _check_conflicts(config: dict[str, Any], path: Path | None, train: TrainConfig, world_size: int) -> None:
    """Raise if the file asks for something that the run will not do, so that no setting is ignored silently."""
    conflicts = [
        *_batch_size_conflicts(config, train, world_size),
        *_optimizer_conflicts(config, train),
        *_precision_conflicts(config, train),
    ]
    zero = config.get("zero_optimization", {})
    offload_keys = " and ".join(name for name, value in zero.items() if _enables_offload(name, value))
    if offload_keys:
        conflicts.append(f"sets {offload_keys}, but semdec keeps its small state on the device, and does not offload")

    remedy = "Remove that from the file."
    stage = zero.get("stage", 0)
    if stage != 2:
        conflicts.append(f"asks for ZeRO stage {stage}")
        remedy = "Set zero_optimization.stage to 2, and remove anything else named here."
    if conflicts:
        raise SemdecError(f"{path} {'; it '.join(conflicts)}.", remedy)


def _batch_size_conflicts(config: dict[str, Any], train: TrainConfig, world_size: int) -> Iterator[str]:
    run_setting = f"the run has --train.batch_size {train.batch_size}"
    batch_size = config.get("train_batch_size", train.batch_size)
    if batch_size != train.batch_size:
        yield f"sets train_batch_size {batch_size}, but {run_setting}"

    micro_batch_size = config.get("train_micro_batch_size_per_gpu")
    accumulation_steps = config.get("gradient_accumulation_steps", 1)
    if micro_batch_size:
        implied_batch_size = micro_batch_size * accumulation_steps * world_size
        if implied_batch_size != train.batch_size:
            yield (
                f"sets train_micro_batch_size_per_gpu {micro_batch_size}, "
                f"which makes a batch of {implied_batch_size}, but {run_setting}"
            )
    elif accumulation_steps != 1:
        yield (
            f"sets gradient_accumulation_steps {accumulation_steps}, "
            "but the micro-batches follow from --train.micro_tokens"
        )


def _optimizer_conflicts(config: dict[str, Any], train: TrainConfig) -> Iterator[str]:
    max_grad_norm = config.get("gradient_clipping", train.max_grad_norm)
    if max_grad_norm != train.max_grad_norm:
        yield f"sets gradient_clipping {max_grad_norm}, but the run has --train.max_grad_norm {train.max_grad_norm}"
    if "optimizer" in config:
        optimizer_name = {"muon": "Muon", "adamw": "AdamW"}[train.optimizer]
        yield f"sets an optimizer, but the run has {optimizer_name} with --train.lr {train.lr}"
    if "scheduler" in config:
        yield f"sets a scheduler, but the run has its own, with --train.warmup_steps {train.warmup_steps}"


def _precision_conflicts(config: dict[str, Any], train: TrainConfig) -> Iterator[str]:
    if config.get("fp16", {}).get("enabled"):
        yield "sets fp16, but semdec trains in bf16 or fp32"
    bf16_enabled = config["bf16"].get("enabled")  # None if the file does not say
    run_uses_fp32 = train.precision == "fp32"
    if train.fixed_precision and bf16_enabled == run_uses_fp32:
        yield f"sets bf16.enabled {json.dumps(bf16_enabled)}, but the run has --train.precision {train.precision}"
    if config.get("torch_autocast", {}).get("enabled"):
        yield "sets torch_autocast, but semdec casts the models itself, with --train.precision bf16"


def _enables_offload(name: str, value: Any) -> bool:
    """Return whether this entry of the "zero_optimization" section turns on offloading."""
    if name in ("offload_optimizer", "offload_param"):
        return (value or {}).get("device", "none") != "none"
    return name.startswith("cpu_offload") and bool(value)
