"""What the training loop does: a step, a validation, a save."""

import logging
import math
import time
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from semdec.config import Config
from semdec.data.batch import Batch
from semdec.data.candidates import Proposal
from semdec.data.feeder import Feeder
from semdec.data.stream import SampleStream
from semdec.errors import SemdecError
from semdec.models.flops import bf16_peak, step_flops
from semdec.models.head import Head
from semdec.models.joint import JointModel
from semdec.saved.checkpoint import Header, Progress
from semdec.stopping import StopRequest
from semdec.training.engine import Engine
from semdec.training.fast_paths import FastPaths
from semdec.training.run_folder import RunFolder
from semdec.training.step import accumulate_gradient, learning_rate
from semdec.training.tracking import Tracker
from semdec.training.validation import Validator, gives_finite_loss
from semdec.world import World

log = logging.getLogger("semdec")

MAX_SKIPPED_IN_A_ROW = 5
_START_ANEW = "What was saved before is untouched. Start a new run with a lower --train.lr."


@dataclass(kw_only=True)
class Job:
    """One process's part in a run. `start_job` makes it. All ranks must call the same methods."""

    config: Config
    world: World
    steps: int
    header: Header
    """Of the next checkpoint. It holds the run's progress."""
    model: JointModel
    engine: Engine
    table: Tensor
    proposal: Proposal | None
    """Draws the rows of a sampled softmax."""
    fast: FastPaths
    stream: SampleStream
    feeder: Feeder
    validator: Validator | None
    folder: RunFolder
    tracker: Tracker | None
    """Only rank 0 has one."""

    _all_is_well: bool = field(default=False, init=False)
    """Whether every rank is known to have its next batch, and no save to have failed."""
    _learned_from: Batch | None = field(default=None, init=False)
    _last_ce: float = field(default=0.0, init=False)

    @property
    def progress(self) -> Progress:
        return self.header.progress

    def step(self, step: int, stop: StopRequest) -> int:
        """Returns the signal that all ranks agree to stop on, or 0. The host waits for the device once, at the end."""
        train, world, started = self.config.train, self.world, time.perf_counter()
        if not self._all_is_well:
            with world.together():
                self.folder.wait()
                self.stream.check()
        batch, lr = self.stream.take(), learning_rate(step, self.steps, train)
        head = self._head(step, batch)
        on_device = accumulate_gradient(self.model, head, batch, train, self.feeder, self.engine.backward, world)
        norm = self.engine.step(lr)

        # While the device works. Only the rank that meets a fault knows of it, so the news travels with the losses.
        if upcoming := self.stream.advance(wait=not stop.signal):
            self.feeder.stage(upcoming.micro_batches[0])
        peak_seconds = self._seconds_at_peak(batch)
        alarms = world.highest(stop.signal, not upcoming or self.folder.save_failed())
        *values, grad_norm, stopping, trouble = torch.stack([*on_device.values(), norm, *alarms]).tolist()
        losses = dict(zip(on_device, values, strict=True))
        self._all_is_well, self._last_ce = not trouble, losses["ce"]

        if self.tracker:
            seconds = time.perf_counter() - started
            figures = {"grad_norm": grad_norm, "lr": lr}
            figures |= {"lr_y": lr * self.config.y_encoder.lr_multiplier} if self.model.aligner else {}
            figures |= {"tokens": batch.tokens, "tokens_per_s": batch.tokens / seconds, "data_wait": self.stream.waited}
            figures |= {"mfu": peak_seconds / seconds} if peak_seconds else {}
            renamed = {"ce": "ce_sampled"} if self.proposal else {}
            self.tracker.step(step, {renamed.get(name, name): loss for name, loss in losses.items()}, figures)
        if math.isfinite(grad_norm):
            self._learned_from = batch
            self._note(step=step, skipped_in_a_row=0)
        else:
            self._count_skipped(step)
        return int(stopping) if step < self.steps else 0

    def due(self, every: int) -> bool:
        """Whether it is time for something periodic. Weights that give no finite gradient are not worth it."""
        step = self.progress.step
        return step == self.steps or (every > 0 and step % every == 0 and not self.progress.skipped_in_a_row)

    def validate(self) -> bool:
        """Log the validation loss, and return whether it is the best so far."""
        if not self.validator:
            return False
        latest = self.validator(self.model, self.table, self.progress.step)
        if self.tracker:
            self.tracker.validation(latest)
        if not math.isfinite(latest.nll):
            raise self._diverged()
        best = self.progress.best
        is_best = latest.nll < (best.nll if best else math.inf)
        self._note(latest=latest, best=latest if is_best else best)
        return is_best

    def save(self) -> None:
        """No step has tried the newest weights yet, so they are first tried on the batch that made them.

        The ranks then wait for the gather, and for the save before this one, but not for this one to be written.
        """
        if batch := self._learned_from:
            head = self._head(self.progress.step, batch)
            if not gives_finite_loss(self.model, head, batch, self.feeder, self.world):
                raise self._diverged()
        self.world.on_main(self.folder.wait)
        state = self.engine.state()
        if self.world.is_main:
            self.folder.save(replace(self.header, config=self.config), state)

    def leave(self, message: str) -> None:
        """Wait for rank 0's last save and log lines: a launcher may end all ranks soon after the first exits."""
        self.world.on_main(self.folder.wait)
        log.info(message)
        self.world.on_main(lambda: self.tracker.close() if self.tracker else None)

    def warn_if_useless(self) -> None:
        loss = self.progress.latest.nll if self.progress.latest else self._last_ce
        if loss > (uniform := math.log(len(self.table))):
            log.warning(
                f"the run ends at {loss:.2f} nats per token, which is worse than a uniform guess ({uniform:.2f}).\n"
                "If its training loss is low, it has overfitted: use model-best/. If not, try another --train.lr."
            )

    def _head(self, step: int, batch: Batch) -> Head:
        candidates = self.proposal.draw(step, self.world.device) if self.proposal else None
        return self.model.decoder.head(self.table, batch.local_tokens, self.fast.compiled, candidates)

    def _seconds_at_peak(self, batch: Batch) -> float | None:
        """How long all ranks would take for this batch at their GPUs' peak, where that is known and logged."""
        if not (self.tracker and self.engine.dtype == torch.bfloat16 and (peak := bf16_peak(self.world.device))):
            return None
        return step_flops(batch.entries, self.config, self.header.shape, self.world.size) / (peak * self.world.size)

    def _note(self, **news: Any) -> None:
        self.header = replace(self.header, progress=replace(self.progress, **news))

    def _count_skipped(self, step: int) -> None:
        total, in_a_row = self.progress.skipped + 1, self.progress.skipped_in_a_row + 1
        self._note(step=step, skipped=total, skipped_in_a_row=in_a_row)
        if in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise SemdecError(
                f"the loss or its gradient was not finite in {in_a_row} steps in a row, up to step {step}.", _START_ANEW
            )
        log.warning(f"skipped step {step}: its gradient is not finite ({total} so far).")

    def _diverged(self) -> SemdecError:
        return SemdecError(
            f"the run has diverged: after step {self.progress.step}, its loss is not finite.", _START_ANEW
        )
