"""Models of tokens as the joint search sees them: a table with a row for each token sequence that a beam has.

A row holds the probabilities of the token after its sequence. The beams branch at every byte, so the sequences form a
tree. As in `BeamSearch`, a token's keys and values stay in one slot, and a sequence is a list of slots.
"""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.inference.ctc.trie import TokenTrie

_MAX_CPU_CHUNK_VALUES = 1 << 18  # a larger temporary leaves the cache, and costs page faults


class TokenModel(Protocol):
    """A `TokenModel` predicts the next token of the answers to one batch of problems."""

    trie: TokenTrie
    first_rows: Tensor
    """The row of each problem's empty answer."""

    def probability(self, rows: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
        """Return the fp64 probability that the token after each row's sequence is in a range of the trie's ranks."""

    def extend(self, rows: Tensor, tokens: Tensor, rows_in_use: Tensor) -> Tensor:
        """Return the rows of these sequences, each followed by a token. Rows that are not in use may be overwritten."""


class Unigram:
    """A `Unigram` model knows only how common each token is, which is enough to tell words from misspellings."""

    def __init__(self, trie: TokenTrie, num_problems: int) -> None:
        self.trie = trie
        self.first_rows = trie.sorted_ids.new_zeros(num_problems)

    def probability(self, rows: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
        return self.trie.zipf_probability(starts, stops)

    def extend(self, rows: Tensor, tokens: Tensor, rows_in_use: Tensor) -> Tensor:
        return rows


class Transformer(Protocol):
    """A `Transformer` is a causal model that runs one position at a time, for M sequences of any problems."""

    prompt: list[int]
    """The tokens before every answer."""
    predicted_ids: Tensor
    """The K tokens that it has logits for, in ascending order."""
    empty_slot: Tensor
    """Zeros in the shape of one token's keys and values, (2 * layers, heads, D)."""

    def step(self, tokens: Tensor, problems: Tensor, past: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits (M, K) after `tokens` (M,), and those tokens' keys and values.

        `past` (M, 2 * layers, heads, T, D) is padded on the left, and its last position is left for the new tokens.
        `mask` (M, T) is True at the real positions and at that last one.
        """


class Autoregressive:
    """An `Autoregressive` model runs a `Transformer` once for each new sequence."""

    def __init__(self, trie: TokenTrie, transformer: Transformer, num_problems: int, unigram_share: float = 0) -> None:
        """The model is a mixture in which a `Unigram` has the share `unigram_share`."""
        device = transformer.empty_slot.device
        self.trie = trie
        self._transformer = transformer
        self._unigram_share = unigram_share
        is_predicted = torch.isin(trie.sorted_ids, transformer.predicted_ids)
        self._logit_order = torch.searchsorted(transformer.predicted_ids, trie.sorted_ids[is_predicted])
        self._columns = F.pad(is_predicted.cumsum(0), (1, 0))
        """The column of `_sums` for each rank."""
        self._sums = torch.empty(num_problems, len(self._logit_order) + 1, dtype=torch.float64, device=device)
        """Each row's cumulative sums of the transformer's probabilities, in the trie's order."""
        self._slots = transformer.empty_slot[None].clone()
        """The keys and values of tokens. Slot 0 is padding."""
        self._problems = torch.arange(num_problems, device=device)
        """The problem of each row."""
        self._histories = self._problems.new_zeros(num_problems, 0)
        """The slots of each row's tokens, padded on the left."""

        self.first_rows = self._problems.clone()
        for token in transformer.prompt:
            self.first_rows = self.extend(self.first_rows, torch.full_like(self.first_rows, token), self.first_rows)

    def probability(self, rows: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
        predicted = self._sums[rows, self._columns[stops]] - self._sums[rows, self._columns[starts]]
        return predicted.lerp(self.trie.zipf_probability(starts, stops), self._unigram_share)

    def extend(self, rows: Tensor, tokens: Tensor, rows_in_use: Tensor) -> Tensor:
        problems = self._problems[rows]
        histories = self._histories[rows]
        histories = F.pad(histories[:, histories.any(0)], (0, 1))
        mask = F.pad(histories[:, :-1] > 0, (0, 1), value=True)
        past = self._slots.index_select(0, histories.flatten()).unflatten(0, histories.shape).permute(0, 2, 3, 1, 4)
        logits, keys_and_values = self._transformer.step(tokens, problems, past, mask)

        slots_in_use = F.pad(self._histories[rows_in_use].flatten(), (1, 0))
        new_slots, num_slots = _allocate(len(rows), slots_in_use, len(self._slots))
        self._slots = _with_rows(self._slots, num_slots)
        self._slots[new_slots] = keys_and_values
        histories[:, -1] = new_slots

        new_rows, num_rows = _allocate(len(rows), rows_in_use, len(self._sums))
        width = max(histories.shape[1], self._histories.shape[1])
        self._histories = _with_rows(F.pad(self._histories, (width - self._histories.shape[1], 0)), num_rows)
        self._histories[new_rows] = F.pad(histories, (width - histories.shape[1], 0))
        self._problems = _with_rows(self._problems, num_rows)
        self._problems[new_rows] = problems
        self._sums = _with_rows(self._sums, num_rows)
        chunk_rows = max(1, _MAX_CPU_CHUNK_VALUES // logits.shape[1]) if logits.is_cpu else len(logits)
        for chunk, indices in zip(logits.split(chunk_rows), new_rows.split(chunk_rows), strict=True):
            probabilities = chunk.float().softmax(1).gather(1, self._logit_order.expand(len(chunk), -1))
            self._sums.index_copy_(0, indices, F.pad(probabilities, (1, 0)).cumsum(1, dtype=torch.float64))
        return new_rows


def _allocate(count: int, in_use: Tensor, capacity: int) -> tuple[Tensor, int]:
    """Return `count` indices that are not in use, and the capacity that they need, which doubles when it must grow."""
    is_free = torch.ones(capacity + count, dtype=torch.bool, device=in_use.device).index_fill_(0, in_use, False)
    indices = is_free.nonzero()[:count, 0]
    return indices, capacity if indices[-1] < capacity else 2 * capacity + count


def _with_rows(table: Tensor, num_rows: int) -> Tensor:
    """Return the table with this many rows. The new ones are uninitialized, so they take no memory until written."""
    if num_rows == len(table):
        return table
    grown = table.new_empty(num_rows, *table.shape[1:])
    grown[: len(table)] = table
    return grown
