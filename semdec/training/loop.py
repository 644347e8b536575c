"""The training loop: take a batch, compute the gradient, update the weights, log, validate and save.

Every rank runs the same loop. On a GPU, the host launches the next step before it reads the results of the current
step, so that the GPU never waits for the host.

A *run* is one training from its first step to its last. It may take several *jobs*: each launch of the command that
starts or resumes the run is one job.
"""

import logging
import math
import signal
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from semdec.batches.reader import Batch
from semdec.cluster.stopping import StopRequest
from semdec.device.transfer import AsyncHostCopy
from semdec.errors import NEW_RUN_REMEDY, SemdecError, divergence_error, shell_quote
from semdec.saved.checkpoint import Progress
from semdec.settings.run import Config
from semdec.training.execution_mode import EAGER
from semdec.training.optimizer import learning_rate
from semdec.training.start import Job, start_job
from semdec.training.status import NO_STOP, PendingStatus, StepStatus, StopReason
from semdec.training.tracking import Callback

log = logging.getLogger("semdec")

MAX_CONSECUTIVE_SKIPS = 5
"""The run fails once this many consecutive steps have been skipped for a non-finite gradient."""


@dataclass(frozen=True)
class LaunchedStep:
    """A `LaunchedStep` is a training step that is queued on the device, and whose results may not be ready yet."""

    batch: Batch
    lr: float
    launch_time: float
    data_wait_seconds: float
    loss_names: list[str]
    losses_and_grad_norm: AsyncHostCopy
    """One value for each of `loss_names`, followed by the gradient norm."""
    status: PendingStatus


def train(
    config: Config, ds_config: Path | None, trust_remote_code: bool, stop: StopRequest, callback: Callback | None = None
) -> int:
    """Start or resume the run in `config.out`. Return the number of the signal that stopped the job, or 0."""
    try:
        with ExitStack() as cleanup:
            job, progress = start_job(config, ds_config, trust_remote_code, cleanup, callback)
            # Until now there was nothing to save, so these signals could simply end the process.
            cleanup.enter_context(stop.listen(signal.SIGTERM, signal.SIGINT))
            progress, stop_reason = _training_loop(job, progress, stop)
            _finish(job, progress, stop_reason)
            return stop_reason.signal
    except torch.OutOfMemoryError as error:
        raise SemdecError(
            f"the GPU ran out of memory with --train.micro_tokens {config.train.micro_tokens}.",
            "Run the same command with a lower value, which does not change the result.",
        ) from error


def _training_loop(job: Job, progress: Progress, stop: StopRequest) -> tuple[Progress, StopReason]:
    """Train until the last step, until early stopping, or until a signal, an I/O error or the callback stops it."""
    stop_reason = NO_STOP
    if job.validator.is_due(progress):  # The previous job was stopped before it could finish this validation.
        progress, stop_reason = _validate(job, progress, stop)
        stop_reason = stop_reason or _poll_callback(job)
        job.saver.save(progress)

    while progress.step < job.steps and not progress.should_stop_early(job.config.train) and not stop_reason:
        progress, stop_reason = run_steps(job, progress, stop, _next_pause_step(job, progress.step))
        if job.validator.is_due(progress) and not stop_reason:
            progress, stop_reason = _validate(job, progress, stop)
        stop_reason = stop_reason or _poll_callback(job)
        if job.saver.is_due(progress) or stop_reason:
            job.saver.save(progress)
    return progress, stop_reason


def run_steps(job: Job, progress: Progress, stop: StopRequest, last_step: int) -> tuple[Progress, StopReason]:
    """Train up to and including `last_step`, or until a rank has to stop. No step is in flight on return."""
    in_flight: deque[LaunchedStep] = deque()
    stop_reason = NO_STOP
    max_in_flight = 1
    previous_end_time = 0.0
    while True:
        # Keep the device busy with up to `max_in_flight` queued steps.
        while len(in_flight) < min(max_in_flight, last_step - progress.step):
            in_flight.append(launch_step(job, stop))
        if not in_flight:
            return progress, stop_reason

        # Wait for the results of the oldest step.
        launched = in_flight.popleft()
        *losses, grad_norm = launched.losses_and_grad_norm.get().tolist()
        status = launched.status.get()  # the worst case over all ranks
        stop_reason = status.stop_reason
        # Each queued step needs a prefetched batch on every rank. There are 1 or 2 of those, unless the job must stop.
        max_in_flight = 0 if stop_reason else status.ready_batches

        # Steps overlap, so a step's time counts only from the end of the previous step.
        end_time = time.perf_counter()
        seconds = end_time - max(launched.launch_time, previous_end_time)
        previous_end_time = end_time
        if job.tracker:
            named_losses = dict(zip(launched.loss_names, losses, strict=True))
            # Compiled code has fixed tensor shapes, and a rank whose batch exceeds them runs that step eagerly.
            # If nothing is compiled, pass `None`, which leaves this metric out.
            fell_back_to_eager = None if job.mode is EAGER else status.lacks_static_shapes
            job.tracker.log_step(
                launched.batch,
                named_losses,
                grad_norm,
                launched.lr,
                seconds,
                launched.data_wait_seconds,
                fell_back_to_eager,
            )

        # The optimizer has skipped the update if the gradient was not finite.
        if math.isfinite(grad_norm):
            progress = progress.after_update()
            job.saver.last_trained_batch = launched.batch  # the saver tests the weights on it, to detect divergence
        else:
            progress = progress.after_skipped_step()
            _report_skipped_step(progress)


def launch_step(job: Job, stop: StopRequest) -> LaunchedStep:
    """Queue the next training step on the device, without waiting for any of its results."""
    launch_time = time.perf_counter()
    batch = job.stream.take()
    lr = learning_rate(batch.step, job.steps, job.warmup_steps, job.config.train)
    gradient, losses = job.objective.compute_gradient(batch, job.mode)
    grad_norm = job.engine.update(gradient, lr, losses["loss"], job.mode)
    losses_and_grad_norm = AsyncHostCopy(torch.stack([*losses.values(), grad_norm]))

    # Read batches ahead while the device works. A rank that has received a signal does not wait for them.
    prefetched = job.stream.prefetch(wait=not stop.signal)

    # A signal or an I/O error may reach only one rank, so the ranks exchange their status after every step.
    status = StepStatus(
        signal=stop.signal,
        had_io_error=prefetched.read_failed or job.saver.has_failed(),
        ready_batches=prefetched.ready_batches,
        lacks_static_shapes=not batch.static_shapes,
    )
    return LaunchedStep(
        batch=batch,
        lr=lr,
        launch_time=launch_time,
        data_wait_seconds=job.stream.wait_seconds,
        loss_names=list(losses),
        losses_and_grad_norm=losses_and_grad_norm,
        status=status.all_reduce_async(job.world),
    )


def _next_pause_step(job: Job, step: int) -> int:
    """Return the next step after which the job may validate, save, or be stopped by the callback.

    The loop pauses there, because validation and saving need the weights of exactly that step.
    """
    train = job.config.train
    intervals = [train.eval_every, train.save_every]
    if job.has_callback:
        intervals.append(train.log_every)
    next_multiples = [(step // interval + 1) * interval for interval in intervals if interval > 0]
    return min([job.steps, *next_multiples])


def _validate(job: Job, progress: Progress, stop: StopRequest) -> tuple[Progress, StopReason]:
    """Compute and log the validation loss. If a signal interrupts this, the job that resumes the run repeats it."""
    report = job.validator.run(progress, stop)
    if not report:
        return progress, StopReason(signal=job.world.all_reduce_max(stop.signal))
    if job.tracker:
        job.tracker.log_validation(report)
    if not math.isfinite(report.overall.nll):
        raise divergence_error(progress.step)
    return progress.after_validation(report.overall), NO_STOP


def _poll_callback(job: Job) -> StopReason:
    """Tell all ranks whether the user's callback, which runs on rank 0, has asked to stop."""
    if not job.has_callback:
        return NO_STOP
    asked_to_stop = job.tracker is not None and job.tracker.stop_requested
    return StopReason(callback=bool(job.world.all_reduce_max(asked_to_stop)))


def _report_skipped_step(progress: Progress) -> None:
    """Warn about a skipped step, or raise if too many consecutive steps have been skipped."""
    if progress.skipped_in_a_row >= MAX_CONSECUTIVE_SKIPS:
        raise SemdecError(
            f"the loss or its gradient was not finite in {progress.skipped_in_a_row} steps in a row, "
            f"up to step {progress.step}.",
            NEW_RUN_REMEDY,
        )
    log.warning(f"skipped step {progress.step}: its gradient is not finite ({progress.skipped} so far).")


def _finish(job: Job, progress: Progress, stop_reason: StopReason) -> None:
    """Report how the job ended, and raise any error that was deferred until the run was saved.

    All ranks wait for rank 0's last save and log lines, because a launcher may kill every rank once one has exited.
    """
    job.saver.wait()  # This raises if a save has failed.
    if stop_reason.signal:
        signal_name = signal.Signals(stop_reason.signal).name
        log.info(f"Stopped by {signal_name}, and saved step {progress.step}. The same command resumes.")
    elif stop_reason.io_error:
        # A failed save has raised above, so a read has failed. The stream has kept that error: `peek` raises it on its
        # rank, and `fail_together` passes it to the other ranks.
        with job.world.fail_together():
            job.stream.peek()
    elif stop_reason.callback and progress.step < job.steps:
        log.info(f"Ended by the callback, and saved step {progress.step}. The same call resumes.")
    else:
        _log_finished_run(job, progress)

    with job.world.fail_together():  # Leaving this block is also a barrier for all ranks.
        if job.tracker:
            job.tracker.close()
    if job.tracker and job.tracker.callback_error:
        raise job.tracker.callback_error


def _log_finished_run(job: Job, progress: Progress) -> None:
    stopped_early = progress.step < job.steps
    if stopped_early and progress.best:
        measure = "error rate" if progress.best.greedy and progress.best.greedy.follows_frames else "loss"
        log.info(
            f"The validation {measure} has not fallen since step {progress.best.step}, whose weights are the result."
        )
    run = shell_quote(job.config.out)
    if job.validator.has_validation_rows:
        advice = f"Next: semdec eval {run}"
    else:
        advice = f"The shards have no validation rows to score it on. Next: semdec generate {run} --file FILE"
    log.info(f"Finished at step {progress.step}. {advice}")
    if job.tracker:
        job.tracker.warn_about_result(progress)
