"""A vocabulary as a prefix tree, which tells the tokens that a half-written token may still become."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.device.transfer import to_device
from semdec.inference.ctc.utf8 import END, NUM_SYMBOLS

ROOT = 0
"""The node of the empty prefix."""
NOWHERE = 1
"""The node of every prefix that no token has."""
_ZIPF_OFFSET = 100


class TokenTrie:
    """A `TokenTrie` has a node for each prefix of a token. With the tokens sorted, a node is a range of them.

    So the probability of a prefix is the difference of two cumulative sums of the tokens' probabilities.
    """

    def __init__(
        self, token_bytes: Sequence[bytes], end_ids: Iterable[int], ignores_case: bool, device: torch.device
    ) -> None:
        """The tokens `end_ids` also stand for `END`. Only the case of ASCII letters can be ignored."""
        folded = [*(bytes(range(END)).lower() if ignores_case else range(END)), END]
        spellings = [(tuple(text.lower() if ignores_case else text), i) for i, text in enumerate(token_bytes) if text]
        spellings = sorted([*spellings, *(((END,), token_id) for token_id in end_ids)])

        children: dict[int, int] = {}
        starts, whole_stops, stops = [0, 0], [0, 0], [len(spellings), 0]
        for rank, (symbols, _) in enumerate(spellings):
            node = ROOT
            for symbol in symbols:
                node = children.setdefault(node * NUM_SYMBOLS + symbol, len(starts))
                if node == len(starts):
                    for bounds in (starts, whole_stops, stops):
                        bounds.append(rank)
                stops[node] = rank + 1
            whole_stops[node] = rank + 1

        def tensor(values: Sequence) -> Tensor:
            return to_device(np.array(values), device)

        self._folded = tensor(folded)
        self.sorted_ids = tensor([token_id for _, token_id in spellings])
        """The token of each rank. One that also stands for `END` has two ranks."""
        self._edges, self._children = tensor(sorted(children.items())).T.contiguous()
        self._starts, self._stops = tensor(starts), tensor(stops)
        self._whole_stops = tensor(whole_stops)
        """The end of the tokens that are exactly a node's prefix. They come first in its range."""
        self._variants = tensor(range(max(map(int.__sub__, whole_stops, starts))))
        """Offsets that cover the tokens of any one spelling."""
        frequencies = 1 / (self.sorted_ids.double() + _ZIPF_OFFSET)
        self._zipf_sums = F.pad(frequencies.cumsum(0), (1, 0)) / frequencies.sum()

    def child(self, nodes: Tensor, symbols: Tensor) -> Tensor:
        """Return the node of each prefix followed by a symbol."""
        edges = nodes * NUM_SYMBOLS + self._folded[symbols]
        indices = torch.searchsorted(self._edges, edges).clamp(max=len(self._edges) - 1)
        return torch.where(self._edges[indices] == edges, self._children[indices], NOWHERE)

    def starting_with(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the range of ranks of the tokens that start with each node's prefix."""
        return self._starts[nodes], self._stops[nodes]

    def equal_to(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the range of ranks of the tokens that are exactly each node's prefix. Several may differ in case."""
        return self._starts[nodes], self._whole_stops[nodes]

    def variants(self, nodes: Tensor) -> Tensor:
        """List the ranks in the ranges of `equal_to`, which must not be empty, padded with the last of each."""
        return torch.minimum(self._starts[nodes, None] + self._variants, self._whole_stops[nodes, None] - 1)

    def zipf_probability(self, starts: Tensor, stops: Tensor) -> Tensor:
        """Return the probability of ranges of ranks by Zipf's law. A tokenizer gives its common tokens low ids."""
        return self._zipf_sums[stops] - self._zipf_sums[starts]
