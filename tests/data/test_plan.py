import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from semdec.data.plan import plan_passes, step_samples


@given(st.integers(1, 40), st.integers(1, 90), st.integers(0, 2**32 - 1))
def test_the_stream_is_whole_epochs_whatever_the_batch_size(samples, batch_size, seed):
    def stream(size):
        steps = [step_samples(step, samples, size, seed) for step in range(1, 3 * samples // size + 2)]
        assert all(len(step) == size for step in steps)
        return np.concatenate(steps)[: 3 * samples].reshape(3, samples)

    epochs = stream(batch_size)
    assert (np.sort(epochs) == np.arange(samples)).all()
    assert (epochs == stream(1)).all()


def test_epochs_and_seeds_differ_and_the_order_is_fixed_for_good():
    assert len({tuple(step_samples(step, 50, 50, seed)) for step in (1, 2) for seed in (0, 1)}) == 4
    assert step_samples(2, 10, 8, 7).tolist() == [2, 8, 9, 8, 5, 6, 2, 3]


@given(st.lists(st.integers(1, 300), min_size=1, max_size=60), st.integers(1, 9), st.integers(1, 900))
def test_a_plan_holds_each_sample_once_in_equally_many_passes_that_fit(tokens, ranks, micro_tokens):
    tokens = np.array(tokens)
    plan = plan_passes(tokens**2.0, tokens, ranks, micro_tokens)
    passes = [rows for share in plan for rows in share]

    assert len(plan) == ranks
    assert len({len(share) for share in plan}) == 1
    assert sorted(np.concatenate(passes)) == list(range(len(tokens)))
    assert all(len(rows) == 1 or tokens[rows].sum() <= micro_tokens for rows in passes)
    work = [sum((tokens[rows] ** 2).sum() for rows in share) for share in plan]
    assert max(work) - min(work) <= tokens.max() ** 2
    assert len(plan[0]) == 1 or tokens.sum() > micro_tokens
