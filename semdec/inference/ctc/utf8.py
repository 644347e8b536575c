"""UTF-8 as a finite automaton, with which the search writes only whole, valid characters."""

import torch
from torch import Tensor

END = 256
"""The symbol that ends a text. Each symbol below it is a byte."""
NUM_SYMBOLS = 257

BETWEEN_CHARACTERS = 0
INVALID = -1
_NEEDS_1, _NEEDS_2, _NEEDS_3, _AFTER_E0, _AFTER_ED, _AFTER_F0, _AFTER_F4 = range(1, 8)

# Each rule is a state, the first and the last symbol that it accepts, and the next state (RFC 3629, section 4).
# A later rule overrides an earlier one.
_RULES = (
    (BETWEEN_CHARACTERS, 0x00, 0x7F, BETWEEN_CHARACTERS),
    (BETWEEN_CHARACTERS, END, END, BETWEEN_CHARACTERS),
    (BETWEEN_CHARACTERS, 0xC2, 0xDF, _NEEDS_1),
    (BETWEEN_CHARACTERS, 0xE0, 0xEF, _NEEDS_2),
    (BETWEEN_CHARACTERS, 0xF0, 0xF4, _NEEDS_3),
    (BETWEEN_CHARACTERS, 0xE0, 0xE0, _AFTER_E0),
    (BETWEEN_CHARACTERS, 0xED, 0xED, _AFTER_ED),
    (BETWEEN_CHARACTERS, 0xF0, 0xF0, _AFTER_F0),
    (BETWEEN_CHARACTERS, 0xF4, 0xF4, _AFTER_F4),
    (_NEEDS_1, 0x80, 0xBF, BETWEEN_CHARACTERS),
    (_NEEDS_2, 0x80, 0xBF, _NEEDS_1),
    (_NEEDS_3, 0x80, 0xBF, _NEEDS_2),
    (_AFTER_E0, 0xA0, 0xBF, _NEEDS_1),
    (_AFTER_ED, 0x80, 0x9F, _NEEDS_1),
    (_AFTER_F0, 0x90, 0xBF, _NEEDS_2),
    (_AFTER_F4, 0x80, 0x8F, _NEEDS_2),
)


def transitions() -> Tensor:
    """Return the state that follows each state and symbol, or `INVALID`, as (states, 257)."""
    table = torch.full((_AFTER_F4 + 1, NUM_SYMBOLS), INVALID)
    for state, first, last, next_state in _RULES:
        table[state, first : last + 1] = next_state
    return table
