import numpy as np
import pytest
import torch

from semdec.hashing import hash_integers
from semdec.inference.next_token import sample_tokens
from semdec.metrics.statistics import hit_rate, mean_over_seeds, ratio
from semdec.reports.exact_match import final_answer
from semdec.reports.retrieval import effective_rank, retrieval_ranks
from semdec.settings.decoding import Decoding

pytestmark = pytest.mark.usefixtures("no_shortcuts")


def test_an_interval_is_that_of_the_standard_error():
    values = np.random.default_rng(0).normal(3, 2, 900)
    found, reach = ratio(5 * values, np.full(900, 5)), 1.96 * values.std() / 30
    assert (found.low, found.value, found.high) == pytest.approx(
        values.mean() + np.array([-reach, 0, reach]), abs=0.015
    )


def test_pairing_cancels_what_the_samples_share_and_disagreeing_seeds_widen_the_interval():
    hard, ones = np.random.default_rng(0).normal(3, 2, 200), np.ones(200)
    paired = mean_over_seeds([hard + 0.01], ones, minus=[hard])
    assert (paired.low, paired.value, paired.high) == pytest.approx([0.01] * 3)
    lucky = mean_over_seeds([hard + 0.31, hard + 0.01, hard - 0.29], ones, minus=[hard])
    assert lucky.low < -0.1 < 0.1 < lucky.high


def test_collapsed_embeddings_rank_last_and_use_one_direction():
    solutions, spread, collapsed = np.array([7, 8, 9, 7]), np.eye(5)[[0, 1, 2, 0]], np.eye(5)[[0] * 4]
    assert [retrieval_ranks(x, x, solutions)[0].tolist() for x in (spread, collapsed)] == [[1] * 4, [3] * 4]
    assert [effective_rank(x) for x in (np.eye(5), collapsed)] == pytest.approx([5, 1])


@pytest.mark.parametrize(
    ("solution", "expected"),
    [
        ("2 + 3 = 5\n#### 1,250", "1250"),
        ("# # # # 1, 250", "1250"),
        ("It costs $3.50.", "3.5"),
        ("it costs $ 3. 50.", "3.5"),
        ("#### -4", "-4"),
        ("# # # # - 4", "-4"),
        ("\u22128", "-8"),
        ("-€40", "-40"),
        ("- $ 40", "-40"),
        ("10\u20134", "4"),
        ("10-4", "4"),
        ("10 - 4", "4"),
        ("100", "100"),
        (r"So $\frac{7}{2}$.", "7/2"),
        ("it is 3 / 4", "3/4"),
        ("12/4 = 3", "3"),
        ("Between 1, 2", "2"),
        (" Yes,  it IS. ", "yes it is"),
    ],
)
def test_the_final_answer_is_the_last_number_or_else_the_words(solution, expected):
    assert final_answer(solution) == expected


def test_marks_and_symbols_tell_answers_apart_and_sentence_punctuation_does_not():
    answers = ["कल", "कला", "कलि", "น้ำ", "นำ", *"<>+=✓✗?!", "x", "-x", "C", "C#", "a*b", "a/b"]
    assert len(set(map(final_answer, answers))) == len(answers)
    assert len(set(map(final_answer, ["a<é", "A < É.", "“a <e\u0301”", "a<é。"]))) == 1


def test_top_p_draws_from_the_fewest_tokens_that_reach_it():
    logits = torch.tensor([0.1, 0.5, 0.05, 0.35]).log().expand(20_000, -1)
    drawn = (
        sample_tokens(
            logits, Decoding(None, 1, 0.6), torch.from_numpy(hash_integers(np.arange(20_000)).astype(np.int64))
        )[:, 0].bincount(minlength=4)
        / 20_000
    )
    assert drawn.tolist() == pytest.approx([0, 0.5 / 0.85, 0, 0.35 / 0.85], abs=0.01)


@pytest.mark.parametrize(("hit", "expected"), [(False, (0, 0, 0.3085)), (True, (1, 0.6915, 1))])
def test_no_hits_or_all_in_ten_samples_leave_room_for_doubt(hit, expected):
    """The Clopper-Pearson interval, as tables give it."""
    found = hit_rate([np.full(10, hit)] * 3)
    assert (found.value, found.low, found.high) == pytest.approx(expected, abs=1e-4)
