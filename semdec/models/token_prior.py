"""Token frequencies and per-token corrections, which the modern decoder's output head adds to its logits."""

import torch
from torch import Tensor, nn

MAX_CORRECTED_TOKENS = 2048
CORRECTION_SCALE = 0.25
"""The factor that slows the learning of the corrections. Stored weights do not include it."""
_COUNT_SMOOTHING = 0.3


class TokenPrior(nn.Module):
    """A `TokenPrior` supplies the output head with what the frozen embeddings do not say about the training data.

    Every token gets its log count as a bias. The most frequent tokens also get a learned correction to their key.
    """

    counts: Tensor
    """How often each token of the vocabulary is a label in the training data."""
    slots: Tensor
    """Each token's index into `correction`. All tokens without a correction have index 0, whose vector stays zero."""

    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.correction = nn.Embedding(1 + min(vocab_size, MAX_CORRECTED_TOKENS), width, padding_idx=0)
        nn.init.zeros_(self.correction.weight)
        self.register_buffer("counts", torch.zeros(vocab_size))
        self.register_buffer("slots", torch.zeros(vocab_size, dtype=torch.long), persistent=False)
        self.register_load_state_dict_post_hook(TokenPrior._assign_slots_after_load)

    def _assign_slots_after_load(self, _incompatible_keys: object) -> None:
        self.set_counts(self.counts)

    def set_counts(self, counts: Tensor) -> None:
        """Set the token counts, and assign the correction slots to the most frequent tokens in order."""
        frequency_ranks = counts.argsort(descending=True, stable=True).argsort() + 1
        self.counts = counts.float()
        self.slots = torch.where(frequency_ranks < self.correction.num_embeddings, frequency_ranks, 0)

    @torch.no_grad()
    def switch_counts(self, counts: Tensor) -> None:
        """Switch to the counts of a new data set. A token that stays frequent keeps its learned correction."""
        old_slots = self.slots
        self.set_counts(counts)
        is_corrected = self.slots > 0
        weight = self.correction.weight
        weight[self.slots[is_corrected]] = weight[old_slots[is_corrected]]

    def bias(self, ids: Tensor) -> Tensor:
        return (self.counts[ids] + _COUNT_SMOOTHING).log()

    def corrections(self, ids: Tensor) -> Tensor:
        return CORRECTION_SCALE * self.correction(self.slots[ids])
