import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from semdec.batches.order import Order


@given(st.integers(1, 40), st.integers(1, 90), st.integers(0, 2**32 - 1), st.sampled_from(["feistel", "array"]))
def test_the_order_is_whole_epochs_whatever_the_batch_size(samples, batch_size, seed, shuffle):
    order = Order(samples, seed, shuffle)
    steps = [order.batch_numbers(step, batch_size) for step in range(1, 3 * samples // batch_size + 2)]
    epochs = np.concatenate(steps)[: 3 * samples].reshape(3, samples)
    assert (np.sort(epochs) == np.arange(samples)).all()
    assert (epochs.ravel() == order.sample_numbers(np.arange(3 * samples))).all()


@pytest.mark.parametrize(
    ("shuffle", "pinned"), [("array", [2, 8, 9, 8, 5, 6, 2, 3]), ("feistel", [4, 9, 1, 6, 0, 7, 8, 9])]
)
def test_epochs_and_seeds_differ_and_the_order_never_changes(shuffle, pinned):
    assert len({tuple(Order(50, seed, shuffle).batch_numbers(step, 50)) for step in (1, 2) for seed in (0, 1)}) == 4
    assert Order(10, 7, shuffle).batch_numbers(2, 8).tolist() == pinned


@pytest.mark.parametrize("samples", [20_000, 10**9, 2**40 + 1])
def test_neighbours_in_the_order_are_independent_and_uniform(samples):
    numbers = Order(samples, 0).sample_numbers(5 * samples + np.arange(10_000))
    assert len(set(numbers)) == len(numbers)
    for digits in (numbers * 10 // samples, numbers % 10):  # the leading digits, and the trailing digits
        pairs = np.bincount(10 * digits[::2] + digits[1::2], minlength=100)
        assert 55 < ((pairs - 50) ** 2 / 50).sum() < 150  # chi-squared with 99 degrees of freedom
