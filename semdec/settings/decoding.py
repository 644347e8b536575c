"""The settings of one call that generates answers."""

from dataclasses import dataclass, fields
from typing import Annotated

from pydantic import AfterValidator, Field

from semdec.errors import SemdecError
from semdec.settings.ranges import Float, NonNegativeFloat, PositiveInt
from semdec.settings.validation import convert_number

_MAX_BEAMS = 32
_MAX_ANSWERS = 4096
_MIN_POSITIVE_FP32 = 1e-45
_MAX_FP32 = 3.4e38


def _check_fits_fp32(number: float) -> float:
    if number and not _MIN_POSITIVE_FP32 <= number <= _MAX_FP32:
        raise ValueError("It must fit in fp32")
    return number


def _check_fits_64_bits(integer: int) -> int:
    if not -(2**63) <= integer < 2**64:
        raise ValueError("It must fit in 64 bits")
    return integer


@dataclass(frozen=True)
class Decoding:
    """`Decoding` says how to generate answers: greedily (the default), by sampling, or by beam search.

    The fields are also arguments in Python, so they accept NumPy and torch scalars, and their errors name no flag.
    """

    max_new_tokens: PositiveInt | None = None
    """The maximum length of an answer. None means the model's limit."""
    temperature: Annotated[NonNegativeFloat, AfterValidator(_check_fits_fp32)] = 0.0
    """The sampling temperature. 0 turns sampling off."""
    top_p: Annotated[Float, Field(gt=0, le=1)] = 1.0
    seed: Annotated[int, AfterValidator(_check_fits_64_bits)] = 0
    beams: Annotated[PositiveInt, Field(le=_MAX_BEAMS)] = 1
    num_answers: Annotated[PositiveInt, Field(le=_MAX_ANSWERS)] = 1
    """The number of answers for each problem."""

    def __post_init__(self) -> None:
        for field in fields(self):
            number = convert_number(field.name, field.type, getattr(self, field.name))
            object.__setattr__(self, field.name, number)  # the dataclass is frozen
        if self.beams > 1 and self.temperature:
            raise SemdecError("beam search does not sample.", "Give either beams or a temperature.")
        if self.top_p < 1 and not self.temperature:
            raise SemdecError("top_p limits sampling, and there is no temperature.", "Give one, such as 1.")
        if self.num_answers > self.beams and not self.temperature:
            raise SemdecError(
                f"num_answers is {self.num_answers}, and beams is {self.beams}.",
                "Give a temperature to sample them, or at least as many beams.",
            )
