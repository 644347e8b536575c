"""These tests check the static shapes of the `base` preset at GSM8K's lengths, and their cost to its copy head."""

import json
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.workload import PROFILES, SIZES, preset
from semdec.batches.assignment import plan_micro_batches
from semdec.batches.lengths import Lengths
from semdec.batches.reader import BatchReader
from semdec.batches.static_shapes import StaticShapes, first_fit
from semdec.cluster.world import World
from semdec.device.layout import Layout
from semdec.hashing import hash_integers
from semdec.models import decoder
from semdec.models.buckets import Bins
from semdec.models.copying import CopyHead
from semdec.reports.memory import copy_head_bytes
from semdec.shards.arrays import SampleFormat
from semdec.shards.manifest import EncoderInfo
from semdec.shards.samples import FEATURE_DTYPE
from semdec.shards.split import ENTRY

BASE = preset("base", "unused")
BATCH = 76
SHAPE = SIZES["full"].shape
MODEL = replace(BASE.model, spans=True)


class FakeSplit:
    """A split whose lengths are a hash of each sample's number. The `outliers` have 2,048 source and target tokens."""

    _encoder = EncoderInfo("", "", None, SHAPE)
    manifest = SimpleNamespace(encoder=_encoder, stored_encoder=_encoder)
    b_dtypes = frozenset(["fp16"])
    sample_format = SampleFormat(
        has_a=True,
        has_b=True,
        has_digest=False,
        has_retokenized=False,
        a_width=SHAPE.a.width,
        b_width=SHAPE.b.width,
        float_dtype=FEATURE_DTYPE,
        b_is_int8=False,
    )

    def __init__(self, size, outliers=()):
        self.size = size
        self.outliers = outliers

    def __len__(self):
        return self.size

    def pick_samples(self, count):
        return np.arange(count) * self.size // count

    def entries(self, numbers):
        entries = np.zeros(len(numbers), ENTRY)
        for seed, field in enumerate(("source", "target")):
            median, spread = PROFILES["GSM8K"][seed]
            uniform = ((hash_integers(seed, numbers) >> 12) + 0.5) / 2**52
            normal = torch.special.ndtri(torch.from_numpy(uniform)).numpy()
            entries[field] = np.where(np.isin(numbers, self.outliers), 2048, (median * np.exp(spread * normal)).round())
        entries["size"] = 4096 * entries["source"]
        return entries


def measure_static_shapes(split):
    train = replace(BASE.train, batch_size=BATCH)
    return BatchReader(split, MODEL, None, train, World(0, 1, torch.device("cpu"))).measure_static_shapes(
        split.pick_samples
    )


@pytest.mark.parametrize(("size", "outliers"), [(10**4, ()), (10**7, ()), (5000, (7, 4000))])
def test_padding_at_most_sextuples_the_attention_scores_and_few_steps_do_not_fit(size, outliers):
    split = FakeSplit(size, outliers)
    static_shapes = measure_static_shapes(split)
    scores_per_micro_batch = (
        static_shapes.bins * (static_shapes.max_lengths.labels + 1) * static_shapes.max_lengths.source
    )
    rng = np.random.default_rng(0)
    padded_scores = real_scores = eager_steps = 0
    for _ in range(400):
        batch = split.entries(rng.integers(size, size=BATCH))
        plan = plan_micro_batches(batch, BASE.train.micro_tokens, static_shapes)
        if plan.fits_static_shapes:
            padded_scores += len(plan.slots) * scores_per_micro_batch
            real_scores += int(batch["source"] @ (batch["target"] - 1))
        else:
            eager_steps += 1
    assert padded_scores / real_scores < 6
    assert eager_steps / 400 < 0.1


def test_static_shapes_keep_their_named_lengths_through_json():
    lengths = Lengths(source=16, labels=32, y=48, retokenized=64)
    static_shapes = StaticShapes(
        samples=1, tokens=lengths, max_lengths=lengths, bytes=2, bins=3, rank_samples=4, passes=5
    )
    received = StaticShapes.from_json(json.loads(json.dumps(vars(static_shapes))))
    assert received == static_shapes
    assert received.tokens.labels == received.max_lengths.labels == 32


def efficient_attention(q, k, v, bias, is_causal):
    """Call the attention kernel that a GPU uses when there is a bias."""
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, is_causal=is_causal)[0]


def test_the_copy_head_and_its_attention_keep_under_a_gibibyte_and_the_plan_knows_how_much():
    static_shapes = measure_static_shapes(FakeSplit(10**7))
    saved_storages = {}

    def record(tensor):
        saved_storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    def recording_saved_tensors(function):
        def wrapper(*args):
            with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
                return function(*args)

        return wrapper

    recorded_functions = (
        (decoder, "attend_padded"),
        (decoder, "mixed_nll"),
        (decoder.Decoder, "_make_cross_attention"),
        (CopyHead, "pointer_log_probs_by_bucket"),
    )
    with torch.device("meta"), ExitStack() as patches:
        patches.enter_context(patch.object(F, "scaled_dot_product_attention", efficient_attention))
        for owner, name in recorded_functions:
            patches.enter_context(patch.object(owner, name, recording_saved_tensors(getattr(owner, name))))
        model = decoder.Decoder(MODEL, SHAPE, 2048).bfloat16()
        lengths = torch.empty(BATCH, dtype=torch.long)
        sources = Layout.from_lengths(lengths, static_shapes.tokens.source, static_shapes.max_lengths.source)
        targets = Layout.from_lengths(lengths, static_shapes.tokens.labels, static_shapes.max_lengths.labels)
        embedding_matrix = torch.empty(8192, SHAPE.table.width, dtype=torch.bfloat16)
        a, b = torch.empty(BATCH, SHAPE.a.width), torch.empty(sources.num_tokens, SHAPE.b.width)
        context = model.context(a, b, sources, sources.sequence_indices)
        ids = targets.sequence_indices
        states = model.states(ids, targets, context, embedding_matrix, bins=Bins(lengths, static_shapes.bins))
        model.nll(states, ids, targets, context, model.head(embedding_matrix, targets.num_tokens))
    total = sum(storage.nbytes() for storage in saved_storages.values())
    assert total < 2**30
    assert copy_head_bytes(MODEL, static_shapes, 2) == pytest.approx(total, rel=0.15)


@given(st.lists(st.tuples(st.integers(1, 32), st.integers(1, 20)), min_size=1, max_size=90), st.booleans())
def test_no_bin_overflows_none_is_empty_and_later_samples_move_no_earlier_one(pairs, is_retokenized):
    problems, labels = np.array(pairs).T
    zeros = np.zeros_like(labels)
    if is_retokenized:
        lengths = np.column_stack(Lengths(source=zeros, labels=labels, y=zeros, retokenized=problems))
    else:
        lengths = np.column_stack(Lengths(source=problems, labels=labels, y=zeros, retokenized=zeros))
    longest = Lengths(source=32, labels=20, y=1, retokenized=32)
    bins = first_fit(lengths, longest)
    assert np.bincount(bins, problems).max() <= 32
    assert np.bincount(bins, labels + 1).max() <= 21
    assert np.bincount(bins).all()
    half = (len(pairs) + 1) // 2
    assert first_fit(lengths[:half], longest).tolist() == bins[:half].tolist()
