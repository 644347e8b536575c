"""A build's vocabulary: the one that was asked for, or the encoder's, or else one that can write the targets."""

import json
import logging
from dataclasses import dataclass, replace
from typing import Any

from tokenizers import Tokenizer
from torch import Tensor

from data_prep.checks import changed, shown
from data_prep.config import BuildConfig
from data_prep.survey import Survey
from semdec.errors import SemdecError, summary
from semdec.frozen.hub import Pretrained
from semdec.frozen.retokenizer import with_uniform_words
from semdec.frozen.vocabulary import BYTE_LEVEL, Vocabulary, special_ids
from semdec.settings.run import MAX_TARGET_TOKENS
from semdec.shards.manifest import NOUNS, TextFormat, VocabularyInfo
from semdec.shards.samples import Text

log = logging.getLogger("semdec")

_MOST_CHANGED = 1 / 50


@dataclass(frozen=True)
class LoadedVocabulary:
    pretrained: Pretrained
    tokenizer: Tokenizer
    ends: tuple[int, int]
    table: Tensor
    info: VocabularyInfo | None = None
    """None for the encoder's own."""

    @staticmethod
    def of(pretrained: Pretrained, tokenizer: Any, table: Tensor) -> "LoadedVocabulary":
        ends = special_ids(tokenizer, len(table))
        return LoadedVocabulary(pretrained, _within_table(tokenizer.backend_tokenizer, len(table)), ends, table)


def choose_vocabulary(
    config: BuildConfig,
    own: LoadedVocabulary | None,
    survey: Survey,
    trust_remote_code: bool,
    begun: dict[str, Any] | None,
) -> LoadedVocabulary:
    """`own` is the encoder's, if there is one. A build that has `begun`, or is finished, keeps what it chose."""
    before = (begun or {}).get("vocabulary") or {}
    if name := config.vocabulary or (config.encoder if survey.features else None) or before.get("name"):
        other = Pretrained.find(name, (before or begun)["revision"] if begun else None, trust_remote_code)
        if own and other == own.pretrained:
            return own
        found = LoadedVocabulary.of(other, other.tokenizer(), other.embedding_matrix())
    elif not own:
        origin = f"an encoder of {NOUNS[survey.media]} has" if survey.media else "features of your own come with"
        found = _byte_level(f"{origin} no tokenizer", "Or pass a --vocabulary that is here.")
    elif not begun and (loss := _loss(own, survey.examples)):
        found = _byte_level(loss, f"Or pass --vocabulary {own.pretrained.name} to keep the encoder's.")
    else:
        return own

    same_ids = own is not None and own.tokenizer.get_vocab() == found.tokenizer.get_vocab()
    spells = bool(before.get("spells")) if begun else own is not None and not same_ids and config.features != "a"
    info = VocabularyInfo(found.pretrained.name, found.pretrained.revision, same_ids, spells or None)
    return replace(found, info=info, tokenizer=with_uniform_words(found.tokenizer) if spells else found.tokenizer)


def _loss(own: LoadedVocabulary, examples: list[Text]) -> str | None:
    """What it does to the rows' targets, if it changes too many."""
    vocabulary = Vocabulary(own.tokenizer, TextFormat(*own.ends, None, 0, MAX_TARGET_TOKENS))
    rows = [pairs for text in examples if (pairs := changed([text], vocabulary))]
    if len(rows) <= _MOST_CHANGED * len(examples):
        return None
    return (
        f"the tokenizer of {own.pretrained.name} changes {len(rows):,} of {len(examples):,} sampled targets "
        f"({shown([pair for pairs in rows for pair in pairs])})"
    )


def _byte_level(cause: str, other_remedy: str) -> LoadedVocabulary:
    pretrained = Pretrained(*BYTE_LEVEL, trust_remote_code=False)
    try:
        found = LoadedVocabulary.of(pretrained, pretrained.tokenizer(), pretrained.embedding_matrix())
    except SemdecError as error:
        reason = summary(error.__cause__ or error)
        raise SemdecError(
            f"{cause}, and {pretrained.name}, which writes any text, cannot be loaded: {reason}.",
            f"Run this once with a network and the same HF_HOME. {other_remedy}",
        ) from error
    log.info(f"The vocabulary is that of {pretrained.name}, because {cause}. --vocabulary chooses another.")
    return found


def _within_table(tokenizer: Tokenizer, rows: int) -> Tokenizer:
    """A token that was added to the tokenizer, and not to the table, is spelled in ordinary ones."""
    if max(tokenizer.get_vocab().values()) < rows:
        return tokenizer
    parts = json.loads(tokenizer.to_str())
    parts["added_tokens"] = [token for token in parts["added_tokens"] if token["id"] < rows]
    tokenizer = Tokenizer.from_str(json.dumps(parts))
    if (last := max(*tokenizer.get_vocab().values(), *tokenizer.encode("").ids, 0)) >= rows:
        raise SemdecError(
            f"the tokenizer has ids up to {last:,}, and the encoder's table has {rows:,} rows.",
            "Save the model with the tokenizer that it was trained with.",
        )
    return tokenizer
