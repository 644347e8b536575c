"""Saving a run: its checkpoints and model folders, which a thread on rank 0 writes beside training."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from semdec.batches.reader import Batch
from semdec.errors import diverged, summary
from semdec.frozen.tokens import Tokenizers
from semdec.saved.checkpoint import (
    DamagedCheckpoint,
    Header,
    Progress,
    State,
    Validation,
    checkpoint_path,
    read_checkpoint,
    saved_steps,
    write_checkpoint,
)
from semdec.saved.model_folder import BEST, LATEST, ModelInfo, info_if_whole, run_id, write_model
from semdec.saved.path_cache import remember, shards_key
from semdec.shards.manifest import Manifest
from semdec.shards.storage import Location
from semdec.training.engine import Engine
from semdec.training.step import Objective

log = logging.getLogger("semdec")


def remember_paths(run: Path, manifest: Manifest, folders: list[str]) -> None:
    """Of the shard sets, and of the models that they have from folders."""
    places = [str(own.absolute()) if (own := Location(folder).local) else folder for folder in folders]
    remember(run, shards_key(folders[0], manifest.fingerprint), places)
    for model in (manifest.encoder, manifest.encoder.vocabulary):
        if model and Path(model.name).is_absolute():
            remember(run, model.revision, [model.name])


class Saver:
    """All ranks make the same calls."""

    def __init__(
        self,
        header: Header,
        manifest: Manifest,
        tokenizers: Tokenizers,
        objective: Objective,
        engine: Engine,
        steps: int,
    ) -> None:
        self.header = header
        """Of the newest checkpoint, or of a run that has none yet."""
        self.learned_from: Batch | None = None
        """The batch that made the newest weights."""
        self._manifest, self._tokenizers, self._objective, self._engine = manifest, tokenizers, objective, engine
        self._run, self._train, self._steps = Path(header.config.out), header.config.train, steps
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def is_due(self, progress: Progress) -> bool:
        is_best = progress.best is not None and progress.best.step == progress.step
        return is_best or progress.has_stalled(self._train) or progress.is_due(self._train.save_every, self._steps)

    def save(self, progress: Progress) -> None:
        """The ranks wait for the save before this one, and for the gather, but not for this one to be written."""
        # No step has tried the newest weights yet, and diverged ones must not take the place of good ones.
        if self.learned_from and not self._objective.is_finite(self.learned_from):
            raise diverged(progress.step)
        self.wait()
        self.header, state = replace(self.header, progress=progress), self._engine.state()
        if self._engine.world.is_main:
            state.weights.update({name: x.cpu() for name, x in self._objective.model.constants().items()})
            self._writing = self._writer.submit(self._write_all, self.header, state)

    def wait(self) -> None:
        """Until all is written. If that failed, all ranks raise the cause."""
        with self._engine.world.together():
            if self._writing:
                self._writing.result()

    def has_failed(self) -> bool:
        """Only rank 0 can tell."""
        return self._writing is not None and self._writing.done() and self._writing.exception() is not None

    def close(self) -> None:
        self._writer.shutdown()

    def restore_models(self, header: Header, state: State) -> None:
        """Bring both model folders to where this checkpoint says that they are. For rank 0 alone."""
        self._write_models(header.progress, state)
        if (best := header.progress.best) and best.step != header.progress.step:
            self._write_best(BEST, best)

    def _write_all(self, header: Header, state: State) -> None:
        write_checkpoint(checkpoint_path(self._run, header.progress.step), header, state)
        self._prune(header.progress.best)
        self._write_models(header.progress, state)

    def _write_models(self, progress: Progress, state: State) -> None:
        self._write_model(LATEST, progress.step, progress.latest, state)
        if progress.best and progress.best.step == progress.step:
            self._write_model(BEST, progress.step, progress.best, state, is_best=True)
        elif progress.best and progress.has_stalled(self._train):  # the result of early stopping is its best step
            self._write_best(LATEST, progress.best)

    def _write_best(self, name: str, best: Validation) -> None:
        try:
            _, state = read_checkpoint(checkpoint_path(self._run, best.step))
        except (DamagedCheckpoint, FileNotFoundError) as error:
            if not (there := info_if_whole(self._run / name)) or there.step != best.step:
                log.warning(f"cannot write the best weights to {self._run / name}: {summary(error)}.")
        else:
            self._write_model(name, best.step, best, state, is_best=True)

    def _prune(self, best: Validation | None) -> None:
        for step in saved_steps(self._run)[: -self._train.keep_checkpoints]:
            if not best or step != best.step:
                checkpoint_path(self._run, step).unlink()

    def _write_model(
        self, name: str, step: int, validation: Validation | None, state: State, is_best: bool = False
    ) -> None:
        manifest, config = self._manifest, self.header.config
        info = ModelInfo(config, manifest.encoder, manifest.text, manifest.fingerprint, step)
        info = replace(info, run=run_id(self.header), best=is_best or None, guarded=self.header.guarded)
        write_model(self._run / name, info, validation, self.header.scale_factors.fold(state.weights), self._tokenizers)
