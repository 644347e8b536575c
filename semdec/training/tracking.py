"""Where a run's figures go: `metrics.jsonl`, the progress line, and wandb. For rank 0 alone."""

import json
import logging
import math
import queue
import secrets
import threading
import time
from collections.abc import Mapping
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

from semdec.config import Config
from semdec.errors import summary
from semdec.files import replacing, write_atomically
from semdec.saved.checkpoint import Validation
from semdec.saved.metrics import METRICS, read_metrics

log = logging.getLogger("semdec")

_PROGRESS_SECONDS = 5
_WANDB_CLOSING_SECONDS = 30


class Tracker:
    def __init__(self, config: Config, start: int, steps: int) -> None:
        self._path, self._every, self._steps = Path(config.out) / METRICS, config.train.log_every, steps
        self._drop_lines_after(start)
        self._wandb = _Wandb(config) if config.wandb.project else None
        self._patience = min(_WANDB_CLOSING_SECONDS, config.train.timeout / 2)  # the other ranks wait meanwhile
        self._start, self._started = start, time.perf_counter()
        self._shown, self._tokens = self._started, 0.0

    def step(self, step: int, losses: dict[str, float], figures: dict[str, float]) -> None:
        if step % self._every == 0 or step == self._steps:
            self._write(step, losses | figures)
        now = time.perf_counter()
        self._tokens += figures["tokens"]
        if now - self._shown >= _PROGRESS_SECONDS or step in (self._start + 1, self._steps):
            shown = "sampled " * ("ce_sampled" in losses) + "  ".join(f"{name} {x:.3f}" for name, x in losses.items())
            left = timedelta(seconds=round((now - self._started) / (step - self._start) * (self._steps - step)))
            log.info(
                f"step {step}/{self._steps}  {shown}  {self._tokens / (now - self._shown):,.0f} tokens/s  {left} left"
            )
            self._shown, self._tokens = now, 0

    def validation(self, found: Validation) -> None:
        self._write(found.step, {"val_nll": found.nll, "val_nll_shuffled": found.nll_shuffled})
        other = "" if found.nll_shuffled is None else f", {found.nll_shuffled:.3f} with another problem"
        log.info(f"step {found.step}/{self._steps}  validation: {found.nll:.3f} nats per token{other}")

    def close(self) -> None:
        if self._wandb:
            self._wandb.close(self._patience)
            self._wandb = None

    def _write(self, step: int, figures: Mapping[str, float | None]) -> None:
        line = {"step": step} | {k: v if v is not None and math.isfinite(v) else None for k, v in figures.items()}
        try:
            with self._path.open("a") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error
        if self._wandb:
            self._wandb.lines.put(line)

    def _drop_lines_after(self, step: int) -> None:
        """Those steps will be run again. Damaged lines go too."""
        with replacing(self._path) as partial, partial.open("w") as file:
            file.writelines(json.dumps(line) + "\n" for line in read_metrics(self._path.parent) if line["step"] <= step)


class _Wandb:
    """Talks to wandb from a thread of its own, so that neither its errors nor its silence can hold up training."""

    def __init__(self, config: Config) -> None:
        self.lines: queue.SimpleQueue[dict | None] = queue.SimpleQueue()
        id_file = Path(config.out) / "wandb_id"
        if not id_file.exists():
            write_atomically(id_file, secrets.token_hex(8))
        self._thread = threading.Thread(target=self._send, args=(config, id_file.read_text()), daemon=True)
        self._thread.start()

    def close(self, patience: float) -> None:
        self.lines.put(None)
        self._thread.join(patience)
        if self._thread.is_alive():
            log.warning("wandb does not answer. metrics.jsonl has every figure.")

    def _send(self, config: Config, run_id: str) -> None:
        try:
            import wandb

            run = wandb.init(
                project=config.wandb.project,
                name=Path(config.out).resolve().name,
                id=run_id,
                resume="allow",
                dir=config.out,
                config=asdict(config),
                settings=wandb.Settings(console="off", quiet=True),
            )
            # wandb's own step may not go back, and a resumed run's does.
            run.define_metric("*", step_metric="step")
            for line in iter(self.lines.get, None):
                run.log(line)
            run.finish()
        except Exception as error:
            log.warning(f"wandb failed, and training goes on without it: {summary(error)}.")
            for _ in iter(self.lines.get, None):
                pass
