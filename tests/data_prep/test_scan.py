"""The sample of solutions that the Y-Encoder's tokenizer is trained on."""

import json
from collections import Counter
from contextlib import ExitStack

import pytest

from data_prep import scan
from data_prep.config import BuildConfig
from data_prep.corpus import Corpus


def sampled(solutions, folder):
    rows = (json.dumps({"problem": f"p{number}", "solution": text}) for number, text in enumerate(solutions))
    (path := folder / "rows.jsonl").write_text("\n".join(rows))
    with ExitStack() as cleanup:
        return scan.scan_corpus(Corpus([str(path)], BuildConfig(val_fraction=0), None, cleanup), False).solutions


def test_solutions_within_the_limit_are_all_kept_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_Y_TOKENIZER_CHARACTERS", 300)
    solutions = [f"s{number:02}" for number in range(100)]
    assert sampled(solutions, tmp_path) == solutions


@pytest.mark.parametrize("run_length", [1, 2, 1000])
def test_past_the_limit_each_task_gets_its_share_in_any_order(tmp_path, monkeypatch, run_length):
    monkeypatch.setattr(scan, "_Y_TOKENIZER_CHARACTERS", 1600)
    solutions = ["abcd"[number // run_length % 4] * 4 for number in range(4000)]
    sample = sampled(solutions, tmp_path)
    assert len(sample) == 400
    assert Counter(sample) == pytest.approx(dict.fromkeys(solutions, 100), abs=30)
    assert sample == sampled(solutions, tmp_path)
