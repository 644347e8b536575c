"""The training loop: take a batch, compute the gradient, update, log, validate, save."""

import logging
import math
import signal
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from semdec.batches.reader import Batch
from semdec.cluster.stopping import StopRequest
from semdec.device.transfer import AsyncHostCopy
from semdec.errors import START_ANEW, SemdecError, diverged, quoted
from semdec.saved.checkpoint import Progress
from semdec.settings.run import Config
from semdec.training.execution_mode import EAGER
from semdec.training.optimizer import learning_rate
from semdec.training.start import Job, start_job
from semdec.training.tracking import Callback

log = logging.getLogger("semdec")

MAX_SKIPPED_IN_A_ROW = 5


@dataclass(frozen=True)
class Alarm:
    """Why the job must stop, as all ranks have agreed. It is false if all is well."""

    signal: int = 0
    fault: bool = False
    """Some rank could not read the next batch, or a save has failed."""
    callback: bool = False

    def __bool__(self) -> bool:
        return self.signal > 0 or self.fault or self.callback


@dataclass(frozen=True)
class StepInFlight:
    """A step that the device has been given."""

    batch: Batch
    lr: float
    started: float
    waited: float
    names: list[str]
    numbers: AsyncHostCopy
    """The losses of these names, and then the gradient's norm."""
    alarms: AsyncHostCopy
    """Over all ranks, the highest signal, minus the fewest further steps that any is ready for, and whether any has
    a sample past its fixed sizes."""


def train(
    config: Config, ds_config: Path | None, trust_remote_code: bool, stop: StopRequest, callback: Callback | None = None
) -> int:
    """Train to the end and return 0, or until a signal comes and return its number."""
    with _out_of_memory_explained(config.train.micro_tokens), ExitStack() as cleanup:
        job, progress = start_job(config, ds_config, trust_remote_code, cleanup, callback)
        cleanup.enter_context(stop.on(signal.SIGTERM, signal.SIGINT))  # until here, there was nothing to save

        alarm = Alarm()
        if job.validator.is_due(progress):  # the last job was stopped before it got to this one
            progress, alarm = validate(job, progress, stop)
            alarm = alarm or _callbacks_answer(job)
            job.saver.save(progress)

        while progress.step < job.steps and not progress.has_stalled(job.config.train) and not alarm:
            progress, alarm = take_steps(job, progress, stop, _next_pause(job, progress.step))
            if job.validator.is_due(progress) and not alarm:
                progress, alarm = validate(job, progress, stop)
            alarm = alarm or _callbacks_answer(job)
            if job.saver.is_due(progress) or alarm:
                job.saver.save(progress)

        _leave(job, progress, alarm)
        return alarm.signal


def take_steps(job: Job, progress: Progress, stop: StopRequest, last: int) -> tuple[Progress, Alarm]:
    """Up to step `last`, or until an alarm. On a GPU, a step's numbers are read while the next one runs."""
    running, alarm, ready, ended = deque[StepInFlight](), Alarm(), 1, 0.0
    while steps := max(len(running), min(ready, last - progress.step)):
        running.extend([launch(job, stop) for _ in range(steps - len(running))])
        step = running.popleft()
        *losses, grad_norm = step.numbers.get().tolist()
        signal_number, unready, overflowed = step.alarms.get().tolist()
        alarm, ready = Alarm(signal_number, fault=not unready and not signal_number), -unready

        started, ended = max(step.started, ended), time.perf_counter()
        if job.tracker:
            named = dict(zip(step.names, losses, strict=True))
            eager = None if job.mode is EAGER else bool(overflowed)
            job.tracker.step(step.batch, named, grad_norm, step.lr, ended - started, step.waited, eager)
        progress = progress.after_step(learned=math.isfinite(grad_norm))
        if progress.skipped_in_a_row:
            _report_skipped(progress)
        else:
            job.saver.learned_from = step.batch
    return progress, alarm


def launch(job: Job, stop: StopRequest) -> StepInFlight:
    """Give the device the next step. Nothing here waits for it."""
    started, batch = time.perf_counter(), job.stream.take()
    lr = learning_rate(batch.step, job.steps, job.warmup_steps, job.config.train)
    gradient, losses = job.objective.gradient(batch, job.mode)
    norm = job.engine.update(gradient, lr, losses["loss"], job.mode)
    numbers = AsyncHostCopy(torch.stack([*losses.values(), norm]))

    # Only the rank that meets a signal or a fault knows of it until here.
    ready = job.stream.advance(wait=not stop.signal)
    signal_number = stop.signal
    unready = 0 if signal_number or job.saver.has_failed() else -ready
    alarms = job.world.all_reduce_max_async(signal_number, unready, not batch.static_shapes)
    return StepInFlight(batch, lr, started, job.stream.waited, list(losses), numbers, alarms)


def _next_pause(job: Job, step: int) -> int:
    """The first later step that a validation, a save or a callback's end may follow. No step may run ahead of those."""
    train = job.config.train
    periods = train.eval_every, train.save_every, train.log_every * job.calls_back
    return min([job.steps, *(step + period - step % period for period in periods if period)])


def _callbacks_answer(job: Job) -> Alarm:
    return Alarm(
        callback=job.calls_back and bool(job.world.all_reduce_max(bool(job.tracker and job.tracker.is_told_to_end)))
    )


def validate(job: Job, progress: Progress, stop: StopRequest) -> tuple[Progress, Alarm]:
    """A signal cuts it short, and it is then left to the job that resumes the run."""
    report = job.validator.run(progress.step, stop)
    if not report:
        return progress, Alarm(job.world.all_reduce_max(stop.signal))
    if job.tracker:
        job.tracker.validation(report)
    if not math.isfinite(report.whole.nll):
        raise diverged(progress.step)
    return progress.after_validation(report.whole), Alarm()


def _leave(job: Job, progress: Progress, alarm: Alarm) -> None:
    """All wait for rank 0's last save and log lines, because a launcher may end them soon after the first exits."""
    job.saver.wait()
    if alarm.signal:
        name = signal.Signals(alarm.signal).name
        log.info(f"Stopped by {name}, and saved step {progress.step}. The same command resumes.")
    elif alarm.fault:
        with job.world.together():
            job.stream.peek()
    elif alarm.callback and progress.step < job.steps:
        log.info(f"Ended by the callback, and saved step {progress.step}. The same call resumes.")
    else:
        if progress.best and progress.step < job.steps:
            log.info(
                f"The validation loss has not fallen since step {progress.best.step}, whose weights are the result."
            )
        run = quoted(job.config.out)
        then = f"Next: semdec eval {run}"
        if not job.validator.has_rows:
            then = f"The shards have no validation rows to score it on. Next: semdec generate {run} --file FILE"
        log.info(f"Finished at step {progress.step}. {then}")
        if job.tracker:
            job.tracker.warn_if_useless(progress)
    with job.world.together():
        if job.tracker:
            job.tracker.close()
    if job.tracker and job.tracker.callbacks_error:
        raise job.tracker.callbacks_error


def _report_skipped(progress: Progress) -> None:
    if (in_a_row := progress.skipped_in_a_row) >= MAX_SKIPPED_IN_A_ROW:
        cause = f"the loss or its gradient was not finite in {in_a_row} steps in a row, up to step {progress.step}."
        raise SemdecError(cause, START_ANEW)
    log.warning(f"skipped step {progress.step}: its gradient is not finite ({progress.skipped} so far).")


@contextmanager
def _out_of_memory_explained(micro_tokens: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SemdecError(
            f"the GPU ran out of memory with --train.micro_tokens {micro_tokens}.",
            "Run the same command with a lower one, which does not change the result.",
        ) from error
