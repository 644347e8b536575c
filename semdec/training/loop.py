"""The training job."""

import logging
import math
import signal
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import torch

from semdec.config import Config, TrainConfig
from semdec.data.batch import Batch
from semdec.data.candidates import CandidateSampler, target_counts
from semdec.data.feeder import Feeder
from semdec.data.manifest import Manifest
from semdec.data.order import Order
from semdec.data.reader import read_table
from semdec.data.shards import Split
from semdec.data.stream import SampleStream
from semdec.errors import SemdecError
from semdec.models.flops import bf16_peak, head_rows, step_flops
from semdec.models.head import Head
from semdec.models.joint import JointModel
from semdec.saved.checkpoint import Header, checkpoint_path, read_checkpoint
from semdec.stopping import StopRequest
from semdec.training.ds_config import PACKAGED, read_ds_config, with_precision
from semdec.training.engine import Engine
from semdec.training.feeding import live_encoder, make_reader
from semdec.training.init_from import start_from
from semdec.training.memory import check_fits, out_of_memory_explained
from semdec.training.run_folder import RunFolder
from semdec.training.step import FastPaths, accumulate_gradient, learning_rate
from semdec.training.tracking import Figures, Tracker
from semdec.training.validation import Validator, gives_finite_loss
from semdec.world import connected, find_world

log = logging.getLogger("semdec")

MAX_SKIPPED_IN_A_ROW = 5
_START_ANEW = "What was saved before is untouched. Start a new run with a lower --train.lr."


def train(config: Config, ds_config: Path | None, trust_remote_code: bool, stop: StopRequest) -> int:
    """Train to the end and return 0, or until a signal comes and return its number."""
    with out_of_memory_explained(config), ExitStack() as cleanup:
        job = Job(config, ds_config or PACKAGED, trust_remote_code, cleanup)
        cleanup.enter_context(stop.on(signal.SIGTERM, signal.SIGINT))  # until here, there was nothing to save

        for step in range(job.progress.step + 1, job.steps + 1):
            stopping = job.step(step, stop)
            is_best = job.due(config.train.eval_every) and job.validate()
            if stopping or is_best or job.due(config.train.save_every):
                job.save()
            if stopping:
                job.leave(
                    f"Stopped by {signal.Signals(stopping).name}, and saved step {step}. The same command resumes."
                )
                return stopping

        job.leave(f"Finished at step {job.steps}. Next: semdec eval {config.out}")
        job.warn_if_useless()
        return 0


class Job:
    """One process's part in a run, from its checkpoint or from the start."""

    def __init__(self, config: Config, ds_path: Path, trust_remote_code: bool, cleanup: ExitStack) -> None:
        data, self.config = config.data, config
        self.manifest = manifest = Manifest.read(data)
        self.world = world = find_world()
        train_split, val_split = Split(data, manifest, "train"), Split(data, manifest, "val")
        config.train.check_ranks(world.size)
        check_fits(config, manifest)
        self.steps = config.train.total_steps(len(train_split))
        ds_config = read_ds_config(ds_path, config.train, world)
        encoder, table = live_encoder(data, manifest, config, trust_remote_code, world), read_table(data, manifest)
        self.folder = RunFolder(config, manifest)

        log.info(
            "Starting DeepSpeed." if world.size == 1 else f"Waiting for {world.size} ranks, and starting DeepSpeed."
        )
        cleanup.enter_context(connected(world, config.train.timeout))
        ds_config = with_precision(ds_config, config.train, world)
        start = world.on_main(lambda: self.folder.claim(self.steps, cleanup))
        torch.manual_seed(config.train.seed)
        self.model = JointModel(config, manifest.encoder.shape, manifest.text.max_target_tokens)
        if config.init_from and not start:
            with world.together():
                start_from(config.init_from, self.model, config, manifest)
        self.engine = Engine(self.model, config, ds_config, world)
        cleanup.callback(self.engine.close)
        self.table = table.to(world.device, self.engine.dtype)
        self._header = self._resume(start) if start else Header.of_new_run(config, manifest)
        self.progress, shuffle = self._header.progress, self._header.shuffle

        rows, self.sampler = head_rows(config, manifest.encoder.shape), None
        if rows < len(table):
            counts = target_counts(train_split, world, config.train.read_threads)
            self.sampler = CandidateSampler(counts, rows, config.train.seed)
        self.fast = FastPaths.check(config, rows, self.table, world)
        self.feeder = Feeder(world.device, encoder)
        self.reader, val_reader = (make_reader(s, config, world, self.fast.pattern) for s in (train_split, val_split))
        self._validator = Validator(val_reader, self.feeder, config.train.eval_samples, shuffle) if val_split else None
        order, steps = Order(len(train_split), config.train.seed, shuffle), range(start + 1, self.steps + 1)
        self.stream = cleanup.enter_context(closing(SampleStream(self.reader, order, config.train.batch_size, steps)))
        self._all_is_well = False
        """Whether every rank is known to have its next batch, and no save to have failed."""
        self._learned_from: Batch | None = None
        self._last_ce = 0.0
        self._announce()
        self.tracker = Tracker(config, start, self.steps) if world.is_main else None
        if self.tracker:
            cleanup.callback(self.tracker.close)

    def step(self, step: int, stop: StopRequest) -> int:
        """Returns the signal that all ranks agree to stop on, or 0. The host waits for the device once, at the end."""
        train, world, started = self.config.train, self.world, time.perf_counter()
        if not self._all_is_well:
            with world.together():
                self.folder.wait()
                self.stream.check()
        batch, lr = self.stream.take(), learning_rate(step, self.steps, train)
        head, backward = self._head(step, batch), self.engine.backward
        found = accumulate_gradient(self.model, head, batch, train.infonce_weight, self.feeder, backward, world)
        found["grad_norm"] = self.engine.step(lr)

        # While the device works. Only the rank that meets a fault knows of it, so the news travels with the figures.
        if upcoming := self.stream.advance(wait=not stop.signal):
            self.feeder.stage(upcoming.passes[0])
        peak_seconds = self._seconds_at_peak(batch)
        alarms = world.highest(stop.signal, not upcoming or self.folder.save_failed())
        *values, stopping, trouble = torch.stack([*found.values(), *alarms]).tolist()
        self._all_is_well, self._last_ce = not trouble, values[1]

        names = ("ce_sampled" if name == "ce" and self.sampler else name for name in found)
        figures: Figures = dict(zip(names, values, strict=True), lr=lr)
        if self.model.aligns:
            figures["lr_y"] = lr * self.config.y_encoder.lr_multiplier
        if self.tracker:
            seconds = time.perf_counter() - started
            figures.update(tokens=batch.tokens, tokens_per_s=batch.tokens / seconds, data_wait=self.stream.waited)
            self.tracker.step(step, figures | ({"mfu": peak_seconds / seconds} if peak_seconds else {}))
        self._advance(step, skipped=not math.isfinite(values[-1]))
        self._learned_from = self._learned_from if self.progress.skipped_in_a_row else batch
        return int(stopping) if step < self.steps else 0

    def due(self, every: int) -> bool:
        """Whether it is time for something periodic. Weights that give no finite gradient are not worth it."""
        step = self.progress.step
        return step == self.steps or (every > 0 and step % every == 0 and not self.progress.skipped_in_a_row)

    def validate(self) -> bool:
        """Log the validation loss, and return whether it is the best so far."""
        if not self._validator:
            return False
        latest = self._validator(self.model, self.table, self.progress.step)
        if self.tracker:
            self.tracker.validation(latest)
        if not math.isfinite(latest.nll):
            raise self._diverged()
        best = self.progress.best
        is_best = latest.nll < (best.nll if best else math.inf)
        self.progress = replace(self.progress, latest=latest, best=latest if is_best else best)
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
        header, state = replace(self._header, progress=self.progress, config=self.config), self.engine.state()
        if self.world.is_main:
            self.folder.save(header, state, self.model.gains())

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
        candidates = self.sampler.draw(step, self.world.device) if self.sampler else None
        return self.model.head(self.table, batch.local_tokens, self.fast.compiled, candidates)

    def _diverged(self) -> SemdecError:
        return SemdecError(
            f"the run has diverged: after step {self.progress.step}, its loss is not finite.", _START_ANEW
        )

    def _resume(self, step: int) -> Header:
        header, state = read_checkpoint(checkpoint_path(self.folder.path, step))
        self.model.set_head_gain(header.head_gain)
        self.engine.load(state, updates=step - header.progress.skipped)
        # The last job may have died before it wrote the model folders, or the checkpoint may be an older one.
        self.world.on_main(lambda: self.folder.save_models(header, state, self.model.gains()))
        return header

    def _announce(self) -> None:
        ranks, features = self.world.size, "live" if self.feeder.encoder else "stored"
        log.info(
            f"Training {self.model.trained_parameters():,} parameters with ZeRO-2 on {ranks} rank{'s' * (ranks > 1)} "
            f"({self.world.device.type}, {str(self.engine.dtype).removeprefix('torch.')}, {features} features): "
            f"{self.steps:,} steps of {self.config.train.batch_size} from {len(self.reader.split):,} samples."
        )
        if self.sampler:
            log.info(
                f"The softmax is over {self.config.train.sampled_rows:,} of {len(self.table):,} rows, "
                "so the training loss is an estimate that reads low. Validation is exact."
            )
        if self.config.train.steps and self.config.train.epochs != TrainConfig.epochs:
            log.warning("train.steps beats train.epochs. To undo a --config file's steps, pass --train.steps null.")
        if self.progress.step:
            log.info(f"Resuming {self.config.out} after step {self.progress.step}.")

    def _seconds_at_peak(self, batch: Batch) -> float | None:
        """How long all ranks would take for this batch at their GPUs' peak, where that is known and logged."""
        if not (self.tracker and self.engine.dtype == torch.bfloat16 and (peak := bf16_peak(self.world.device))):
            return None
        return step_flops(batch.entries, self.config, self.manifest.encoder.shape, self.world.size) / (
            peak * self.world.size
        )

    def _advance(self, step: int, skipped: bool) -> None:
        in_a_row = self.progress.skipped_in_a_row + 1 if skipped else 0
        total = self.progress.skipped + skipped
        self.progress = replace(self.progress, step=step, skipped=total, skipped_in_a_row=in_a_row)
        if in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise SemdecError(
                f"the loss or its gradient was not finite in {in_a_row} steps in a row, up to step {step}.",
                _START_ANEW,
            )
        if skipped:
            log.warning(f"skipped step {step}: its gradient is not finite ({total} so far).")
