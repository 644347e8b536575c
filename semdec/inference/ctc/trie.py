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
        self._sorted_ids = tensor([token_id for _, token_id in spellings])
        self._edges, self._children = tensor(sorted(children.items())).T.contiguous()
        self._starts, self._stops = tensor(starts), tensor(stops)
        self._whole_stops = tensor(whole_stops)
        """The end of the tokens that are exactly a node's prefix. They come first in its range."""
        self._variants = tensor(range(max(map(int.__sub__, whole_stops, starts))))
        """Offsets that cover the tokens of any one spelling."""

    @property
    def num_sums(self) -> int:
        """The length of a row of `cumulate`."""
        return len(self._sorted_ids) + 1

    def cumulate(self, probabilities: Tensor) -> Tensor:
        """Turn probabilities by token id (..., V) into the fp64 cumulative sums that the methods below read."""
        return F.pad(probabilities.index_select(-1, self._sorted_ids), (1, 0)).cumsum(-1, dtype=torch.float64)

    def child(self, nodes: Tensor, symbols: Tensor) -> Tensor:
        """Return the node of each prefix followed by a symbol."""
        edges = nodes * NUM_SYMBOLS + self._folded[symbols]
        indices = torch.searchsorted(self._edges, edges).clamp(max=len(self._edges) - 1)
        return torch.where(self._edges[indices] == edges, self._children[indices], NOWHERE)

    def prefix_probability(self, cumulative: Tensor, rows: Tensor, nodes: Tensor) -> Tensor:
        """Return the probability that the token starts with each node's prefix, by these `rows` of `cumulative`."""
        return cumulative[rows, self._stops[nodes]] - cumulative[rows, self._starts[nodes]]

    def whole_probability(self, cumulative: Tensor, rows: Tensor, nodes: Tensor) -> Tensor:
        """Return the probability that the token is exactly each node's prefix."""
        return cumulative[rows, self._whole_stops[nodes]] - cumulative[rows, self._starts[nodes]]

    def likeliest_token(self, cumulative: Tensor, rows: Tensor, nodes: Tensor) -> Tensor:
        """Return the id of the likeliest token that is exactly each node's prefix. Several may differ only in case."""
        ranks = torch.minimum(self._starts[nodes, None] + self._variants, self._whole_stops[nodes, None] - 1)
        probabilities = cumulative[rows[:, None], ranks + 1] - cumulative[rows[:, None], ranks]
        return self._sorted_ids[ranks.gather(1, probabilities.argmax(1, keepdim=True))[:, 0]]
