"""Putting a build's `Preparer` together: its source, its vocabulary and its limits. New, or copied with `--like`."""

import logging
import re
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from data_prep.config import DEFAULT_ENCODER, DEFAULT_MEDIA_ENCODERS, BuildConfig
from data_prep.like import Like
from data_prep.preparer import Preparer
from data_prep.survey import Survey
from data_prep.vocabularies import LoadedVocabulary, choose_vocabulary
from semdec.cluster.world import local_device
from semdec.errors import SemdecError
from semdec.frozen.backbone import Backbone
from semdec.frozen.hub import Pretrained, load_encoder, suggest_prompts
from semdec.frozen.media import MediaBackbone
from semdec.frozen.probes import ignores_batch, learned_positions
from semdec.frozen.text import TextBackbone, feature_spec_of, measure_features, shape_of
from semdec.frozen.tokens import Tokenizers
from semdec.frozen.vocabulary import MARKER, embedding_matrix_of, read_embedding_matrix
from semdec.saved.model_folder import ModelFolder
from semdec.settings.run import MAX_TARGET_TOKENS, Y_VOCAB_SIZE, Pooling
from semdec.settings.schema import from_dict
from semdec.shards.manifest import NOUNS, BDtype, EncoderInfo, FeatureSpec, Manifest, MediaInfo, MediaKind, TextFormat

log = logging.getLogger("semdec")

_SOURCE_TOKENS_WITHOUT_A_LIMIT = 2048
# Training a BPE takes time in the square of a word's length. A word is a run of letters, digits, spaces or others.
_LONGEST_BPE_WORD = 10_000
_WORD = re.compile(r"[^\W\d_]+|\d+|\s+|(?:[^\w\s]|_)+")


@dataclass(frozen=True)
class _Source:
    signals: tuple[FeatureSpec, FeatureSpec]
    pooling: Pooling | None
    max_tokens: int
    encoder: TextBackbone | MediaBackbone | None = None
    pretrained: Pretrained | None = None
    vocabulary: LoadedVocabulary | None = None
    """The encoder's own."""
    prefix: str | None = None
    media: MediaInfo | None = None


def make_preparer(
    config: BuildConfig, like: Like | None, survey: Survey, trust_remote_code: bool, begun: dict[str, Any] | None
) -> Preparer:
    """A resumed build keeps the hub commits and the pooling that it has `begun` with."""
    if like:
        text = _text_like(like.name, config, survey, like.encoder, like.text)
        if isinstance(like.source, Manifest):
            return _like_shards(like.name, like.source, text, config, trust_remote_code)
        return _like_model(like.source, text, config, survey, trust_remote_code)
    if survey.media:
        source = _media_source(config, survey.media, trust_remote_code, begun)
    else:
        source = _own_source(config, survey) if survey.features else _text_source(config, trust_remote_code, begun)
    own = source.vocabulary
    vocabulary = choose_vocabulary(config, own, survey, trust_remote_code, begun)
    shape = shape_of(*source.signals, vocabulary.table, vocabulary.tokenizer.get_vocab_size())
    layer = source.encoder.layer if source.encoder else None
    info = EncoderInfo(
        "", "", source.pooling, shape, layer, source.prefix or None, dtype="fp32" if survey.in_fp32 else None
    )
    tokenizers = Tokenizers(vocabulary.tokenizer, train_y_tokenizer(survey.solutions))
    if source.pretrained:
        info = replace(info, name=source.pretrained.name, revision=source.pretrained.revision, media=source.media)
    if vocabulary.info:
        info = replace(info, vocabulary=vocabulary.info)
        tokenizers = Tokenizers(tokenizers.main, tokenizers.y, own.tokenizer if own else None)
    marker, limit = MARKER if survey.has_thinking else None, config.max_target_tokens or MAX_TARGET_TOKENS
    text = TextFormat(*vocabulary.ends, marker, source.max_tokens, limit)
    storage = config.features or ("ab" if shape.b.width else "a"), _b_dtype(config.b_dtype, info)
    return Preparer(info, text, source.encoder, vocabulary.table, tokenizers, *storage, config.overlong == "drop")


def _b_dtype(asked: BDtype | None, info: EncoderInfo) -> BDtype:
    if asked == "fp16" and info.dtype:
        raise SemdecError("fp16 would lose the differences between these features.", "Leave out --b_dtype.")
    return asked or info.dtype or "fp16"


def _check_default_encoder() -> None:
    """Before gigabytes are downloaded that could not run."""
    is_here = Path(DEFAULT_ENCODER).is_dir() or try_to_load_from_cache(DEFAULT_ENCODER, "config.json")
    if not is_here and not version("transformers").startswith("4."):
        raise SemdecError(
            f"the default encoder, {DEFAULT_ENCODER}, needs transformers 4, and this is {version('transformers')}.",
            "Pass another --encoder, such as sentence-transformers/all-MiniLM-L6-v2.\n"
            "Or install semdec's extra [semantic-lite], which has transformers 4, and pass --trust_remote_code.",
        )


def _text_source(config: BuildConfig, trust_remote_code: bool, begun: dict[str, Any] | None) -> _Source:
    if config.encoder in (None, DEFAULT_ENCODER):
        _check_default_encoder()
    commit = begun["revision"] if begun else None
    pretrained = Pretrained.find(config.encoder or DEFAULT_ENCODER, commit, trust_remote_code)
    if not begun:
        pretrained.check_reads_text()
    pooling = begun["pooling"] if begun else config.pooling
    is_sentences = pooling == "sentence-transformers" or (
        not begun and not pooling and pretrained.has_sentence_modules()
    )
    # Also for sentence-transformers, which would fill in missing weights.
    encoder, dtype = pretrained.encoder(
        None if is_sentences else pooling, torch.device("cpu") if is_sentences else local_device()
    )
    if config.pooling and not encoder.pooling:
        raise SemdecError(f"{pretrained.name} makes Data A itself.", "Leave out --pooling.")
    tokenizer, prefix = pretrained.tokenizer(), config.prefix
    _set_language(tokenizer, config.language)
    vocabulary = LoadedVocabulary.of(pretrained, tokenizer, embedding_matrix_of(encoder.model).to("cpu", dtype))
    limit = _source_limit(config.max_source_tokens, encoder, tokenizer)
    if is_sentences and config.language:
        raise SemdecError(
            "sentence-transformers chooses this model's language.", "Pass a --pooling too, to do without it."
        )
    if is_sentences and not encoder.pooling:  # its own code makes Data A
        encoder, _ = pretrained.encoder(None, local_device())
    elif is_sentences:
        encoder = pretrained.sentence_encoder(prefix, local_device())
        prefix, limit = encoder.prefix, config.max_source_tokens or min(limit, encoder.max_tokens or limit)
        if not prefix and config.prefix is None:
            suggest_prompts(pretrained)
    _take_layer(encoder, config.layer, begun)
    signals = measure_features(encoder, vocabulary.tokenizer.get_vocab_size())
    return _Source(signals, encoder.pooling, limit, encoder, pretrained, vocabulary, prefix)


def _media_source(
    config: BuildConfig, kind: MediaKind, trust_remote_code: bool, begun: dict[str, Any] | None
) -> _Source:
    name, asked = config.encoder or DEFAULT_MEDIA_ENCODERS[kind], config.max_source_tokens
    pretrained = Pretrained.find(name, begun["revision"] if begun else None, trust_remote_code)
    media = from_dict(MediaInfo, begun["media"], config.out) if begun else pretrained.media_info(kind)
    encoder = pretrained.media_encoder(replace(media, padded_to=None), config.pooling, local_device())
    most = round(encoder.window * encoder.frame_rate) if encoder.is_like_whisper else None
    if asked and most and asked > most:
        raise SemdecError(f"--max_source_tokens {asked} is past the encoder's positions.", f"Pass at most {most}.")
    if asked and most and asked < most:
        encoder.pad_to(asked)
        media = replace(media, padded_to=asked)
    if not ignores_batch(encoder):
        raise SemdecError(
            f"{pretrained.name} gives one input other features each time, as a model that masks at random does.",
            "Pass another --encoder, or bring its features as your own.",
        )
    _take_layer(encoder, config.layer, begun)
    a, b = encoder([encoder.dummy_input()])
    limit = (asked or most or _SOURCE_TOKENS_WITHOUT_A_LIMIT) if encoder.frame_rate else len(b.values)
    return _Source(
        (feature_spec_of(a), feature_spec_of(b.values)), encoder.pooling, limit, encoder, pretrained, media=media
    )


def _take_layer(encoder: Backbone, layer: int | None, begun: dict[str, Any] | None) -> None:
    # Whether the last of `hidden_states` has its final norm depends on the release of transformers.
    if layer is not None and not encoder.take_b_from(layer) and not (begun and "layer" in begun):
        encoder.layer = None


def _own_source(config: BuildConfig, survey: Survey) -> _Source:
    pooling = None if "data_a" in survey.features else config.pooling or "mean"
    return _Source(_own_signals(survey, pooling), pooling, config.max_source_tokens or _SOURCE_TOKENS_WITHOUT_A_LIMIT)


def _own_signals(survey: Survey, pooling: Pooling | None) -> tuple[FeatureSpec, FeatureSpec]:
    found = {role: FeatureSpec.of(summary.width, summary.rms) for role, summary in survey.features.items()}
    if pooling == "mean":  # which is smaller than what it is the mean of, and may be 0
        b = survey.features["data_b"]
        found["data_a"] = FeatureSpec.of(b.width, max(b.rms / 64, b.rms_of_means))
    return found.get("data_a") or found["data_b"], found.get("data_b", FeatureSpec(0, 1.0))


def _like_shards(
    folder: str, manifest: Manifest, text: TextFormat, config: BuildConfig, trust_remote_code: bool
) -> Preparer:
    info = manifest.encoder
    encoder = None if info.is_own else load_encoder(info, folder, trust_remote_code, local_device())
    table, tokenizers = read_embedding_matrix(folder, manifest), Tokenizers.of_shards(folder, manifest)
    storage = config.features or manifest.features, _b_dtype(config.b_dtype or manifest.b_dtype, info)
    return Preparer(info, text, encoder, table, tokenizers, *storage, config.overlong == "drop")


def _like_model(
    model: ModelFolder, text: TextFormat, config: BuildConfig, survey: Survey, trust_remote_code: bool
) -> Preparer:
    """An encoder or a vocabulary that has moved into the model's folder is recorded where it is now."""
    info, encoder = model.info.encoder, None
    if not info.is_own:
        pretrained = Pretrained.recorded(info, model.path, trust_remote_code)
        encoder = load_encoder(info, model.path, trust_remote_code, local_device())
        info = replace(info, name=pretrained.name)
    if info.vocabulary:
        pretrained = Pretrained.recorded(info.vocabulary, model.path, trust_remote_code)
        info = replace(info, vocabulary=replace(info.vocabulary, name=pretrained.name))
    table = pretrained.embedding_matrix()
    has_b = info.shape.b.width and model.info.config.model.conditioning not in ("a_only", "a_spread")
    storage = config.features or ("ab" if has_b else "a"), _b_dtype(config.b_dtype, info)
    tokenizers = model.tokenizers
    if not tokenizers.y.get_vocab_size():  # the model has no Y-Encoder
        tokenizers = Tokenizers(tokenizers.main, train_y_tokenizer(survey.solutions), tokenizers.source)
    return Preparer(info, text, encoder, table, tokenizers, *storage, config.overlong == "drop")


def _text_like(folder: str, config: BuildConfig, survey: Survey, info: EncoderInfo, text: TextFormat) -> TextFormat:
    """Theirs, but for a marker that these rows need and a given target limit. What else differs is refused."""
    theirs = {
        "encoder": info.name or info.vocabulary_name,
        "vocabulary": info.vocabulary_name,
        "pooling": info.pooling,
        "layer": info.layer,
        "prefix": info.prefix,
        "max_source_tokens": text.max_source_tokens,
    }
    for flag, value in theirs.items():
        if (ours := getattr(config, flag)) not in (None, value):
            raise SemdecError(f"--{flag} is {ours}, but --like {folder} has {value}.", f"Leave out --{flag}.")
    if config.language:
        raise SemdecError(f"--like {folder} brings its tokenizer, with its language.", "Leave out --language.")
    if survey.media != info.kind:
        raise SemdecError(
            f"--like {folder} {'does not read' if survey.media else 'reads'} {NOUNS[survey.media or info.kind]}.",
            "Give rows of its own kind, or leave out --like.",
        )
    wanted = info.own_widths
    if wanted != {role: tally.width for role, tally in survey.features.items()}:
        flags = " and ".join(f"--columns.{role} of width {width}" for role, width in wanted.items())
        raise SemdecError(
            f"--like {folder} has features from {flags or info.name}, and these rows do not.",
            "Give the rows in the same form, or leave out --like.",
        )
    if wanted and not info.shape.is_near(*_own_signals(survey, info.pooling)):
        raise SemdecError(
            f"these features are on another scale than those of --like {folder}.",
            "Make them with the same model, and normalize them in the same way. Or leave out --like.",
        )
    if not info.dtype and any(summary.overflows_fp16 for summary in survey.features.values()):
        raise SemdecError(
            f"some features are past fp16, in which --like {folder} has its own.", "Leave out those rows."
        )
    text = replace(text, max_target_tokens=config.max_target_tokens or text.max_target_tokens)
    return replace(text, marker=MARKER) if survey.has_thinking and not text.marker else text


def _set_language(tokenizer: Any, language: str | None) -> None:
    if not getattr(tokenizer, "src_lang", None):
        if language:
            raise SemdecError("the encoder's tokenizer does not mark a text's language.", "Leave out --language.")
        return
    if language and language not in tokenizer.get_vocab():
        raise SemdecError(f"the tokenizer has no language {language!r}.", f"Write it like {tokenizer.src_lang}.")
    tokenizer.src_lang = language or tokenizer.src_lang
    log.info(f"The tokenizer marks each problem as {tokenizer.src_lang}. --language chooses another.")


def _source_limit(asked: int | None, encoder: TextBackbone, tokenizer: Any) -> int:
    positions = getattr(encoder.model.config, "max_position_embeddings", None)
    stated = positions, tokenizer.model_max_length, learned_positions(encoder)
    limit = min((n for n in stated if n and 0 < n < 10**9), default=None)  # a tokenizer without one says 1e30
    if asked and limit and asked > limit:
        raise SemdecError(f"--max_source_tokens {asked} is past the encoder's positions.", f"Pass at most {limit}.")
    return asked or limit or _SOURCE_TOKENS_WITHOUT_A_LIMIT


def train_y_tokenizer(solutions: list[str]) -> Tokenizer:
    """A byte-level BPE with pad id 0. It goes into shared models, so what occurs only once gets no token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=Y_VOCAB_SIZE,
        special_tokens=["<pad>"],
        initial_alphabet=alphabet,
        min_frequency=2,
        show_progress=False,
    )
    tokenizer.train_from_iterator(map(_without_endless_words, solutions), trainer)
    return tokenizer


def _without_endless_words(text: str) -> str:
    return _WORD.sub(lambda word: word[0][:_LONGEST_BPE_WORD], text) if len(text) > _LONGEST_BPE_WORD else text
