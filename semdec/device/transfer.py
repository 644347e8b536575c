"""Asynchronous copies between the host and the device, and the offsets of packed sequences."""

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy an array from the host to the device, without waiting for the GPU."""
    tensor = torch.as_tensor(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class AsyncHostCopy:
    """An `AsyncHostCopy` starts copying a tensor to the host, and lets the caller wait for the result later."""

    def __init__(self, tensor: Tensor) -> None:
        self._host_tensor = tensor.to("cpu", non_blocking=True)
        self._copy_done: torch.cuda.Event | None = None
        if tensor.is_cuda:
            self._copy_done = torch.cuda.current_stream(tensor.device).record_event(torch.cuda.Event(blocking=True))

    def get(self) -> np.ndarray:
        """Wait for the copy and return its values. This does not wait for GPU work that was queued after the copy."""
        if self._copy_done:
            self._copy_done.synchronize()
        return self._host_tensor.numpy()


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths
