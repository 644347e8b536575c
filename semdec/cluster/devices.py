"""Finding a GPU that torch can use, and explaining why when it cannot use one."""

import logging
import os
import socket
from pathlib import Path

import torch

from semdec.errors import SemdecError, first_line

log = logging.getLogger("semdec")

_DEVICE_FOLDER = Path("/dev")


def has_gpu() -> bool:
    """Return whether torch can use a GPU."""
    # Ask CUDA itself. DeepSpeed's launcher selects NVML's check, which passes even if the driver is too old for torch.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "0"
    return torch.cuda.is_available()


def unusable_gpu_warning() -> str | None:
    """Return a warning with a remedy if there is a GPU that torch cannot use, unless it was hidden on purpose."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    if is_hidden or has_gpu() or not _has_gpu_hardware():
        return None
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
    return (
        f"{socket.gethostname()} HAS A GPU THAT TORCH CANNOT USE, so this runs on the CPU. "
        f"torch {torch.__version__} {build}.\n"
        "Install a torch built for at most the CUDA version that nvidia-smi shows, or update the driver. "
        "To use the CPU on purpose, set CUDA_VISIBLE_DEVICES to an empty text."
    )


def _has_gpu_hardware() -> bool:
    """Return whether this machine, or this Slurm allocation, has an NVIDIA GPU."""
    if "SLURM_JOB_ID" in os.environ:  # a job that was allocated no GPU still sees its node's device files
        return bool(os.environ.get("SLURM_GPUS_ON_NODE"))
    return any(_DEVICE_FOLDER.glob("nvidia[0-9]*"))


def local_device(index: int = 0) -> torch.device:
    """Return the GPU with this index after checking that it works, or the CPU if torch has no GPU."""
    if index == 0 and (warning := unusable_gpu_warning()):
        log.warning(warning)
    if not has_gpu():
        return torch.device("cpu")
    try:
        return torch.ones(1, device=torch.device("cuda", index)).device
    except RuntimeError as error:
        raise SemdecError(
            f"torch sees GPU {index} on {socket.gethostname()} and cannot run on it: {first_line(error)}.",
            "See in nvidia-smi that it is free. If it is an older card, install a torch built for an older CUDA.",
        ) from error
