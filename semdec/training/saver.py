"""This module saves a run's checkpoints and model folders while training continues."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from semdec.batches.reader import Batch
from semdec.errors import divergence_error, first_line
from semdec.frozen.tokens import Tokenizers
from semdec.saved.checkpoint import (
    CheckpointTensors,
    DamagedCheckpoint,
    Header,
    Progress,
    ValidationResult,
    checkpoint_path,
    checkpoint_steps,
    read_checkpoint,
    write_checkpoint,
)
from semdec.saved.model_files import ModelInfo, try_read_model_info, write_model
from semdec.saved.model_folder import BEST_MODEL, LATEST_MODEL
from semdec.shards.manifest import Manifest
from semdec.training.engine import Engine
from semdec.training.step import Objective

log = logging.getLogger("semdec")


class Saver:
    """A `Saver` gathers the run's state on rank 0, and writes it there from a background thread.

    Each save writes a checkpoint, prunes old checkpoints, and updates the model folders. All ranks must call `save`
    and `wait` together.
    """

    def __init__(
        self,
        header: Header,
        manifest: Manifest,
        tokenizers: Tokenizers,
        objective: Objective,
        engine: Engine,
        steps: int,
    ) -> None:
        self.last_trained_batch: Batch | None = None
        """The batch of the most recent update, on which `save` tests the weights. The training loop sets it."""
        self._header = header
        self._manifest = manifest
        self._tokenizers = tokenizers
        self._objective = objective
        self._engine = engine
        self._steps = steps
        self._run = Path(header.config.out)
        self._train = header.config.train
        self._executor = ThreadPoolExecutor(1)
        self._last_write: Future[None] | None = None

    def is_due(self, progress: Progress) -> bool:
        """Return whether to save: at a new best step, at early stopping, every `save_every` steps, or at the end."""
        is_best = progress.best is not None and progress.best.step == progress.step
        return (
            is_best or progress.should_stop_early(self._train) or progress.is_due(self._train.save_every, self._steps)
        )

    def save(self, progress: Progress) -> None:
        """Wait for the previous save, gather the state on rank 0, and start writing it in the background."""
        # No step has run with the newest weights yet. If they have diverged, they must not replace good weights.
        if self.last_trained_batch and not self._objective.is_finite(self.last_trained_batch):
            raise divergence_error(progress.step)
        self.wait()
        state = self._engine.gather_state()
        if self._engine.world.is_main:
            state.weights.update({name: tensor.cpu() for name, tensor in self._objective.model.constants().items()})
            self._last_write = self._executor.submit(self._write_checkpoint_and_models, progress, state)

    def wait(self) -> None:
        """Wait until the last save is written. If writing failed, raise the error on all ranks."""
        with self._engine.world.fail_together():
            if self._last_write:
                self._last_write.result()

    def has_failed(self) -> bool:
        """Return whether the last save has failed, without waiting. This is always false on ranks other than 0."""
        write = self._last_write
        return write is not None and write.done() and write.exception() is not None

    def close(self) -> None:
        self._executor.shutdown()

    def restore_models(self, state: CheckpointTensors) -> None:
        """Rewrite both model folders to match the checkpoint that the job resumes from. Only rank 0 calls this."""
        progress = self._header.progress
        self._write_models(progress, state)
        if progress.best and progress.best.step != progress.step:
            self._write_best_from_checkpoint(BEST_MODEL, progress.best)

    def _write_checkpoint_and_models(self, progress: Progress, state: CheckpointTensors) -> None:
        write_checkpoint(checkpoint_path(self._run, progress.step), replace(self._header, progress=progress), state)
        self._prune(progress.best)
        self._write_models(progress, state)

    def _prune(self, best: ValidationResult | None) -> None:
        """Delete all checkpoints but the newest `keep_checkpoints` and the one with the best validation."""
        for step in checkpoint_steps(self._run)[: -self._train.keep_checkpoints]:
            if not best or step != best.step:
                checkpoint_path(self._run, step).unlink()

    def _write_models(self, progress: Progress, state: CheckpointTensors) -> None:
        """Write the current weights to `model/`, and also to `model-best/` if they are the best so far."""
        self._write_model(LATEST_MODEL, progress.step, progress.latest, state)
        if progress.best and progress.best.step == progress.step:
            self._write_model(BEST_MODEL, progress.step, progress.best, state, is_best=True)
        elif (best := progress.best_with_latest_search) and progress.should_stop_early(self._train):
            # The result of a run that stops early is its best step, and not its last.
            self._write_best_from_checkpoint(LATEST_MODEL, best)

    def _write_best_from_checkpoint(self, folder_name: str, best: ValidationResult) -> None:
        """Write the weights of the best step's checkpoint to a model folder, or warn if that checkpoint is lost."""
        try:
            _, state = read_checkpoint(checkpoint_path(self._run, best.step))
        except (DamagedCheckpoint, FileNotFoundError) as error:
            existing = try_read_model_info(self._run / folder_name)
            if not existing or existing.step != best.step:
                log.warning(f"cannot write the best weights to {self._run / folder_name}: {first_line(error)}.")
        else:
            self._write_model(folder_name, best.step, best, state, is_best=True)

    def _write_model(
        self,
        folder_name: str,
        step: int,
        validation: ValidationResult | None,
        state: CheckpointTensors,
        is_best: bool = False,
    ) -> None:
        info = ModelInfo(
            config=self._header.config,
            encoder=self._manifest.encoder,
            text=self._manifest.text,
            fingerprint=self._manifest.fingerprint,
            step=step,
            run=self._header.run_id,
            best=True if is_best else None,
            ancestors=self._header.ancestors,
            search=validation.search if validation else None,
            guarded=self._header.guarded,
        )
        weights = self._header.scale_factors.fold(state.weights)
        write_model(self._run / folder_name, info, validation, weights, self._tokenizers)
