"""A run's folder: claiming it, choosing the checkpoint to resume from, and saving into it. For rank 0 alone."""

import fcntl
import logging
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import yaml
from torch import Tensor

from semdec.config import Config
from semdec.data.manifest import Manifest
from semdec.data.tokens import Tokenizers
from semdec.errors import SemdecError, summary
from semdec.files import PARTIAL, write_atomically
from semdec.saved.checkpoint import (
    DamagedCheckpoint,
    Header,
    State,
    Validation,
    checkpoint_path,
    newest_whole,
    read_checkpoint,
    saved_steps,
    write_checkpoint,
)
from semdec.saved.model_folder import BEST, LATEST, ModelInfo, model_step, write_model
from semdec.schema import defining_settings

log = logging.getLogger("semdec")

_LOCK = ".semdec-lock"


class RunFolder:
    def __init__(self, config: Config, manifest: Manifest) -> None:
        self.path, self.config, self.manifest = Path(config.out), config, manifest
        self._tokenizers = Tokenizers.of_shards(config.data, manifest)
        self._writer, self._writing = ThreadPoolExecutor(1), list[Future[None]]()

    def claim(self, steps: int, cleanup: ExitStack) -> int:
        """Hold the folder until `cleanup` ends, and return the step to resume from, or 0."""
        ours = (self.path / _LOCK).exists() or saved_steps(self.path)
        if not ours and any((self.path / name).exists() for name in ("config.yaml", "metrics.jsonl", LATEST, BEST)):
            raise self._taken("files that a new run would overwrite")
        (self.path / "checkpoints").mkdir(parents=True, exist_ok=True)
        self._lock(cleanup)
        cleanup.callback(self._writer.shutdown)  # a save that is under way ends before the lock does
        header, damaged = newest_whole(self.path)
        if header:
            self._check_same_run(header, steps)
            self._keep_models_after(header.progress.step)
        elif (self.path / LATEST).exists():
            raise self._taken("a trained model, and no checkpoint to resume it from")
        for path in damaged:
            path.rename(path.with_suffix(".damaged"))
        for path in (*self.path.glob(PARTIAL), *self.path.glob(f"*/{PARTIAL}")):
            path.unlink()
        write_atomically(self.path / "config.yaml", yaml.safe_dump(asdict(self.config), sort_keys=False))
        return header.progress.step if header else 0

    def save(self, header: Header, state: State) -> None:
        """Start to write the checkpoint and the model folders, beside whatever the job does next."""
        self._writing.append(self._writer.submit(self._save, header, state))

    def save_failed(self) -> bool:
        return any(future.done() and future.exception() for future in self._writing)

    def wait(self) -> None:
        """Until all is written. Raises the error of a save that failed."""
        while self._writing:
            self._writing.pop(0).result()

    def save_models(self, header: Header, state: State) -> None:
        """Bring both model folders to where this checkpoint says that they are."""
        progress, best = header.progress, header.progress.best
        self._write_model(LATEST, progress.step, progress.latest, header.gains.fold(state.weights))
        if best and best.step != model_step(self.path / BEST):
            try:
                if best.step != progress.step:
                    _, state = read_checkpoint(checkpoint_path(self.path, best.step))
            except (DamagedCheckpoint, FileNotFoundError) as error:
                log.warning(f"cannot write {self.path / BEST}: {summary(error)}.")
            else:
                self._write_model(BEST, best.step, best, header.gains.fold(state.weights))

    def _save(self, header: Header, state: State) -> None:
        write_checkpoint(checkpoint_path(self.path, header.progress.step), header, state)
        self._prune(header.progress.best)
        self.save_models(header, state)

    def _prune(self, best: Validation | None) -> None:
        for step in saved_steps(self.path)[: -self.config.train.keep_checkpoints]:
            if not best or step != best.step:
                checkpoint_path(self.path, step).unlink()

    def _write_model(self, name: str, step: int, validation: Validation | None, weights: dict[str, Tensor]) -> None:
        info = ModelInfo(self.config, self.manifest.encoder, self.manifest.text, self.manifest.fingerprint, step)
        write_model(self.path / name, info, validation, weights, self._tokenizers)

    def _taken(self, by: str) -> SemdecError:
        return SemdecError(f"{self.path} holds {by}.", "Pass another --out.")

    def _lock(self, cleanup: ExitStack) -> None:
        # The kernel drops the lock with the process, however that ends.
        file = cleanup.enter_context((self.path / _LOCK).open("a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SemdecError(f"another job is training in {self.path}.", "Stop it, or pass another --out.") from None
        except OSError as error:  # Lustre, for one, may be mounted without locks
            log.warning(f"cannot lock {self.path} ({error.strerror}): see to it that no second job uses it.")

    def _keep_models_after(self, step: int) -> None:
        """Their checkpoints are lost or damaged, so they are the only copies of those weights."""
        for name in (BEST, LATEST):
            if (newer := model_step(self.path / name)) > step:
                kept = shutil.copytree(self.path / name, self.path / f"model-step-{newer}", dirs_exist_ok=True)
                log.warning(f"{name}/ is newer than the last whole checkpoint, of step {step}. It is kept as {kept}.")

    def _check_same_run(self, header: Header, steps: int) -> None:
        if header.fingerprint != self.manifest.fingerprint:
            raise SemdecError(
                f"{self.path} was trained on other data: fingerprint {header.fingerprint[:12]}, "
                f"where --data {self.config.data} has {self.manifest.fingerprint[:12]}.",
                f"Pass its own shards (last seen in {header.config.data}), or another --out for a new run.",
            )
        if header.shape != self.manifest.encoder.shape:
            raise SemdecError(
                f"the features in {self.config.data} have other gains than those that {self.path} was trained on.",
                f"Pass its own shards (last seen in {header.config.data}), or new ones built with --like them.",
            )
        then, now = defining_settings(header.config), defining_settings(self.config)
        if changed := [f"--{flag} {then[flag]} (not {now[flag]})" for flag in now if then[flag] != now[flag]]:
            raise SemdecError(
                f"{self.path} was trained with {', '.join(changed)}.",
                "Pass the same settings to resume it, or another --out for a new run.",
            )
        if header.progress.step > steps:
            raise SemdecError(
                f"{self.path} is at step {header.progress.step}, past the {steps} steps asked for.",
                "Raise --train.steps, or pass another --out for a new run.",
            )
