"""Where a run's figures go: `metrics.jsonl`, the progress line, and wandb. For rank 0 alone."""

import json
import logging
import math
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch

from semdec.batches.reader import Batch
from semdec.cluster.world import World
from semdec.errors import summary
from semdec.files import replacing, write_atomically
from semdec.inference.answers import Answer
from semdec.models.flops import Flops, bf16_peak
from semdec.saved.checkpoint import Header, Progress
from semdec.settings.run import Config
from semdec.training.validation import Report

log = logging.getLogger("semdec")

METRICS = "metrics.jsonl"
_PROGRESS_SECONDS = 5
_ANSWER_COLUMNS, _SHOWN_CHARACTERS = ["problem", "reference", "answer"], 200
_WANDB_CLOSING_SECONDS = 30

Callback = Callable[[dict[str, Any]], Any]


class Tracker:
    def __init__(self, header: Header, steps: int, world: World, dtype: torch.dtype, callback: Callback | None) -> None:
        config, self._rows = header.config, header.shape.table_rows
        self._config, self._steps, self._ranks, self._callback = config, steps, world.size, callback
        self._flops = Flops(config.model, config.aligner, config.train, header.shape)
        self.is_told_to_end = False
        self.callbacks_error: Exception | None = None
        self._path = Path(header.config.out) / METRICS
        self._drop_lines_after(header.progress)
        self._wandb = _Wandb(header.config) if header.config.wandb.project else None
        self._peak = bf16_peak(world.device) if dtype == torch.bfloat16 else None
        self._start, self._started = header.progress.step, time.perf_counter()
        self._shown, self._tokens, self._last_ce = self._started, 0, 0.0
        self._eager_steps = 0
        """Since the last line."""

    def step(
        self,
        batch: Batch,
        losses: dict[str, float],
        norm: float,
        lr: float,
        seconds: float,
        waited: float,
        eager: bool | None,
    ) -> None:
        """`eager` is whether some rank had to leave its fixed sizes. It is None in a job that has none."""
        config, step = self._config, batch.step
        assert step
        self._last_ce = losses["ce"]
        self._eager_steps += bool(eager)
        if config.train.head_rows(self._rows) < self._rows:
            losses = {"ce_sampled" if name == "ce" else name: loss for name, loss in losses.items()}
        if step % config.train.log_every == 0 or step == self._steps:
            line = losses | {"grad_norm": norm, "lr": lr}
            if config.aligns:
                line["lr_y"] = lr * config.y_encoder.lr_multiplier
            line |= {"tokens": batch.tokens, "tokens_per_s": batch.tokens / seconds, "data_wait": waited}
            if self._peak:
                line["mfu"] = self._flops.of_step(batch.entries, self._ranks) / (seconds * self._peak * self._ranks)
            if eager is not None:
                line["eager_steps"], self._eager_steps = self._eager_steps, 0
            self._write(step, line)
        self._tokens += batch.tokens
        self._show(step, losses)

    def validation(self, report: Report) -> None:
        found, sets = report.whole, report.sets if self._config.mix else {}
        each = {f"val_nll/{folder}": one.nll for folder, one in sets.items()}
        self._write(found.step, {"val_nll": found.nll, "val_nll_shuffled": found.nll_shuffled, **each})
        other = "" if found.nll_shuffled is None else f", {found.nll_shuffled:.3f} with another problem"
        log.info(f"step {found.step}/{self._steps}  validation: {found.nll:.3f} nats per token{other}")
        for folder, one in sets.items():
            log.info(f"  {one.nll:.3f} on {folder}")
        rows = [[t.problem, str(Answer(t.thinking, t.solution, True)), str(answer)] for t, answer in report.answers]
        for row in rows:  # quoted, so that line breaks show and escape codes stay text
            cells = (f"  {name:<11}{_clipped(text)}" for name, text in zip(_ANSWER_COLUMNS, row, strict=True) if text)
            log.info("\n".join(cells))
        if self._wandb and rows:
            self._wandb.lines.put({"step": found.step, "answers": rows})

    def warn_if_useless(self, progress: Progress) -> None:
        loss = progress.latest.nll if progress.latest else self._last_ce
        if loss > (uniform := math.log(self._rows)):
            log.warning(
                f"the run ends at {loss:.2f} nats per token, which is worse than a uniform guess ({uniform:.2f}).\n"
                "If its training loss is low, it has overfitted: use model-best/. If not, try another --train.lr."
            )

    def close(self) -> None:
        if self._wandb:
            # The other ranks wait meanwhile.
            self._wandb.close(min(_WANDB_CLOSING_SECONDS, self._config.train.timeout / 2))
            self._wandb = None

    def _show(self, step: int, losses: dict[str, float]) -> None:
        now = time.perf_counter()
        if now - self._shown < _PROGRESS_SECONDS and step not in (self._start + 1, self._steps):
            return
        shown = "  ".join(f"{name} {x:.3f}" for name, x in losses.items())
        if "ce_sampled" in losses:
            shown = f"sampled {shown}"
        rate = self._tokens / (now - self._shown)
        left = timedelta(seconds=round((now - self._started) / (step - self._start) * (self._steps - step)))
        log.info(f"step {step}/{self._steps}  {shown}  {rate:,.0f} tokens/s  {left} left")
        self._shown, self._tokens = now, 0

    def _write(self, step: int, figures: Mapping[str, float | None]) -> None:
        line = {"step": step} | {k: v if v is not None and math.isfinite(v) else None for k, v in figures.items()}
        try:
            with self._path.open("a") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from error
        if self._wandb:
            self._wandb.lines.put(line)
        if self._callback and not self.callbacks_error:
            try:
                answer = self._callback(dict(line))
                self.is_told_to_end |= answer is True or answer is np.True_  # and not, say, what `file.write` returns
            except Exception as error:  # which waits until the run is saved
                self.is_told_to_end, self.callbacks_error = True, error

    def _drop_lines_after(self, saved: Progress) -> None:
        """Those steps and validations will be run again. Damaged lines go too."""
        with replacing(self._path) as partial, partial.open("w") as file:
            for line in read_metrics(self._path.parent):
                if line["step"] <= (saved.validated_step if "val_nll" in line else saved.step):
                    file.write(json.dumps(line) + "\n")


def _clipped(text: str) -> str:
    return repr(text[:_SHOWN_CHARACTERS]) + "…" * (len(text) > _SHOWN_CHARACTERS)


def read_metrics(run: Path) -> Iterator[dict[str, Any]]:
    """The whole lines of a run's metrics.jsonl. A last one that a crash cut short is not worth a warning."""
    if not (path := run / METRICS).is_file():
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if not text.endswith(b"\n") or not text.strip():
                continue
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                line = None
            has_step = isinstance(line, dict) and isinstance(line.get("step"), int)
            if has_step and all(isinstance(value, int | float | None) for value in line.values()):
                yield line
            else:
                log.warning(f"{path}, line {number} is damaged, and is passed over.")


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
                reinit="create_new",  # beside any run of the caller's own
                dir=config.out,
                config=asdict(config),
                settings=wandb.Settings(console="off", quiet=True),
            )
            # wandb's own step may not go back, and a resumed run's does.
            run.define_metric("*", step_metric="step")
            for line in iter(self.lines.get, None):
                if "answers" in line:
                    line["answers"] = wandb.Table(columns=_ANSWER_COLUMNS, data=line["answers"])
                run.log(line)
            run.finish()
        except Exception as error:
            log.warning(f"wandb failed, and training goes on without it: {summary(error)}.")
            for _ in iter(self.lines.get, None):
                pass
