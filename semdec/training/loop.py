"""The training loop: take a batch, compute the gradient, update, log, validate, save."""

import logging
import math
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from semdec.config import Config
from semdec.errors import START_ANEW, SemdecError, diverged
from semdec.saved.checkpoint import Progress
from semdec.stopping import StopRequest
from semdec.training.ds_config import PACKAGED
from semdec.training.optimizer import learning_rate
from semdec.training.start import Job, start_job

log = logging.getLogger("semdec")

MAX_SKIPPED_IN_A_ROW = 5


@dataclass(frozen=True)
class Alarm:
    """Why the job must stop, as all ranks have agreed. It is false if all is well."""

    signal: int = 0
    fault: bool = False
    """Some rank could not read the next batch, or a save has failed."""

    def __bool__(self) -> bool:
        return self.signal > 0 or self.fault


def train(config: Config, ds_config: Path | None, trust_remote_code: bool, stop: StopRequest) -> int:
    """Train to the end and return 0, or until a signal comes and return its number."""
    with _out_of_memory_explained(config), ExitStack() as cleanup:
        job, progress = start_job(config, ds_config or PACKAGED, trust_remote_code, cleanup)
        cleanup.enter_context(stop.on(signal.SIGTERM, signal.SIGINT))  # until here, there was nothing to save

        alarm = Alarm()
        if job.validator.is_due(progress):  # the last job was stopped before it got to this one
            progress, alarm = validate(job, progress, stop)
            job.saver.save(progress)

        while progress.step < job.steps and not progress.has_stalled(job.config.train) and not alarm:
            progress, alarm = take_step(job, progress, stop)
            if job.validator.is_due(progress) and not alarm:
                progress, alarm = validate(job, progress, stop)
            if job.saver.is_due(progress) or alarm:
                job.saver.save(progress)

        _leave(job, progress, alarm)
        return alarm.signal


def take_step(job: Job, progress: Progress, stop: StopRequest) -> tuple[Progress, Alarm]:
    started, lr = time.perf_counter(), learning_rate(progress.step + 1, job.steps, job.config.train)
    batch = job.stream.take()
    losses = job.objective.accumulate_gradient(batch, job.engine.backward)
    norm = job.engine.update(lr, losses["loss"])
    has_next = job.stream.advance(wait=not stop.signal)  # while the device works

    # The step's one wait for the device. Only the rank that meets a signal or a fault knows of it until here.
    alarms = job.world.highest(stop.signal, not has_next or job.saver.has_failed())
    *values, grad_norm, signal_number, fault = torch.stack([*losses.values(), norm, *alarms]).tolist()

    if job.tracker:
        seconds = time.perf_counter() - started
        job.tracker.step(batch, dict(zip(losses, values, strict=True)), grad_norm, lr, seconds, job.stream.waited)
    progress = progress.after_step(learned=math.isfinite(grad_norm))
    if progress.skipped_in_a_row:
        _report_skipped(progress)
    else:
        job.saver.learned_from = batch
    return progress, Alarm(int(signal_number), bool(fault))


def validate(job: Job, progress: Progress, stop: StopRequest) -> tuple[Progress, Alarm]:
    """A signal cuts it short, and it is then left to the job that resumes the run."""
    report = job.validator.run(progress.step, stop)
    if not report:
        return progress, Alarm(job.world.max(stop.signal))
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
            job.stream.check()
    else:
        if progress.best and progress.step < job.steps:
            log.info(f"The validation loss has not fallen since step {progress.best.step}, which --best takes.")
        log.info(f"Finished at step {progress.step}. Next: semdec eval {job.config.out}")
        if job.tracker:
            job.tracker.warn_if_useless(progress)
    with job.world.together():
        if job.tracker:
            job.tracker.close()


def _report_skipped(progress: Progress) -> None:
    if (in_a_row := progress.skipped_in_a_row) >= MAX_SKIPPED_IN_A_ROW:
        cause = f"the loss or its gradient was not finite in {in_a_row} steps in a row, up to step {progress.step}."
        raise SemdecError(cause, START_ANEW)
    log.warning(f"skipped step {progress.step}: its gradient is not finite ({progress.skipped} so far).")


@contextmanager
def _out_of_memory_explained(config: Config) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SemdecError(
            f"the GPU ran out of memory with --train.micro_tokens {config.train.micro_tokens}.",
            "Run the same command with a lower one, which does not change the result.",
        ) from error
