"""Given the index entries of a global batch, this module reads one rank's micro-batches into host memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from semdec.batches.assignment import assign_batch, plan_micro_batches
from semdec.batches.lengths import sample_lengths
from semdec.batches.order import random_sample
from semdec.batches.packed_batch import PackedBatch, UnpackConfig, header_bytes, write_header
from semdec.batches.static_shapes import StaticShapes
from semdec.cluster.world import World
from semdec.models.flops import Flops
from semdec.settings.run import ModelConfig, TrainConfig, YEncoderConfig
from semdec.shards.layer_view import channel_ranges
from semdec.shards.samples import FP32_FEATURE_DTYPE
from semdec.shards.split import Split

# Static shapes are measured on runs of consecutive samples, because a run of index records costs only one read.
_MEASURED_RUNS = 8192
_SAMPLES_PER_RUN = 32

_REPLACEMENT_CANDIDATES = 61
_PROBLEM_LENGTH_FIELDS = ["source", "spelling"]

PickSamples = Callable[[int], np.ndarray]
"""A function that returns the numbers of a given count of representative samples, such as `Mixture.pick_samples`."""


@dataclass(frozen=True)
class Batch:
    """A `Batch` describes one global batch, and holds this rank's micro-batches of it."""

    step: int
    """The number of the training step, or 0 outside training."""
    entries: np.ndarray
    """The index entries of the global batch, with a length of 0 for any sequence that the model does not use."""
    tokens: int
    """The number of target tokens to predict in the global batch."""
    assignment: np.ndarray
    """A matrix with a row for each rank, which lists the batch indices of that rank's samples, padded with -1."""
    packed_batches: list[PackedBatch]
    """This rank's micro-batches, on the host."""
    batch_indices: list[np.ndarray]
    """For each of this rank's micro-batches, the indices of its samples in the global batch."""
    static_shapes: StaticShapes | None
    """The reader's static shapes if this rank's micro-batches all fit them, and otherwise None."""


@dataclass(frozen=True)
class BatchReader:
    """A `BatchReader` assigns a global batch to the ranks, and reads this rank's samples as packed batches."""

    split: Split
    model: ModelConfig
    y_encoder: YEncoderConfig | None
    train: TrainConfig
    world: World
    static_shapes: StaticShapes | None = None
    """The limits of a micro-batch. If this is None, the only limit is `train.micro_tokens`."""

    def with_static_shapes(self, pick_samples: PickSamples) -> "BatchReader":
        """Return a copy of this reader with static shapes, which rank 0 measures. All ranks must call this."""
        values = self.world.run_on_main(lambda: vars(self.measure_static_shapes(pick_samples)))
        return replace(self, static_shapes=StaticShapes.from_json(values))

    def measure_static_shapes(self, pick_samples: PickSamples) -> StaticShapes:
        """Choose static shapes that suit the split's samples, the batch size and the number of ranks."""

        def split_among_ranks(entries: np.ndarray) -> list[np.ndarray]:
            return [entries[indices[indices >= 0]] for indices in self.assign_to_ranks(entries)]

        run_starts = pick_samples(_MEASURED_RUNS)
        numbers = (run_starts[:, None] + np.arange(_SAMPLES_PER_RUN)) % len(self.split)
        entries = self.zero_unused_lengths(self.split.entries(numbers.ravel()))
        return StaticShapes.measure(
            entries,
            self.train.batch_size,
            self.train.micro_tokens,
            split_among_ranks,
            has_copy_head=self.model.has_copy_head,
        )

    def read(self, entries: np.ndarray, problems: np.ndarray | None = None, step: int = 0) -> Batch:
        """Read this rank's part of the global batch that has these index entries.

        If `problems` is given, sample i takes its answer from `entries[i]` and its problem from `problems[i]`.
        Validation uses such mismatched pairs to measure how much the model relies on the problem.
        """
        batch_entries = self.zero_unused_lengths(entries)
        if problems is not None:
            batch_entries[_PROBLEM_LENGTH_FIELDS] = self.zero_unused_lengths(problems)[_PROBLEM_LENGTH_FIELDS]

        assignment = self.assign_to_ranks(batch_entries)
        rank_indices = assignment[self.world.rank]
        rank_indices = rank_indices[rank_indices >= 0]
        plan = plan_micro_batches(batch_entries.take(rank_indices), self.train.micro_tokens, self.static_shapes)

        lengths = sample_lengths(batch_entries)
        micro_batch_indices = [rank_indices[slots] for slots in plan.slots]
        packed_batches = []
        for indices, slots, bins in zip(micro_batch_indices, plan.slots, plan.bins, strict=True):
            packed = self._read_micro_batch(
                entries=entries.take(indices),
                problems=None if problems is None else problems.take(indices),
                lengths=lengths[indices],
                batch_indices=indices,
                slots=slots,
                bins=bins,
            )
            packed_batches.append(packed)

        fits_static_shapes = plan.fits_static_shapes
        if self.static_shapes:
            # InfoNCE's inputs take their shape from the assignment, so that must be static too.
            spare_columns = self.static_shapes.rank_samples - assignment.shape[1]
            if spare_columns >= 0:
                assignment = np.hstack([assignment, np.full((len(assignment), spare_columns), -1)])
            else:
                fits_static_shapes = False

        return Batch(
            step=step,
            entries=batch_entries,
            tokens=int(entries["target"].sum()) - len(entries),  # BOS is not predicted
            assignment=assignment,
            packed_batches=packed_batches,
            batch_indices=micro_batch_indices,
            static_shapes=self.static_shapes if fits_static_shapes else None,
        )

    def replace_outliers(self, batch: Batch) -> Batch:
        """Return this batch with every sample that is too long for the static shapes replaced by one that fits.

        This lets a job check its compiled step at startup even if its first batch has an outlier.
        """
        static_shapes = self.static_shapes
        if batch.static_shapes or not static_shapes:
            return batch

        def fits_alone(entries: np.ndarray) -> np.ndarray:
            counts = [static_shapes.fill_micro_batch(entries[i : i + 1])[0] for i in range(len(entries))]
            return np.array(counts) > 0

        candidate_numbers = random_sample(len(self.split), _REPLACEMENT_CANDIDATES)
        candidates = self.zero_unused_lengths(self.split.entries(candidate_numbers))
        replacement = candidates["number"][fits_alone(candidates).argmax()]
        numbers = np.where(fits_alone(batch.entries), batch.entries["number"], replacement)
        return self.read(self.split.entries(numbers))

    def zero_unused_lengths(self, entries: np.ndarray) -> np.ndarray:
        """Return a copy of these index entries in which the sequences that the model does not use have length 0."""
        entries = entries.copy()
        if not self._unpack_config.needs_y:
            entries["y"] = 0
        if not self._unpack_config.needs_retokenized:
            entries["spelling"] = 0
        return entries

    def assign_to_ranks(self, entries: np.ndarray) -> np.ndarray:
        """Assign the samples of a global batch to the ranks, and return the matrix that `Batch.assignment` holds."""
        flops = Flops(self.model, self.y_encoder, self.train, self.split.manifest.encoder.shape)
        return assign_batch(entries, flops, self.world.size)

    @cached_property
    def _unpack_config(self) -> UnpackConfig:
        stored = self.split.sample_format
        return UnpackConfig(
            a_width=stored.a_width if stored.has_a and self.model.uses_a else 0,
            b_width=stored.b_width,
            b_channels=channel_ranges(self.split.manifest) if stored.has_b and self.model.uses_b else (),
            float_dtype=torch.float32 if stored.float_dtype == FP32_FEATURE_DTYPE else torch.float16,
            has_int8_b="int8" in self.split.b_dtypes,
            has_float_b=self.split.b_dtypes != {"int8"},
            needs_y=self.y_encoder is not None,
            needs_retokenized=stored.has_retokenized and self.model.has_copy_head,
        )

    def _read_micro_batch(
        self,
        entries: np.ndarray,
        problems: np.ndarray | None,
        lengths: np.ndarray,
        batch_indices: np.ndarray,
        slots: np.ndarray,
        bins: np.ndarray,
    ) -> PackedBatch:
        """Read one micro-batch's samples into a new buffer, and write its header. Each argument has N items."""
        count = len(entries)
        header_size = header_bytes(self.static_shapes.samples if self.static_shapes else count)
        to_read = entries if problems is None else np.concatenate([entries, problems])
        buffer_size = header_size + int(to_read["size"].sum())
        buffer = torch.empty(buffer_size, dtype=torch.uint8, pin_memory=self.world.device.type == "cuda")

        offsets = self.split.read_into(to_read, buffer.numpy(), start=header_size)
        write_header(
            buffer.numpy()[:header_size],
            problem_offsets=offsets if problems is None else offsets[count:],
            answer_offsets=offsets[:count],
            lengths=lengths,
            batch_indices=batch_indices,
            slots=slots,
            bins=bins,
        )
        return PackedBatch(buffer, self._unpack_config, sizes=lengths)
