"""The weights with which a model that has a CTC head answers. Its run chooses them, and stores them with the model."""

from dataclasses import dataclass

from semdec.settings.ranges import Float, NonNegativeFloat


@dataclass(frozen=True)
class SearchWeights:
    """`SearchWeights` are the factors of the terms of a text's score. CTC's log-probability has a factor of 1."""

    uses_ctc: bool = True
    """If this is False, the decoder answers alone, as in a model with no CTC head."""
    decoder: NonNegativeFloat = 1.0
    unigram: NonNegativeFloat = 0.4
    """The factor of the log-probability that the tokens' frequencies in general text give."""
    bonus: Float = 1.25
    """What each byte adds to the score, which offsets the models' preference for short texts."""

    def __str__(self) -> str:
        if not self.uses_ctc:
            return "the decoder alone"
        return f"CTC + {self.decoder:g} decoder + {self.unigram:g} unigram + {self.bonus:g} per byte"


DECODER_ALONE = SearchWeights(uses_ctc=False)
