"""Choosing the search that a trained model answers with."""

from semdec.errors import SemdecError
from semdec.frozen.language_model import LanguageModel
from semdec.frozen.vocabulary import Vocabulary
from semdec.inference.ctc.recognizer import Recognizer
from semdec.inference.generator import SequenceGenerator
from semdec.inference.length_limit import default_length_limit
from semdec.models.decoder import Decoder
from semdec.models.head import Head
from semdec.saved.model_files import ModelInfo

Answerer = SequenceGenerator | Recognizer


def make_answerer(
    info: ModelInfo, decoder: Decoder, head: Head, vocabulary: Vocabulary, lm: str | None, trust_remote_code: bool
) -> Answerer:
    """Return the joint search, with the language model `lm`, if the model uses a CTC head, or else the decoder's."""
    check_takes_language_model(info, lm)
    if not (weights := info.search_weights):
        length_limit = default_length_limit(info)
        return SequenceGenerator(decoder, head, vocabulary.ids, use_graphs=True, length_limit=length_limit)
    matrix = head.embedding_matrix
    language_model = LanguageModel(lm, trust_remote_code, matrix.device, matrix.dtype) if lm else None
    return Recognizer(decoder, head, vocabulary, weights, language_model)


def check_takes_language_model(info: ModelInfo, lm: str | None) -> None:
    if not lm or info.search_weights:
        return
    if info.config.model.has_ctc_head:
        cause = "this model's decoder answers alone, since that did better on its validation rows"
    else:
        cause = "this model has no CTC head"
    raise SemdecError(f"a language model needs a CTC head's search, and {cause}.", "Leave out --lm.")
