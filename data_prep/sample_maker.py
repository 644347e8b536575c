"""Turning rows into samples, in two steps: tokenizing them on the host, and then adding their features."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from data_prep.references import stored_fraction
from data_prep.scan import Scan
from semdec.device.kernels import fast_half_dtype
from semdec.device.transfer import AsyncHostCopy
from semdec.encoders.base import PRECISION_PROBE_SIZE, Encoder, PreparedProblem
from semdec.encoders.stats import ProblemStats
from semdec.errors import SemdecError
from semdec.frozen.backbone import FeatureBatch
from semdec.frozen.probes import is_accurate_in
from semdec.frozen.tokens import Tokenized
from semdec.frozen.vocabulary import Vocabulary
from semdec.inputs.rows import Row
from semdec.shards.arrays import SampleDims, SampleFormat, sample_bytes
from semdec.shards.index import stored_index_dtype
from semdec.shards.int8 import quantize
from semdec.shards.manifest import BDtype, StoredFeatures
from semdec.shards.samples import DIGEST_DTYPE, ID_DTYPE, Sample

log = logging.getLogger("semdec")

_DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class TokenizedRow(NamedTuple):
    """A row whose problem is prepared and whose answer is tokenized. It lacks only its features."""

    split: str
    row: Row
    problem: PreparedProblem
    target: Tokenized
    y: Tokenized
    """The solution in the Y-Encoder's tokens."""
    position: int
    """The row's index among those that it was tokenized with."""


class SampleMaker:
    """Turns rows into samples with a build's encoder, tokenizers and storage settings."""

    def __init__(self, encoder: Encoder, features: StoredFeatures, b_dtype: BDtype, drops_overlong: bool) -> None:
        self.encoder = encoder
        self.features = features
        self.b_dtype = b_dtype
        self.info = encoder.record.info
        self.text_format = encoder.record.text_format
        self.vocabulary = Vocabulary(encoder.record.tokenizers.main, self.text_format)
        self._drops_overlong = drops_overlong
        self._half_dtype: torch.dtype | None = None

    def tokenize(self, splits: Sequence[str], rows: Sequence[Row], counts: Counter[str]) -> list[TokenizedRow]:
        """Tokenize the rows, and return the kept ones with their files loaded. `counts` records each row's outcome."""
        kept = []
        for tokenized in self._tokenize_answers(splits, rows, self.encoder.prepare(rows)):
            outcome = self._outcome(tokenized)
            counts[outcome] += 1
            if tokenized.problem.too_long_error:
                counts["long_clips"] += 1
            if outcome == "kept":
                _count_cuts(tokenized, counts)
                kept.append(tokenized)
        unique_problems = {row.problem.cache_key: row.problem for row in kept}
        loaded = dict(zip(unique_problems, self.encoder.preload(list(unique_problems.values())), strict=True))
        return [row._replace(problem=row.problem.with_content_of(loaded[row.problem.cache_key])) for row in kept]

    def make_samples(self, rows: Sequence[TokenizedRow]) -> list[Sample]:
        """Encode the rows' problems, and return their samples. A problem with several solutions is encoded once."""
        if self.features == "none" or not rows:
            return [_sample_without_features(row, b_length=0) for row in rows]
        unique_problems = {row.problem.cache_key: row.problem for row in rows}
        batch = self._encode_within_range(list(unique_problems.values()))
        features = dict(zip(unique_problems, self._copy_to_host(batch), strict=True))
        return [self._sample_with_features(row, *features[row.problem.cache_key]) for row in rows]

    def use_half_precision_if_accurate(self, stats: ProblemStats, rows: Iterator[Row]) -> None:
        """Run an fp32 encoder in 16 bits from now on, if that is faster and barely changes some rows' features."""
        backbone = self.encoder.backbone
        if self.features == "none" or not backbone:
            return
        dtype = fast_half_dtype(backbone.device)
        if not dtype or backbone.dtype != torch.float32:
            return
        inputs = self.encoder.precision_probe_inputs(stats, rows)
        if len(inputs) < PRECISION_PROBE_SIZE:
            return
        if is_accurate_in(dtype, backbone, inputs):
            self._half_dtype = dtype
            log.info(f"The encoder runs in {_DTYPE_NAMES[dtype]}.")
        else:
            log.info(f"{_DTYPE_NAMES[dtype]} would blur the encoder's features, so it runs in fp32.")

    def estimate_row_bytes(self, scan: Scan, shares_features: bool) -> float:
        """Estimate the mean number of bytes that an input row takes in the set, without encoding any row."""
        rows = [Row(text, "") for text in scan.stats.examples]
        b_length = self.encoder.estimate_b_length(scan.stats, self._drops_overlong)
        if b_length is None:
            problems = self.encoder.prepare(rows)
        else:  # the examples have only their texts, so a placeholder of the mean length stands for each problem
            problems = [PreparedProblem(content=None, length=b_length)] * len(rows)
        examples = self._tokenize_answers([""] * len(rows), rows, problems)
        sample_format = SampleFormat.create(self.info, self.features, self.b_dtype)
        sizes = [_stored_bytes(example, sample_format) for example in examples if self._outcome(example) == "kept"]
        problem_share = stored_fraction(scan) if shares_features else 1
        total = sum(problem_share * problem_bytes + answer_bytes for problem_bytes, answer_bytes in sizes)
        return total / len(rows) + stored_index_dtype(sample_format.has_retokenized, shares_features).itemsize

    def _tokenize_answers(
        self, splits: Sequence[str], rows: Sequence[Row], problems: Sequence[PreparedProblem]
    ) -> list[TokenizedRow]:
        solutions = [row.text.solution for row in rows]
        targets = self.vocabulary.encode_targets([row.text.thinking for row in rows], solutions)
        ys = self.encoder.record.tokenizers.encode_for_y(solutions)
        columns = splits, rows, problems, targets, ys, range(len(rows))
        return [TokenizedRow(*fields) for fields in zip(*columns, strict=True)]

    def _outcome(self, row: TokenizedRow) -> str:
        """Decide what becomes of a row, and return the name of the count that it adds to."""
        if row.problem.too_long_error:
            return "dropped"
        if row.problem.is_empty:
            return "skipped"
        if self._drops_overlong and (row.problem.is_cut or row.target.is_cut):
            return "dropped"
        if row.split == "train" and self.vocabulary.has_unknown(row.target.ids):
            return "unwritable"
        return "kept"

    def _copy_to_host(self, features: FeatureBatch) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Return each problem's Data A and Data B as arrays."""
        a, b, lengths = features
        if self.b_dtype == "fp16":
            b = b.half()  # before the copy, which then has half the bytes
        a_copy, b_copy = AsyncHostCopy(a), AsyncHostCopy(b)
        return zip(a_copy.get(), np.split(b_copy.get(), lengths.cumsum()[:-1]), strict=True)

    def _encode_within_range(self, problems: list[PreparedProblem]) -> FeatureBatch:
        """Encode the problems, and refuse features that the stored type cannot hold."""
        max_storable = float(np.finfo(self.info.storage_dtype).max)
        if self._half_dtype:
            with torch.autocast(self.encoder.backbone.device.type, self._half_dtype):
                features = self.encoder.encode(problems)
            if _max_magnitude(features) <= max_storable:  # a rare problem can overflow although the probe's did not
                return features
        features = self.encoder.encode(problems)
        magnitude = _max_magnitude(features)
        if not magnitude <= max_storable:  # this also catches NaN
            remedy = (
                "another --layer or --features none, and"
                if self.info.has_token_ids
                else "another --layer or --encoder, and"
            )
            raise SemdecError(
                f"{self.info.name} gives a feature of {magnitude}, past fp16.", f"Pass {remedy} --overwrite."
            )
        return features

    def _sample_with_features(self, row: TokenizedRow, a: np.ndarray, b: np.ndarray) -> Sample:
        dtype = self.info.storage_dtype
        if self.features == "a":
            return replace(_sample_without_features(row, b_length=0), a=a.astype(dtype))
        b_scale = None
        if self.b_dtype == "int8":
            b, b_scale = quantize(b, dtype)
        return replace(_sample_without_features(row, len(b)), a=a.astype(dtype), b=b, b_scale=b_scale)


def _sample_without_features(tokenized: TokenizedRow, b_length: int) -> Sample:
    row, problem = tokenized.row, tokenized.problem
    source, digest = problem.token_ids, None
    if source is None:
        # In the shard format the length of `source` is also that of Data B, so zeros stand in for missing token ids.
        source = np.zeros(max(1, b_length), ID_DTYPE)
        digest = np.array([problem.hash], DIGEST_DTYPE)
    return Sample(
        text=row.text,
        source=source,
        target=tokenized.target.ids,
        y=tokenized.y.ids,
        digest=digest,
        spelling=problem.retokenized,
        file=row.media.label if row.media else "",
        kept=row.metadata,
    )


def _stored_bytes(row: TokenizedRow, sample_format: SampleFormat) -> tuple[int, int]:
    sample = _sample_without_features(row, b_length=0)
    dims = SampleDims(
        source_tokens=len(sample.source),
        retokenized_tokens=0 if sample.spelling is None else len(sample.spelling),
        target_tokens=len(sample.target),
        y_tokens=len(sample.y),
        b_vectors=max(1, int(row.problem.length)),
    )
    return sample_bytes(sample_format, dims, text_bytes=len(sample.text_json()))


def _count_cuts(row: TokenizedRow, counts: Counter[str]) -> None:
    if row.problem.is_cut or row.target.is_cut:
        counts["cut"] += 1
    if row.problem.is_cut:
        counts["cut_source"] += 1
    if row.target.is_cut:
        counts["cut_target"] += 1
    if row.y.is_cut:
        counts["cut_y"] += 1


def _max_magnitude(features: FeatureBatch) -> float:
    return float(torch.stack([torch.stack(x.aminmax()) for x in (features.a, features.b) if x.numel()]).abs().max())
