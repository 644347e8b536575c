"""Sequences of different lengths on the host, end to end in one tensor, and the ways to a device and back."""

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy from the host without making it wait for the GPU."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class AsyncHostCopy:
    """A tensor on its way to the host. Waiting for it does not wait for what the GPU was given later."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._copied = tensor.to("cpu", non_blocking=True), None
        if tensor.is_cuda:
            self._copied = torch.cuda.current_stream(tensor.device).record_event(torch.cuda.Event(blocking=True))

    def get(self) -> np.ndarray:
        if self._copied:
            self._copied.synchronize()
        return self._copy.numpy()


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths
