"""The training job."""

import logging
import math
import signal
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import torch

from semdec.config import Config, TrainConfig
from semdec.data.batch import Batch
from semdec.data.candidates import CandidateSampler, target_counts
from semdec.data.feeder import Feeder
from semdec.data.loader import read_table
from semdec.data.manifest import Manifest
from semdec.data.plan import step_samples
from semdec.data.shards import Split
from semdec.errors import SemdecError
from semdec.models.flops import bf16_peak, head_rows, step_flops
from semdec.models.head import Head
from semdec.models.joint import JointModel
from semdec.saved.checkpoint import Progress, checkpoint_path, read_checkpoint
from semdec.stopping import StopRequest
from semdec.training.ds_config import PACKAGED, read_ds_config, with_precision
from semdec.training.engine import Engine
from semdec.training.feeding import Lookahead, live_encoder, make_loader
from semdec.training.init_from import start_from
from semdec.training.memory import check_fits, out_of_memory_explained
from semdec.training.run_folder import RunFolder
from semdec.training.step import FastPaths, accumulate_gradient, learning_rate
from semdec.training.tracking import Figures, Tracker
from semdec.training.validation import gives_finite_loss, validate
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
        self.progress = self._resume(start) if start else Progress()

        rows, self.sampler = head_rows(config, manifest.encoder.shape), None
        if rows < len(table):
            counts = target_counts(train_split, world, config.train.read_threads)
            self.sampler = CandidateSampler(counts, rows, config.train.seed)
        self.fast = FastPaths.check(config, rows, self.table, world)
        self.feeder = Feeder(world.device, encoder)
        self.loader, self.val_loader = (
            make_loader(s, config, world, self.fast.pattern) for s in (train_split, val_split)
        )
        self.batches = Lookahead(cleanup.enter_context(closing(self._reads())), self.feeder, world)
        self._learned_from: Batch | None = None
        self._announce()
        self.tracker = Tracker(config, start, self.steps) if world.is_main else None
        if self.tracker:
            cleanup.callback(self.tracker.close)

    def step(self, step: int, stop: StopRequest) -> int:
        """Returns the signal that all ranks agree to stop on, or 0. The host waits for the device once, at the end."""
        train, world, started = self.config.train, self.world, time.perf_counter()
        batch, lr = self.batches.take(), learning_rate(step, self.steps, train)
        head = self._head(step, batch)
        found = accumulate_gradient(self.model, head, batch, step, train, self.feeder, self.engine.backward, world)
        found["grad_norm"] = self.engine.step(lr)

        fetched = step < self.steps and not stop.signal and self.batches.fetch()
        alarms = world.highest(stop.signal, not fetched)
        *values, stopping, unfetched = torch.stack([*found.values(), *alarms]).tolist()
        self.batches.all_fetched = not unfetched

        names = ("ce_sampled" if name == "ce" and self.sampler else name for name in found)
        figures: Figures = dict(zip(names, values, strict=True), lr=lr)
        if self.model.aligns:
            figures["lr_y"] = lr * self.config.y_encoder.lr_multiplier
        if self.tracker:
            self.tracker.step(step, figures | self._speed(batch, time.perf_counter() - started))
        self._advance(step, skipped=not math.isfinite(values[-1]))
        self._learned_from = self._learned_from if self.progress.skipped_in_a_row else batch
        return int(stopping) if step < self.steps else 0

    def due(self, every: int) -> bool:
        """Whether it is time for something periodic. Weights that give no finite gradient are not worth it."""
        step = self.progress.step
        return step == self.steps or (every > 0 and step % every == 0 and not self.progress.skipped_in_a_row)

    def validate(self) -> bool:
        """Log the validation loss, and return whether it is the best so far."""
        if not len(self.val_loader.split):
            return False
        latest = validate(
            self.model, self.table, self.val_loader, self.feeder, self.config.train.eval_samples, self.progress.step
        )
        if self.tracker:
            self.tracker.validation(latest)
        if not math.isfinite(latest.nll):
            raise self._diverged()
        best = self.progress.best
        is_best = latest.nll < (best.nll if best else math.inf)
        self.progress = replace(self.progress, latest=latest, best=latest if is_best else best)
        return is_best

    def save(self) -> None:
        """No step has tried the newest weights yet, so they are first tried on the batch that made them."""
        if batch := self._learned_from:
            head = self._head(self.progress.step, batch)
            if not gives_finite_loss(self.model, head, batch, self.feeder, self.world):
                raise self._diverged()
        state = self.engine.state()
        self.world.on_main(lambda: self.folder.save(self.progress, state, self.model.gains()))

    def leave(self, message: str) -> None:
        """Wait for rank 0's last log lines to be sent: a launcher may end all ranks soon after the first exits."""
        log.info(message)
        self.world.on_main(lambda: self.tracker.close() if self.tracker else None)

    def _head(self, step: int, batch: Batch) -> Head:
        candidates = self.sampler.draw(step, self.world.device) if self.sampler else None
        return self.model.head(self.table, batch.local_tokens, self.fast.compiled, candidates)

    def _diverged(self) -> SemdecError:
        return SemdecError(
            f"the run has diverged: after step {self.progress.step}, its loss is not finite.", _START_ANEW
        )

    def _reads(self) -> Generator[Batch, None, None]:
        train, steps = self.config.train, range(self.progress.step + 1, self.steps + 1)
        return self.loader.batches(step_samples(s, len(self.loader.split), train.batch_size, train.seed) for s in steps)

    def _resume(self, step: int) -> Progress:
        header, state = read_checkpoint(checkpoint_path(self.folder.path, step))
        self.engine.load(state, updates=step - header.progress.skipped)
        # The last job may have died between the checkpoint and the model folder, or the checkpoint may be an older one.
        self.world.on_main(lambda: self.folder.save_model(header.progress, state, self.model.gains()))
        return header.progress

    def _announce(self) -> None:
        ranks, features = self.world.size, "live" if self.feeder.encoder else "stored"
        log.info(
            f"Training {self.model.trained_parameters():,} parameters with ZeRO-2 on {ranks} rank{'s' * (ranks > 1)} "
            f"({self.world.device.type}, {str(self.engine.dtype).removeprefix('torch.')}, {features} features): "
            f"{self.steps:,} steps of {self.config.train.batch_size} from {len(self.loader.split):,} samples."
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

    def _speed(self, batch: Batch, seconds: float) -> Figures:
        figures: Figures = {"tokens": batch.tokens, "tokens_per_s": batch.tokens / seconds}
        figures["data_wait"] = self.batches.waited
        if self.engine.dtype == torch.bfloat16 and (peak := bf16_peak(self.world.device)):
            flops = step_flops(batch.entries, self.config, self.manifest.encoder.shape, self.world.size)
            figures["mfu"] = flops / (seconds * peak * self.world.size)
        return figures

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
