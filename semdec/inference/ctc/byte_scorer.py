"""A model of tokens, turned into a model of bytes.

A text can be cut into tokens in many ways, and its last token may be unfinished. So a beam keeps a few *cuts*. Each
is a sequence of finished tokens, which is a row of the model, and the open token after them, which is a node of the
trie. The probability of the next byte is a sum over the cuts: it goes on with the open token, or it starts another.

Shapes use M for the beams of all problems together, C for the candidates that extend them, and K for a beam's cuts.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from semdec.inference.ctc.token_models import TokenModel
from semdec.inference.ctc.trie import NOWHERE, ROOT

MAX_CUTS = 4
ESCAPE_PROBABILITY = 1e-7
"""The probability of a byte that no cut can go on with. It lets CTC write what a model of tokens cannot."""
NEGLIGIBLE_SHARE = 1e-2
"""A token is not finished if that could add less than this share to the probability of every candidate."""


@dataclass(frozen=True)
class ByteScorer:
    """A `ByteScorer` holds a model's state for each beam."""

    model: TokenModel
    log_probs: Tensor
    """The model's log-probability that the text starts with each beam's bytes, (M,)."""
    rows: Tensor
    """The finished tokens of each cut, (M, K), with the likeliest cut first."""
    nodes: Tensor
    """The open token of each cut, (M, K)."""
    weights: Tensor
    """The probability of each cut's finished tokens, divided by that of the beam, (M, K)."""

    @staticmethod
    def start(model: TokenModel) -> "ByteScorer":
        """Return the state of an empty beam for each problem."""
        rows = model.first_rows[:, None]
        weights = torch.ones_like(rows, dtype=torch.float64)
        return ByteScorer(model, 0 * weights[:, 0], rows, torch.full_like(rows, ROOT), weights)

    def select(self, indices: Tensor) -> "ByteScorer":
        fields = self.log_probs, self.rows, self.nodes, self.weights
        return ByteScorer(self.model, *(field[indices] for field in fields))

    def upper_bounds(self, parents: Tensor, symbols: Tensor) -> Tensor:
        """Return a bound on the `log_probs` that `extend` would give, without running the model."""
        going_on = self._go_on(parents, symbols)
        bounds = going_on._shares().sum(1) + self._finishing_shares().sum(1)[parents] + ESCAPE_PROBABILITY
        return going_on.log_probs + bounds.log()

    def extend(self, parents: Tensor, symbols: Tensor, is_promising: Tensor) -> "ByteScorer":
        """Return the state of each beam of `parents` (C,), followed by a symbol.

        The model runs only for the candidates that are promising, so the others may get too low a probability.
        """
        trie = self.model.trie
        going_on = self._go_on(parents, symbols)
        going_on_shares = going_on._shares()
        useful_above = torch.where(is_promising, NEGLIGIBLE_SHARE * going_on_shares.sum(1), torch.inf)
        starting = self._finish_tokens(parents, useful_above).select(parents)
        starting = replace(starting, nodes=trie.child(starting.nodes, symbols[:, None]))
        escape = torch.full_like(starting.weights, ESCAPE_PROBABILITY)  # it drops the likeliest cut's open token

        shares = torch.cat([going_on_shares, starting._shares(), escape], 1)
        probabilities = shares.sum(1)
        kept = shares.topk(min(MAX_CUTS, shares.shape[1])).indices
        rows = torch.cat([going_on.rows, starting.rows, going_on.rows[:, :1]], 1)
        nodes = torch.cat([going_on.nodes, starting.nodes, torch.full_like(starting.nodes, ROOT)], 1)
        weights = torch.cat([going_on.weights, starting.weights, escape], 1) / probabilities[:, None]
        # A cut that has no chance takes the likeliest one's row, so that the model can reuse its own.
        is_possible = shares.gather(1, kept) > 0
        rows = rows.gather(1, torch.where(is_possible, kept, kept[:, :1]))
        nodes = torch.where(is_possible, nodes.gather(1, kept), NOWHERE)
        return ByteScorer(self.model, going_on.log_probs + probabilities.log(), rows, nodes, weights.gather(1, kept))

    def _go_on(self, parents: Tensor, symbols: Tensor) -> "ByteScorer":
        """Return the cuts of `parents`, with a symbol added to their open tokens."""
        return replace(self.select(parents), nodes=self.model.trie.child(self.nodes[parents], symbols[:, None]))

    def _shares(self) -> Tensor:
        """Return the probability of each cut with its open token, divided by that of the beam."""
        return self.weights * self.model.probability(self.rows, *self.model.trie.starting_with(self.nodes))

    def _finishing_shares(self) -> Tensor:
        """Return the same as `_shares`, for an open token that is complete as it stands."""
        return self.weights * self.model.probability(self.rows, *self.model.trie.equal_to(self.nodes))

    def _finish_tokens(self, parents: Tensor, useful_above: Tensor) -> "ByteScorer":
        """Return one cut for each beam, in which a token ends with the beam's last byte.

        All cuts that can end there add to its probability, and the likeliest gives it its tokens. This runs the model,
        so a beam gets a weight of 0 unless that probability is above `useful_above` for one of its candidates.
        """
        model = self.model
        shares = self._finishing_shares()
        totals = shares.sum(1)
        thresholds = torch.full_like(totals, torch.inf).scatter_reduce_(0, parents, useful_above, "amin")
        is_finished = totals > thresholds
        rows = self.rows[:, 0].clone()
        if len(beams := is_finished.nonzero()[:, 0]):
            cuts = shares[beams].argmax(1)
            ranks = model.trie.variants(self.nodes[beams, cuts])
            likeliest = model.probability(self.rows[beams, cuts, None], ranks, ranks + 1).argmax(1, keepdim=True)
            tokens = model.trie.sorted_ids[ranks.gather(1, likeliest)[:, 0]]
            rows[beams] = model.extend(self.rows[beams, cuts], tokens, rows_in_use=self.rows.flatten())
        nodes = torch.full_like(rows, ROOT)
        return ByteScorer(model, self.log_probs, rows[:, None], nodes[:, None], (totals * is_finished)[:, None])
