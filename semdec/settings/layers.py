"""The value of a flag that names layers of the encoder: `--layer` in a build, and `--model.layers` in a run."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from semdec.errors import SemdecError

ALL_LAYERS = "all"


def _normalize(value: Any) -> int | str:
    """Accept a number, a list, or a text with `,` or `+` between the numbers. `ablate` needs the `+`."""
    value = value.tolist() if hasattr(value, "tolist") else value
    text = ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value)
    if text.strip().lower() == ALL_LAYERS:
        return ALL_LAYERS
    try:
        return layer_choice([int(number) for number in re.split(r"[,+]", text)])
    except ValueError:
        raise ValueError("It must be a layer's number, several such as 4,8,12, or all") from None


LayerChoice = Annotated[int | str, BeforeValidator(_normalize)]
"""One layer's number, several as in "4,8,12", or "all". 0 is the embeddings, and a negative number counts back."""


def layer_choice(numbers: Sequence[int]) -> int | str:
    return numbers[0] if len(numbers) == 1 else ",".join(map(str, numbers))


def layer_numbers(choice: int | str, depth: int, flag: str) -> list[int]:
    """Return the layers that a flag names, in ascending order from 0, for an encoder that has `depth` layers."""
    if choice == ALL_LAYERS:
        return list(range(depth + 1))
    numbers = [int(number) for number in str(choice).split(",")]
    if not all(-depth - 1 <= number <= depth for number in numbers):
        raise SemdecError(
            f"{flag} is {choice}, and the encoder has {depth} layers.",
            f"Pass numbers from 0, which is the embeddings, to {depth}, or from -1 down to {-depth - 1}.",
        )
    return sorted({number % (depth + 1) for number in numbers})
