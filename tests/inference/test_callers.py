"""A loaded model, as programs call it: from threads, and with whatever holds their texts and numbers."""

import shutil
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from semdec import SemdecError, load
from tests.ranks import FORKS
from tests.support import TINY, refusal, semdec, train

PROBLEMS = ["red fox", "green hen runs"]


@pytest.fixture(scope="module")
def model(run):
    return load(run, trust_remote_code=True)


@pytest.mark.slow
def test_each_thread_gets_its_own_results(model):
    def results(number):
        problem = "fox " * (number % 3) + f"Task {number}"
        (answer,) = model.generate(problem, beams=2, max_new_tokens=3)
        return answer.log_probability, model.score(problem, "It is 2."), model.embed_problems(problem).tolist()

    expected, interval = [results(number) for number in range(48)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(results, range(48))) == expected
    finally:
        sys.setswitchinterval(interval)


def test_a_worker_process_gets_the_model_without_its_runs_weights(run, tmp_path):
    model = load(copy := shutil.copytree(run, tmp_path / "run"), trust_remote_code=True)
    expected = model.score(PROBLEMS, PROBLEMS)
    (copy / "model/model.safetensors").unlink()
    with ProcessPoolExecutor(1, FORKS) as worker:
        assert worker.submit(model.score, PROBLEMS, PROBLEMS).result() == pytest.approx(expected)


def test_solutions_score_against_features_as_against_their_problems(model):
    solutions, (a, b) = ["It is 2.", "It is 5. Yes."], model.encode(PROBLEMS)
    assert model.score_features(solutions, a, b) == pytest.approx(model.score(PROBLEMS, solutions))
    assert model.score_features(solutions, a.flip(0), b[::-1]) == pytest.approx(model.score(PROBLEMS[::-1], solutions))
    with pytest.raises(SemdecError, match="2 problems and 1 solutions"):
        model.score_features(solutions[0], a, b)


@pytest.mark.parametrize("kind", [tuple, iter, np.array, lambda texts: pd.Series(texts, index=[7, 3])])
def test_any_sequence_of_texts_is_a_list(model, kind):
    assert model.score(kind(PROBLEMS), kind(PROBLEMS)) == model.score(PROBLEMS, PROBLEMS)


@pytest.mark.parametrize(
    "problems",
    [pd.DataFrame({"a": PROBLEMS}), {"a": "b"}, None, 3, b"fox", ["fox", None], [np.nan], [PROBLEMS]],
    ids=repr,
)
def test_anything_else_is_refused(model, problems):
    with pytest.raises(SemdecError, match="Give a text"):
        model.generate(problems)


@pytest.mark.parametrize("kind", [np.int64, np.uint8, torch.tensor, float])
def test_any_integer_is_pythons(model, kind):
    options = {"seed": 1, "max_new_tokens": 3, "num_answers": 2, "batch_size": 1, "temperature": 1}
    theirs = {name: kind(value) for name, value in options.items()}
    assert model.generate(PROBLEMS, **theirs) == model.generate(PROBLEMS, **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *product(["seed", "beams", "batch_size", "temperature"], ["2", np.nan, [1]]),
        ("beams", None),
        ("batch_size", None),
        ("temperature", None),
    ],
    ids=repr,
)
def test_what_is_no_number_is_refused_by_name(model, name, value):
    with pytest.raises(SemdecError, match=f"{name} is"):
        model.generate(PROBLEMS, **{name: value})


class Limited(TorchDispatchMode):
    """Notes the largest tensor. Past a limit it asks torch's allocator for more than there is."""

    largest, limit = 0, np.inf

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
        return torch.empty(2**60, dtype=torch.uint8) if self.largest > self.limit else result


def test_beams_share_their_problems_memory(shards, tmp_path):
    copies = load(train(shards, tmp_path, {"model.head": "copy", "train.steps": 1}), trust_remote_code=True)
    with Limited() as seen:
        copies.generate(["fox " * 800, *PROBLEMS], beams=32, max_new_tokens=3)
    keys_for_each_beam = 3 * 32 * 800 * TINY["model.d_model"]
    assert seen.largest < keys_for_each_beam / 4


def test_running_out_of_memory_names_a_flag_that_helps(run, capsys):
    args = "generate", run, *PROBLEMS * 16, "--beams=32", "--max_new_tokens=2", "--trust_remote_code"
    with Limited() as seen:
        seen.limit = 1_000_000
        assert "lower --batch_size" in refusal(capsys, semdec, *args)
        seen.largest = 0
        semdec(*args, "--batch_size=4")
