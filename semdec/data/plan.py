"""Which samples make a step, and who computes them. Pure functions: every rank gets the same answer."""

import heapq
import math
from functools import lru_cache

import numpy as np


@lru_cache(maxsize=2)
def epoch_order(samples: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises that RandomState's stream never changes. It makes no such promise for Generator.
    return np.random.RandomState([seed, epoch]).permutation(samples)


def step_samples(step: int, samples: int, batch_size: int, seed: int) -> np.ndarray:
    """The sample numbers of a step, counted from 1: its slice of an endless stream of shuffled epochs."""
    start, stop = (step - 1) * batch_size, step * batch_size
    epochs = range(start // samples, (stop - 1) // samples + 1)
    parts = [epoch_order(samples, seed, e)[max(0, start - e * samples) : stop - e * samples] for e in epochs]
    return np.concatenate(parts)


def deal(costs: np.ndarray, hands: int) -> list[np.ndarray]:
    """Split positions into hands of nearly equal cost: the dearest first, each to the lightest hand so far."""
    loads = [(0.0, hand) for hand in range(hands)]
    dealt: list[list[int]] = [[] for _ in range(hands)]
    order = np.argsort(-costs, kind="stable")
    for position, cost in zip(order.tolist(), costs[order].tolist(), strict=True):
        load, hand = loads[0]
        heapq.heapreplace(loads, (load + cost, hand))
        dealt[hand].append(position)
    return [np.array(hand, int) for hand in dealt]


def plan_passes(costs: np.ndarray, tokens: np.ndarray, ranks: int, micro_tokens: int) -> list[list[np.ndarray]]:
    """Positions in the batch, as `plan[rank][pass]`.

    All ranks have the same number of passes, because ZeRO-2 reduces gradients in each; some may be empty.
    A pass holds at most `micro_tokens`, or else one sample.
    """
    shares = deal(costs, ranks)
    tokens = np.minimum(tokens, micro_tokens)
    passes = math.ceil(max(tokens[share].sum() for share in shares) / micro_tokens)
    while True:
        plan = [[share[hand] for hand in deal(tokens[share], passes)] for share in shares]
        if all(tokens[rows].sum() <= micro_tokens for share in plan for rows in share):
            return plan
        passes += 1
