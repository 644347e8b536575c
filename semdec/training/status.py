"""This module lets all ranks agree on when to stop training, even if only one rank sees a reason to stop."""

from dataclasses import dataclass
from typing import NamedTuple

from semdec.cluster.world import World
from semdec.device.transfer import AsyncHostCopy


@dataclass(frozen=True)
class StopReason:
    """A `StopReason` says why the job must stop early. It is the same on all ranks, and falsy if the job can go on."""

    signal: int = 0
    """The number of the signal that a rank received, or 0."""
    io_error: bool = False
    """Whether a rank failed to read the next batch, or rank 0 failed to write a checkpoint or a model."""
    callback: bool = False
    """Whether the user's callback asked to stop."""

    def __bool__(self) -> bool:
        return self.signal > 0 or self.io_error or self.callback


NO_STOP = StopReason()


class StepStatus(NamedTuple):
    """A `StepStatus` is what a rank reports to the other ranks after it has launched a step.

    An all-reduce combines the reports into the worst case over all ranks.
    """

    signal: int
    """The number of the signal that the rank received, or 0."""
    had_io_error: bool
    """Whether the rank failed to read a batch, or to write a checkpoint or a model."""
    ready_batches: int
    """The number of batches that the rank has ready to train on."""
    lacks_static_shapes: bool
    """Whether the step ran without static shapes, for example because a sample was too long for them."""

    def all_reduce_async(self, world: World) -> "PendingStatus":
        """Start combining the statuses of all ranks, without waiting for the result."""
        # The minimum of `ready_batches` is the maximum of its negation, so one all-reduce covers all the fields.
        values = self.signal, self.had_io_error, -self.ready_batches, self.lacks_static_shapes
        return PendingStatus(world.all_reduce_max_async(*values))

    @property
    def stop_reason(self) -> StopReason:
        if self.signal:  # a rank that stops for a signal also spoils the others' reads, which is not an error
            return StopReason(signal=self.signal)
        return StopReason(io_error=self.had_io_error)


@dataclass(frozen=True)
class PendingStatus:
    """A `PendingStatus` is the future result of `StepStatus.all_reduce_async`."""

    _maxima: AsyncHostCopy

    def get(self) -> StepStatus:
        """Wait for the all-reduce, and return the combined status."""
        signal, had_io_error, negated_ready_batches, lacks_static_shapes = self._maxima.get().tolist()
        return StepStatus(signal, bool(had_io_error), -negated_ready_batches, bool(lacks_static_shapes))
