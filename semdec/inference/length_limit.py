"""How long a model's answers may be when the caller gives no `max_new_tokens`."""

import math
from dataclasses import dataclass

import numpy as np

from semdec.saved.model_files import ModelInfo

_PACE_BASE_TOKENS = 8
_LONGEST_TARGET_MARGIN = 1.5


@dataclass(frozen=True)
class LengthLimit:
    """A `LengthLimit` allows an answer `base_tokens`, plus `tokens_per_vector` for each vector of its memory."""

    base_tokens: int
    tokens_per_vector: float = 0.0

    def max_new_tokens(self, memory_lengths: np.ndarray) -> np.ndarray:
        return self.base_tokens + (self.tokens_per_vector * memory_lengths).astype(int)


def default_length_limit(info: ModelInfo) -> LengthLimit | None:
    """Return a model's limit, or None if only its number of positions limits an answer.

    Only a pace that the user chose makes the limit depend on the input. An input can be short and still have a long
    answer, as a clip does when the training clips were padded with silence.
    """
    model = info.config.model
    if model.pace is None:
        return LengthLimit(math.ceil(_LONGEST_TARGET_MARGIN * model.longest_target)) if model.longest_target else None
    limit = LengthLimit(_PACE_BASE_TOKENS, model.pace)
    if info.encoder.media and model.longest_target is None:
        # Such a model has a pace that its run measured, and no record of its targets' lengths. The pace allows each
        # target with its own input, so with the longest possible input it allows them all.
        longest_memory = model.memory_lengths(np.array(info.text.max_source_tokens))
        return LengthLimit(int(limit.max_new_tokens(longest_memory)))
    return limit
