"""The fixed sizes of `base` at GSM8K's lengths: what its copy head computes and keeps, in a set of any size."""

from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.workload import PROFILES, SIZES, preset
from semdec.batches.assignment import micro_batches
from semdec.batches.reader import BatchReader
from semdec.batches.static_shapes import first_fit
from semdec.cluster.world import World
from semdec.device.layout import Layout
from semdec.hashing import hashed
from semdec.models import decoder
from semdec.models.buckets import Bins
from semdec.models.copying import CopyHead
from semdec.reports.memory import copying_bytes
from semdec.settings.run import ModelConfig
from semdec.shards.split import ENTRY

BASE, BATCH, SHAPE = preset("base", "unused"), 76, SIZES["full"].shape
MODEL = ModelConfig(**vars(BASE.model) | {"spans": True})


class MadeUpSplit:
    """Its lengths follow from each sample's number. The `outliers` have 2,048 tokens on both sides."""

    manifest = SimpleNamespace(encoder=SimpleNamespace(shape=SHAPE, dtype=None, spells=False), features="ab")
    b_dtypes = frozenset(["fp16"])

    def __init__(self, size, outliers=()):
        self.size, self.outliers = size, outliers

    def __len__(self):
        return self.size

    def spaced(self, count):
        return np.arange(count) * self.size // count

    def entries(self, numbers):
        entries = np.zeros(len(numbers), ENTRY)
        for seed, (ids, (median, spread)) in enumerate(zip(("source", "target"), PROFILES["GSM8K"], strict=True)):
            z = torch.special.ndtri(torch.from_numpy(((hashed(seed, numbers) >> 12) + 0.5) / 2**52)).numpy()
            entries[ids] = np.where(np.isin(numbers, self.outliers), 2048, (median * np.exp(spread * z)).round())
        entries["size"] = 4096 * entries["source"]
        return entries


def capacity_of(split):
    train = type(BASE.train)(**vars(BASE.train) | {"batch_size": BATCH})
    return BatchReader(split, MODEL, None, train, World(0, 1, torch.device("cpu"))).measure_static_shapes(split.spaced)


@pytest.mark.parametrize(("size", "outliers"), [(10**4, ()), (10**7, ()), (5000, (7, 4000))])
def test_attention_has_at_most_six_cells_for_each_real_one_and_few_steps_do_not_fit(size, outliers):
    static_shapes, rng = capacity_of(split := MadeUpSplit(size, outliers)), np.random.default_rng(0)
    cells, real, eager = 0, 0, 0
    for _ in range(400):
        batch = split.entries(rng.integers(size, size=BATCH))
        parts, fits = micro_batches(batch, BASE.train.micro_tokens, static_shapes)
        cells += fits * len(parts) * static_shapes.bins * (static_shapes.longest[1] + 1) * static_shapes.longest[0]
        real, eager = real + fits * int(batch["source"] @ (batch["target"] - 1)), eager + (not fits)
    assert cells / real < 6
    assert eager / 400 < 0.1


def efficient_attention(q, k, v, bias, is_causal):
    """The kernel that a GPU takes for a bias."""
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, is_causal=is_causal)[0]


def test_the_copy_head_and_its_attention_keep_under_a_gibibyte_and_the_plan_knows_how_much():
    static_shapes, kept = capacity_of(MadeUpSplit(10**7)), {}

    def note(tensor):
        kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    def counting(function):
        def counted(*args):
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                return function(*args)

        return counted

    parts = (
        (decoder, "attend_padded"),
        (decoder, "mixed_nll"),
        (decoder.Decoder, "_to_memory"),
        (CopyHead, "in_buckets"),
    )
    with torch.device("meta"), ExitStack() as patches:
        patches.enter_context(patch.object(F, "scaled_dot_product_attention", efficient_attention))
        for owner, name in parts:
            patches.enter_context(patch.object(owner, name, counting(getattr(owner, name))))
        model, lengths = decoder.Decoder(MODEL, SHAPE, 2048).bfloat16(), torch.empty(BATCH, dtype=torch.long)
        sources, targets = (
            Layout.of(lengths, static_shapes.rows[kind], static_shapes.longest[kind]) for kind in (0, 1)
        )
        table = torch.empty(8192, SHAPE.table.width, dtype=torch.bfloat16)
        a, b = torch.empty(BATCH, SHAPE.a.width), torch.empty(sources.rows, SHAPE.b.width)
        context, ids = model.context(a, b, sources, sources.owners), targets.owners
        states = model.states(ids, targets, context, table, bins=Bins(lengths, static_shapes.bins))
        model.nll(states, ids, targets, context, model.head(table, targets.rows))
    total = sum(storage.nbytes() for storage in kept.values())
    assert total < 2**30
    assert copying_bytes(MODEL, static_shapes, 2) == pytest.approx(total, rel=0.15)


@given(st.lists(st.tuples(st.integers(1, 32), st.integers(1, 20)), min_size=1, max_size=90), st.sampled_from([0, 3]))
def test_no_bin_overflows_none_is_empty_and_later_samples_move_no_earlier_one(pairs, kind):
    lengths, longest = np.zeros((len(pairs), 4), int), [32, 20, 1, 32]
    lengths[:, [kind, 1]] = pairs
    bins = first_fit(lengths, longest)
    assert np.bincount(bins, lengths[:, kind]).max() <= 32
    assert np.bincount(bins, lengths[:, 1] + 1).max() <= 21
    assert np.bincount(bins).all()
    assert first_fit(lengths[: (len(pairs) + 1) // 2], longest).tolist() == bins[: (len(pairs) + 1) // 2].tolist()
