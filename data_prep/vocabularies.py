"""Choosing a new shard set's vocabulary: the one that a flag names, or the encoder's, or else a byte-level default."""

import logging
from dataclasses import replace

from data_prep.checks import describe_worst_round_trip, lossy_round_trips
from data_prep.job import BuildJob
from semdec.encoders.base import EncoderSetup
from semdec.errors import SemdecError, first_line
from semdec.frozen.hub import Pretrained
from semdec.frozen.pretrained_vocabulary import PretrainedVocabulary
from semdec.frozen.retokenizer import with_uniform_words
from semdec.frozen.vocabulary import BYTE_LEVEL, Vocabulary
from semdec.settings.run import MAX_TARGET_TOKENS
from semdec.shards.manifest import TextFormat, VocabularyInfo
from semdec.shards.samples import Text

log = logging.getLogger("semdec")

_MAX_CHANGED_FRACTION = 1 / 50  # of the targets, for the encoder's vocabulary to be used


def choose_vocabulary(job: BuildJob, encoder: EncoderSetup) -> tuple[PretrainedVocabulary, VocabularyInfo | None]:
    """Return the decoder's vocabulary, and the record of its model. There is no record if it is the encoder's."""
    vocabulary = _select(job, encoder)
    if vocabulary is encoder.vocabulary:
        return vocabulary, None

    has_source_ids = retokenizes = False
    if encoder.vocabulary:
        has_source_ids = encoder.vocabulary.tokenizer.get_vocab() == vocabulary.tokenizer.get_vocab()
        retokenizes = not has_source_ids and job.config.features != "a"  # a copy head needs Data B
    if retokenizes:
        vocabulary = replace(vocabulary, tokenizer=with_uniform_words(vocabulary.tokenizer))
    model = vocabulary.pretrained
    return vocabulary, VocabularyInfo(model.name, model.revision, has_source_ids, spells=retokenizes or None)


def _select(job: BuildJob, encoder: EncoderSetup) -> PretrainedVocabulary:
    name = job.config.vocabulary
    if not name and not encoder.pretrained:  # no model runs, so all that --encoder can supply is its vocabulary
        name = job.config.encoder
    if name:
        pretrained = Pretrained.latest(name, job.trust_remote_code)
        if encoder.vocabulary and pretrained == encoder.pretrained:
            return encoder.vocabulary
        return PretrainedVocabulary.load(pretrained)

    if not encoder.vocabulary:
        return _load_default(encoder.why_no_vocabulary, "Or pass a --vocabulary that is here.")
    if damage := _describe_damage(encoder.vocabulary, job.scan.stats.examples):
        return _load_default(
            damage, f"Or pass --vocabulary {encoder.vocabulary.pretrained.name} to keep the encoder's."
        )
    return encoder.vocabulary


def _describe_damage(candidate: PretrainedVocabulary, examples: list[Text]) -> str | None:
    """Describe how a tokenizer changes the examples' targets, or return None if it changes few enough."""
    text = TextFormat(
        candidate.bos_id, candidate.eos_id, marker=None, max_source_tokens=0, max_target_tokens=MAX_TARGET_TOKENS
    )
    vocabulary = Vocabulary(candidate.tokenizer, text)
    changes_by_row = [changes for example in examples if (changes := lossy_round_trips([example], vocabulary))]
    if len(changes_by_row) <= _MAX_CHANGED_FRACTION * len(examples):
        return None
    worst = describe_worst_round_trip([change for changes in changes_by_row for change in changes])
    return (
        f"the tokenizer of {candidate.pretrained.name} changes {len(changes_by_row):,} of {len(examples):,} "
        f"sampled targets ({worst})"
    )


def _load_default(reason: str, other_remedy: str) -> PretrainedVocabulary:
    pretrained = Pretrained(*BYTE_LEVEL, trust_remote_code=False)
    try:
        vocabulary = PretrainedVocabulary.load(pretrained)
    except SemdecError as error:
        failure = first_line(error.__cause__ or error)
        raise SemdecError(
            f"{reason}, and {pretrained.name}, which writes any text, cannot be loaded: {failure}.",
            f"Run this once with a network and the same HF_HOME. {other_remedy}",
        ) from error
    log.info(f"The vocabulary is that of {pretrained.name}, because {reason}. --vocabulary chooses another.")
    return vocabulary
