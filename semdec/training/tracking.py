"""Reporting a run's metrics to `metrics.jsonl`, the terminal, wandb and the user's callback. Only rank 0 does this."""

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
from semdec.errors import first_line
from semdec.files import atomic_replace, write_atomically
from semdec.inference.answers import Answer
from semdec.metrics.text_metrics import format_scores
from semdec.models.flops import Flops, bf16_peak
from semdec.saved.checkpoint import Header, Progress
from semdec.settings.run import Config
from semdec.shards.samples import Text
from semdec.training.step import CTC_LEFT_OUT
from semdec.training.validation import ValidationReport

log = logging.getLogger("semdec")

_METRICS_FILE = "metrics.jsonl"
_PROGRESS_INTERVAL_SECONDS = 5
_EXAMPLE_COLUMNS = ["problem", "reference", "answer"]
_MAX_SHOWN_CHARACTERS = 200
_MAX_WANDB_CLOSE_SECONDS = 30

Callback = Callable[[dict[str, Any]], Any]
"""A user's function that receives each record of `metrics.jsonl`, and returns True to stop the run."""


class Tracker:
    """A `Tracker` turns the results of steps and validations into records, and sends each record to every output."""

    def __init__(
        self, header: Header, total_steps: int, world: World, dtype: torch.dtype, callback: Callback | None
    ) -> None:
        config = header.config
        self._config = config
        self._first_step = header.progress.step
        self._total_steps = total_steps
        self._world_size = world.size
        self._vocabulary_size = header.shape.table_rows
        self._flops = Flops(config.model, config.aligner, config.train, header.shape)
        self._peak_flops = bf16_peak(world.device) if dtype == torch.bfloat16 else None

        self._callback = callback
        self.stop_requested = False
        """Whether the callback has asked to stop the run, or has raised."""
        self.callback_error: Exception | None = None
        """The exception that the callback raised. The training loop raises it again after saving the run."""

        self._metrics_path = Path(config.out) / _METRICS_FILE
        self._drop_records_after(header.progress)
        self._wandb = _WandbLogger(config) if config.wandb.project else None
        self._progress_line = _ProgressLine(header.progress.step, total_steps)
        self._latest_cross_entropy = 0.0
        self._eager_steps_since_record = 0
        self._left_out_since_record = 0
        self._left_out_in_job = 0

    def log_step(
        self,
        batch: Batch,
        losses: dict[str, float],
        grad_norm: float,
        lr: float,
        seconds: float,
        data_wait: float,
        ran_eagerly: bool | None,
    ) -> None:
        """Report a training step that took `seconds`, and waited `data_wait` seconds for its data.

        `ran_eagerly` is whether the batch exceeded the static shapes on any rank. It is None if the job has none.
        """
        assert batch.step
        self._latest_cross_entropy = losses["ce"]
        num_left_out = round(losses.pop(CTC_LEFT_OUT, 0))
        self._left_out_since_record += num_left_out
        self._left_out_in_job += num_left_out
        if ran_eagerly:
            self._eager_steps_since_record += 1
        uses_sampled_softmax = self._config.train.softmax_size(self._vocabulary_size) < self._vocabulary_size
        if uses_sampled_softmax:
            losses = {("ce_sampled" if name == "ce" else name): loss for name, loss in losses.items()}

        if batch.step % self._config.train.log_every == 0 or batch.step == self._total_steps:
            metrics = losses | {"grad_norm": grad_norm, "lr": lr}
            if self._config.has_aligner:
                metrics["lr_y"] = lr * self._config.y_encoder.lr_multiplier
            metrics |= {"tokens": batch.tokens, "tokens_per_s": batch.tokens / seconds, "data_wait": data_wait}
            if self._config.model.has_ctc_head:
                metrics[CTC_LEFT_OUT] = self._left_out_since_record
                self._left_out_since_record = 0
            if self._peak_flops:
                step_flops = self._flops.step_flops(batch.entries, self._world_size)
                metrics["mfu"] = step_flops / (seconds * self._peak_flops * self._world_size)
            if ran_eagerly is not None:
                metrics["eager_steps"] = self._eager_steps_since_record
                self._eager_steps_since_record = 0
            self._record(batch.step, metrics)
        self._progress_line.update(batch.step, batch.tokens, losses)

    def log_validation(self, report: ValidationReport) -> None:
        """Report a validation's losses and example answers."""
        overall = report.overall
        by_folder = report.by_folder if self._config.mix else {}
        metrics = {"val_nll": overall.nll, "val_nll_shuffled": overall.nll_shuffled}
        metrics |= {f"val_nll/{folder}": result.nll for folder, result in by_folder.items()}
        if overall.greedy:
            metrics |= {"val_wer": overall.greedy.wer, "val_cer": overall.greedy.cer}
        self._record(overall.step, metrics)

        mismatched = "" if overall.nll_shuffled is None else f", {overall.nll_shuffled:.3f} with another problem"
        log.info(f"step {overall.step}/{self._total_steps}  validation: {overall.nll:.3f} nats per token{mismatched}")
        for folder, result in by_folder.items():
            log.info(f"  {result.nll:.3f} on {folder}")
        self._log_error_rates(report)
        if overall.scores:
            log.info(f"  answers: {format_scores(overall.scores)}")
        self._log_examples(overall.step, report.examples)

    def warn_about_result(self, progress: Progress) -> None:
        """Warn if the CTC loss has left out samples, or if the final loss is worse than a uniform distribution's."""
        if self._left_out_in_job:
            drawn = (progress.step - self._first_step) * self._config.train.batch_size
            log.warning(
                f"CTC left out {self._left_out_in_job:,} of this job's {drawn:,} samples, whose texts are cut or have "
                "more bytes than the head has outputs.\n"
                f"If those texts are right, raise --model.ctc_outputs from {self._config.model.ctc_outputs}."
            )
        loss = progress.latest.nll if progress.latest else self._latest_cross_entropy
        uniform_loss = math.log(self._vocabulary_size)
        if loss > uniform_loss:
            log.warning(
                f"the run ends at {loss:.2f} nats per token, "
                f"which is worse than a uniform guess ({uniform_loss:.2f}).\n"
                "If its training loss is low, it has overfitted: use model-best/. If not, try another --train.lr."
            )

    def close(self) -> None:
        if self._wandb:
            # The other ranks are waiting in a collective, which must not time out.
            self._wandb.close(timeout=min(_MAX_WANDB_CLOSE_SECONDS, self._config.train.timeout / 2))
            self._wandb = None

    def _log_error_rates(self, report: ValidationReport) -> None:
        """Log a CTC head's error rates, and what they mean for the model's answers."""
        result = report.overall
        if not result.greedy:
            return
        log.info(f"  CTC alone, with no search: {result.greedy}")
        if result.greedy.follows_frames:
            log.info(f"  The model answers with {result.search}.")
        else:
            symptom = "writes only blanks" if report.writes_only_blanks else "does not spell the texts"
            log.info(
                f"  The CTC head {symptom}, so the decoder answers alone. That is right for a translation or a label. "
                "A transcript needs more steps, or another --train.lr."
            )

    def _log_examples(self, step: int, examples: list[tuple[Text, Answer]]) -> None:
        table = []
        for text, answer in examples:
            reference = Answer(text.thinking, text.solution, finished=True)
            cells = [text.problem, str(reference), str(answer)]
            table.append(cells)
            named_cells = zip(_EXAMPLE_COLUMNS, cells, strict=True)
            log.info("\n".join(f"  {column:<11}{_quote_and_truncate(cell)}" for column, cell in named_cells if cell))
        if self._wandb and table:
            self._wandb.send({"step": step, "answers": table})

    def _record(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """Send one record to `metrics.jsonl`, wandb and the callback. JSON has no NaN or inf, so those become null."""
        record: dict[str, float | None] = {"step": step}
        for name, value in metrics.items():
            record[name] = value if value is not None and math.isfinite(value) else None
        try:
            with self._metrics_path.open("a") as file:
                file.write(json.dumps(record) + "\n")
        except OSError as error:  # the error of a failed write does not name the file
            raise OSError(error.errno, error.strerror, str(self._metrics_path)) from error
        if self._wandb:
            self._wandb.send(record)
        self._run_callback(record)

    def _run_callback(self, record: dict[str, Any]) -> None:
        if not self._callback or self.callback_error:
            return
        try:
            result = self._callback(dict(record))
        except Exception as error:
            self.callback_error = error
            self.stop_requested = True
            return
        # Other truthy values do not count, because a lambda may return one by accident, as from `file.write`.
        if result is True or result is np.True_:
            self.stop_requested = True

    def _drop_records_after(self, saved: Progress) -> None:
        """Rewrite `metrics.jsonl` without damaged lines, and without the steps and validations that will run again."""
        with atomic_replace(self._metrics_path) as temporary_path, temporary_path.open("w") as file:
            for record in read_metrics(self._metrics_path.parent):
                last_saved_step = saved.last_validated_step if "val_nll" in record else saved.step
                if record["step"] <= last_saved_step:
                    file.write(json.dumps(record) + "\n")


class _ProgressLine:
    """A `_ProgressLine` logs the losses, throughput and remaining time every few seconds."""

    def __init__(self, start_step: int, total_steps: int) -> None:
        self._start_step = start_step
        self._total_steps = total_steps
        self._start_time = time.perf_counter()
        self._last_line_time = self._start_time
        self._tokens_since_line = 0

    def update(self, step: int, tokens: int, losses: dict[str, float]) -> None:
        """Count a step's tokens, and log a line if one is due. The job's first and last steps always get one."""
        self._tokens_since_line += tokens
        current_time = time.perf_counter()
        seconds_since_line = current_time - self._last_line_time
        is_first_or_last = step in (self._start_step + 1, self._total_steps)
        if seconds_since_line < _PROGRESS_INTERVAL_SECONDS and not is_first_or_last:
            return

        loss_text = "  ".join(f"{name} {loss:.3f}" for name, loss in losses.items())
        if "ce_sampled" in losses:
            loss_text = f"sampled {loss_text}"
        tokens_per_second = self._tokens_since_line / seconds_since_line
        seconds_per_step = (current_time - self._start_time) / (step - self._start_step)
        time_left = timedelta(seconds=round(seconds_per_step * (self._total_steps - step)))
        log.info(f"step {step}/{self._total_steps}  {loss_text}  {tokens_per_second:,.0f} tokens/s  {time_left} left")
        self._last_line_time = current_time
        self._tokens_since_line = 0


def _quote_and_truncate(text: str) -> str:
    """Return the `repr` of the start of a text, so that line breaks are visible and escape codes have no effect."""
    ellipsis = "…" if len(text) > _MAX_SHOWN_CHARACTERS else ""
    return repr(text[:_MAX_SHOWN_CHARACTERS]) + ellipsis


def read_metrics(run: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of a run's `metrics.jsonl`.

    A damaged line is skipped with a warning. An unfinished last line, as a crash leaves, is skipped silently.
    """
    path = run / _METRICS_FILE
    if not path.is_file():
        return
    with path.open("rb") as file:
        for line_number, line in enumerate(file, 1):
            if not line.endswith(b"\n") or not line.strip():
                continue
            if record := _parse_record(line):
                yield record
            else:
                log.warning(f"{path}, line {line_number} is damaged, and is passed over.")


def _parse_record(line: bytes) -> dict[str, Any] | None:
    """Parse a line of `metrics.jsonl`. Return None unless it has an integer step, and only numbers and nulls."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict) or not isinstance(record.get("step"), int):
        return None
    return record if all(isinstance(value, int | float | None) for value in record.values()) else None


class _WandbLogger:
    """A `_WandbLogger` sends records to wandb from a background thread, so wandb cannot crash or stall training."""

    def __init__(self, config: Config) -> None:
        self._queue: queue.SimpleQueue[dict | None] = queue.SimpleQueue()
        """The records that are waiting to be sent. None tells the thread to finish."""
        id_file = Path(config.out) / "wandb_id"  # lets a resumed job continue the same wandb run
        if not id_file.exists():
            write_atomically(id_file, secrets.token_hex(8))
        self._thread = threading.Thread(target=self._drain_queue, args=(config, id_file.read_text()), daemon=True)
        self._thread.start()

    def send(self, record: dict[str, Any]) -> None:
        self._queue.put(record)

    def close(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the queued records to be sent."""
        self._queue.put(None)
        self._thread.join(timeout)
        if self._thread.is_alive():
            log.warning("wandb does not answer. metrics.jsonl has every figure.")

    def _drain_queue(self, config: Config, run_id: str) -> None:
        try:
            import wandb

            run = wandb.init(
                project=config.wandb.project,
                name=Path(config.out).resolve().name,
                id=run_id,
                resume="allow",
                reinit="create_new",  # leaves alone any wandb run that the calling program has open
                dir=config.out,
                config=asdict(config),
                settings=wandb.Settings(console="off", quiet=True),
            )
            # Plot against our step. wandb's built-in step may not decrease, and a resumed run repeats some steps.
            run.define_metric("*", step_metric="step")
            for record in iter(self._queue.get, None):
                if "answers" in record:
                    record["answers"] = wandb.Table(columns=_EXAMPLE_COLUMNS, data=record["answers"])
                run.log(record)
            run.finish()
        except Exception as error:
            log.warning(f"wandb failed, and training goes on without it: {first_line(error)}.")
            for _ in iter(self._queue.get, None):  # discard further records, so that the queue does not grow
                pass
