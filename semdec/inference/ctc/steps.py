"""The two transformers that the joint search can run: the trained decoder, and a frozen language model."""

import torch
from torch import Tensor

from semdec.frozen.language_model import LanguageModel
from semdec.inference.cached_layers import attend_by_search, mask_to_bias, memory_keys_and_values, run_cached_layers
from semdec.models.attention import Attend
from semdec.models.decoder import Context, Decoder
from semdec.models.head import Head

_PREFIX = -1
"""The value that stands for Data A's vector in the decoder's prompt."""


class DecoderSteps:
    """`DecoderSteps` is the decoder as a `Transformer`, for the problems of one context."""

    def __init__(self, decoder: Decoder, head: Head, bos: int, context: Context) -> None:
        self._decoder = decoder
        self._head = head
        self._prefix = context.prefix
        indices, mask = context.layout.padded_indices(slice(None), context.layout.max_length)
        self._memory_kv = memory_keys_and_values(decoder, context.memory, indices)
        self._memory_bias = mask_to_bias(mask, like=context.memory)[:, None, None]
        self.predicted_ids = head.key_ids
        self.prompt = [bos] if context.prefix is None else [_PREFIX, bos]
        self.empty_slot = torch.zeros_like(self._memory_kv[0, :, :, 0])

    def step(self, tokens: Tensor, problems: Tensor, past: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        positions = mask.sum(1) - 1
        if self._prefix is not None and mask.shape[1] == 1:
            x = self._prefix[problems]
        else:  # the learned position embeddings count from BOS, and a longer text than any target repeats the last
            from_bos = (positions + 1 - len(self.prompt)).clamp(max=self._decoder.max_positions - 1)
            x = self._decoder.embed(tokens, from_bos, self._head.embedding_matrix)
        hidden = run_cached_layers(
            self._decoder,
            x,
            positions=positions,
            kv_cache=past[:, :, :, :, None],  # each sequence is a search with one beam
            cache_index=positions.new_full((1,), mask.shape[1] - 1),
            is_in_history=mask[:, None, :, None],
            memory_kv=self._memory_kv,
            cross_attention=self._cross_attention(problems),
        )
        return self._head.logits(hidden), past[:, :, :, -1]

    def _cross_attention(self, problems: Tensor) -> Attend:
        """Return attention for sequences of these problems. It moves their queries, since the memory is far larger."""
        ranks = (problems[:, None] == problems).tril(-1).sum(1)
        width = int(ranks.max()) + 1
        indices = problems * width + ranks

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            by_problem = q.new_zeros(len(k) * width, *q.shape[1:]).index_copy_(0, indices, q)
            return attend_by_search(by_problem, k, v, self._memory_bias)[indices]

        return attend


class LanguageModelSteps:
    """`LanguageModelSteps` is a language model as a `Transformer`. It does not see the problems."""

    def __init__(self, language_model: LanguageModel) -> None:
        self._language_model = language_model
        self.predicted_ids = torch.arange(len(language_model.token_bytes), device=language_model.empty_slot.device)
        self.prompt = [language_model.bos_id]
        self.empty_slot = language_model.empty_slot

    def step(self, tokens: Tensor, problems: Tensor, past: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return self._language_model.step(tokens, past[:, :, :, :-1], mask)
