"""--columns.group: no speaker or document is in both splits."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.groups import choose_held_out_groups
from semdec.shards.manifest import Manifest
from tests.oracle.step import read_split
from tests.support import build, make_rows, refusal, write_jsonl

GROUP = "--columns.group=doc"


@given(st.lists(st.integers(1, 40), min_size=2, max_size=30), st.floats(0.001, 0.999), st.randoms())
def test_both_splits_get_a_group_and_the_share_is_near_in_any_order(sizes, fraction, rng):
    rows = [(str(group), None) for group, size in enumerate(sizes) for _ in range(size)]
    held = choose_held_out_groups(rows, fraction)
    assert 0 < len(held) < len(sizes)
    assert abs(sum(sizes[int(group)] for group in held) - fraction * sum(sizes)) <= max(sizes)
    assert choose_held_out_groups(rng.sample(rows, len(rows)), fraction) == held


def documents(shards):
    splits = (read_split(shards, split) for split in ("train", "val"))
    return [Counter(sample["text.json"]["kept"]["doc"].lower() for sample in samples) for samples in splits]


def rows(count):
    return [{"problem": f"Task {n}", "solution": "It is 2.", "doc": "aBcDeAbCdE"[n % 10]} for n in range(count)]


def test_a_group_is_whole_on_one_side_also_in_a_later_set(encoder, tmp_path):
    first = build(write_jsonl(tmp_path / "first.jsonl", rows(20)), tmp_path / "first", encoder, GROUP)
    train, val = documents(first)
    assert (sorted(train.values()), list(val.values())) == ([4] * 4, [4])
    more = write_jsonl(tmp_path / "more.jsonl", rows(40))
    later = documents(build(more, tmp_path / "later", encoder, GROUP, "--like", first, "--val_fraction=0.5"))
    assert later == [train + train, val + val]


@pytest.mark.parametrize("how", ["with the flag", "without it", "from a set that records no group", "beside --val"])
def test_a_groups_new_rows_stay_on_its_side(encoder, tmp_path, how):
    first = build(write_jsonl(tmp_path / "first.jsonl", rows(20)), tmp_path / "first", encoder, GROUP)
    train, val = documents(first)
    flags = {"without it": ["--val_fraction=0.9"], "with the flag": [GROUP, "--val_fraction=0.001"]}.get(how, [GROUP])
    if how == "beside --val":
        flags += ["--val", write_jsonl(tmp_path / "z.jsonl", [{"problem": "Z", "solution": "Z", "doc": "z"}])]
        val = {"z": 1}
    elif how == "from a set that records no group":
        replace(Manifest.read(first), group=None).write(first)
    (held_out,) = documents(first)[1]
    new_rows = rows(40)[20:] + [row for row in rows(99)[40:] if row["doc"].lower() == held_out]
    later = build(write_jsonl(tmp_path / "new.jsonl", new_rows), tmp_path / "later", encoder, "--like", first, *flags)
    assert list(map(set, documents(later))) == [set(train), set(val)]


@pytest.mark.parametrize(
    ("own", "has_val", "cause"),
    [
        (rows(10), True, "in both splits"),
        (rows(10)[::5], False, "all rows are of the group 'a'"),
        ([*rows(3), *make_rows(1)], False, "line 4 has no value in 'doc'"),
    ],
)
def test_groups_that_cannot_be_parted_are_refused(encoder, tmp_path, capsys, own, has_val, cause):
    val = ["--val", write_jsonl(tmp_path / "other.jsonl", rows(11)[10:])] * has_val
    source = write_jsonl(tmp_path / "rows.jsonl", own)
    assert cause in refusal(capsys, build, source, tmp_path / "out", encoder, GROUP, *val)
