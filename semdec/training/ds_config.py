"""The user's DeepSpeed settings, checked against the run's own and completed for this machine."""

import json
import logging
from pathlib import Path
from typing import Any

from semdec.cluster.world import World
from semdec.device.kernels import has_bf16
from semdec.errors import SemdecError, summary
from semdec.settings.run import TrainConfig

log = logging.getLogger("semdec")

_BUCKET = 1024  # elements. DeepSpeed copies a gradient that fits its bucket, and reduces a larger one where it lies


def read_ds_config(path: Path | None, train: TrainConfig, world: World) -> dict[str, Any]:
    try:
        written = json.loads(path.read_bytes()) if path else {"zero_optimization": {"stage": 2}}
        settings = _without_auto(written)
        settings["bf16"] = settings.pop("bfloat16", None) or settings.get("bf16", {})
        if deferred := [block for block in ("optimizer", "scheduler") if _defers(block, written.get(block))]:
            log.info(
                f"{path} leaves its {' and '.join(deferred)} to the flags, which set the optimizer and the schedule."
            )
        settings = {name: value for name, value in settings.items() if name not in deferred}
        if conflicts := _conflicts(settings, train, world.size):
            raise SemdecError(
                f"{path} {'; it '.join(conflicts)}.",
                "Set zero_optimization.stage to 2, and remove anything else named here."
                if "ZeRO stage" in conflicts[-1]
                else "Remove that from the file.",
            )
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise SemdecError(
            f"{path} is not a DeepSpeed config: {summary(error)}.",
            "Start from ds_configs/zero2.json, or leave out --deepspeed.",
        ) from error

    # The optimizer clips and skips. DeepSpeed would wait for the device three times to do so.
    settings["bf16"]["check_grad_overflow"] = False
    settings["zero_optimization"]["compute_grad_norm"] = False
    settings["zero_optimization"].setdefault("overlap_comm", False)  # it would wait for the device
    settings["zero_optimization"].setdefault("reduce_scatter", False)  # the same all-reduce, with more Python
    settings["zero_optimization"].setdefault("reduce_bucket_size", _BUCKET)
    settings.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    settings.setdefault("communication_data_type", "fp32")
    settings.setdefault("timers", {"throughput": {"enabled": False}})  # so would the timer
    # DeepSpeed sees a step as one backward pass on each rank, and only needs these to add up.
    return settings | {
        "train_batch_size": world.size,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
    }


def with_precision(settings: dict[str, Any], train: TrainConfig, world: World) -> dict[str, Any]:
    """Settle fp32 or bf16. All ranks call this and get one answer, whatever each one's device has."""
    all_have, on_gpu = not world.all_reduce_max(not has_bf16(world.device)), world.device.type == "cuda"
    if train.fixed_precision:
        bf16 = train.precision == "bf16"
    else:
        bf16 = settings["bf16"].get("enabled", all_have and (on_gpu or train.precision == "fastest"))
    if bf16 and not all_have:
        if on_gpu:
            raise SemdecError("the run asks for bf16, and not every GPU has it.", "Pass --train.precision fp32.")
        log.warning("not every rank's CPU has bf16. Emulating it is slower than --train.precision fp32.")
    if all_have and not bf16 and not on_gpu:
        log.info("This CPU has bf16, which is faster for large models: pass --train.precision bf16.")
    return settings | {"bf16": settings["bf16"] | {"enabled": bf16}}


def _without_auto(settings: Any) -> Any:
    """As in the Hugging Face Trainer, "auto" leaves a value to the flags."""
    return {k: _without_auto(v) for k, v in settings.items() if v != "auto"} if isinstance(settings, dict) else settings


def _defers(block: str, settings: dict[str, Any] | None) -> bool:
    params = list((settings or {}).get("params", {}).values())
    is_ours = block == "scheduler" or str((settings or {}).get("type")).lower() in ("adam", "adamw", "auto")
    return is_ours and bool(params) and all(value == "auto" for value in params)


def _conflicts(settings: dict[str, Any], train: TrainConfig, ranks: int) -> list[str]:
    """What the file asks for and the run would not do. semdec overrides these keys, which must not pass in silence."""
    total = settings.get("train_batch_size", train.batch_size)
    micro = settings.get("train_micro_batch_size_per_gpu")
    accumulated = settings.get("gradient_accumulation_steps", 1)
    product = micro * accumulated * ranks if micro else train.batch_size
    clip = settings.get("gradient_clipping", train.max_grad_norm)
    bf16 = settings["bf16"].get("enabled")
    other_precision = train.fixed_precision and bf16 == (train.precision == "fp32")
    fp16, autocast = (settings.get(name, {}).get("enabled") for name in ("fp16", "torch_autocast"))
    optimizer = {"muon": "Muon", "adamw": "AdamW"}[train.optimizer]
    zero = settings.get("zero_optimization", {})
    offloads = " and ".join(name for name, value in zero.items() if _offloads(name, value))

    def flag(name: str) -> str:
        return f"the run has --train.{name} {getattr(train, name)}"

    # Whether it applies, what the file sets, and what stands against that.
    table = [
        (total != train.batch_size, f"train_batch_size {total}", flag("batch_size")),
        (
            product != train.batch_size,
            f"train_micro_batch_size_per_gpu {micro}, which makes a batch of {product}",
            flag("batch_size"),
        ),
        (
            accumulated != 1 and not micro,
            f"gradient_accumulation_steps {accumulated}",
            "the micro-batches follow from --train.micro_tokens",
        ),
        (clip != train.max_grad_norm, f"gradient_clipping {clip}", flag("max_grad_norm")),
        ("optimizer" in settings, "an optimizer", f"the run has {optimizer} with --train.lr {train.lr}"),
        (
            "scheduler" in settings,
            "a scheduler",
            f"the run has its own, with --train.warmup_steps {train.warmup_steps}",
        ),
        (fp16, "fp16", "semdec trains in bf16 or fp32"),
        (other_precision, f"bf16.enabled {json.dumps(bf16)}", flag("precision")),
        (autocast, "torch_autocast", "semdec casts the models itself, with --train.precision bf16"),
        (offloads, offloads, "semdec keeps its small state on the device, and does not offload"),
    ]
    conflicts = [f"sets {theirs}, but {ours}" for applies, theirs, ours in table if applies]
    if (stage := zero.get("stage", 0)) != 2:
        conflicts.append(f"asks for ZeRO stage {stage}")
    return conflicts


def _offloads(name: str, value: Any) -> bool:
    if name in ("offload_optimizer", "offload_param"):
        return (value or {}).get("device", "none") != "none"
    return name.startswith("cpu_offload") and bool(value)
