"""Making a build's plan from its flags and rows, or loading the plan that an unfinished build has stored."""

import logging
from dataclasses import replace
from typing import NamedTuple

from safetensors.torch import save
from torch import Tensor

from data_prep.folder import BuildFolder
from data_prep.job import BuildJob
from data_prep.like import LikeTarget
from data_prep.plan import BuildPlan
from data_prep.references import is_worth_sharing
from data_prep.sample_maker import SampleMaker
from data_prep.vocabularies import choose_vocabulary
from data_prep.y_tokenizer import train_y_tokenizer
from semdec.encoders.base import EncoderRecord, NeededOutputs
from semdec.encoders.kinds import ENCODERS, open_encoder
from semdec.errors import SemdecError
from semdec.frozen.backbone import Backbone
from semdec.frozen.feature_specs import encoder_shape
from semdec.frozen.tokens import Tokenizers
from semdec.frozen.vocabulary import MARKER
from semdec.settings.layers import layer_numbers
from semdec.settings.run import MAX_TARGET_TOKENS
from semdec.shards.layer_view import describe_layers
from semdec.shards.manifest import EMBEDDING_FILE, BDtype, EncoderInfo, StoredFeatures, TextFormat, checksum

log = logging.getLogger("semdec")


class LoadedPlan(NamedTuple):
    """A plan, together with the encoder and the files that it takes to carry it out."""

    plan: BuildPlan
    sample_maker: SampleMaker
    vocabulary_files: dict[str, bytes]
    """The contents of the tokenizers' files and of the embedding matrix's file, by name."""


def load_plan(job: BuildJob, folder: BuildFolder) -> LoadedPlan | None:
    """Load the plan that the same command has stored in this folder. Return None if there is no complete one."""
    plan = folder.read_plan()
    if not (plan and plan.text and plan.features and plan.b_dtype and job.matches(plan)):
        return None
    files = folder.read_vocabulary_files(plan)
    if not files:
        return None
    _log_loading(job)
    model_folder = job.like.folder if job.like else folder.path
    record = EncoderRecord(plan.encoder, plan.text, Tokenizers.from_files(files), model_folder, job.trust_remote_code)
    return LoadedPlan(plan, _sample_maker(job, record, plan.features, plan.b_dtype), files)


def make_plan(job: BuildJob, folder: BuildFolder) -> LoadedPlan:
    """Choose every setting that the command leaves open, or copy it from `--like`.

    If the same command has left an incomplete plan in the folder, its features and its layout are kept.
    """
    begun = folder.read_plan()
    if begun and not job.matches(begun):
        begun = None
    ENCODERS[job.scan.stats.kind].check_options(job.encoder_options)
    _log_loading(job)
    maker, embedding_matrix = _copy_settings(job, job.like) if job.like else _choose_settings(job, begun)
    files = maker.encoder.record.tokenizers.files()
    files[EMBEDDING_FILE] = save({"table": embedding_matrix.detach().contiguous()})
    shares_features = bool(begun.shares_features) if begun else maker.features != "none" and is_worth_sharing(job.scan)
    row_bytes = maker.estimate_row_bytes(job.scan, shares_features)
    plan = BuildPlan(
        request=job.request,
        encoder=maker.info,
        checksums={name: checksum(content) for name, content in files.items()},
        part_rows=begun.part_rows if begun else max(1, round(job.config.shard_megabytes * 2**20 / row_bytes)),
        inherits_splits=True if job.corpus.inherited_splits else None,
        shares_features=shares_features or None,
        text=maker.text_format,
        features=maker.features,
        b_dtype=maker.b_dtype,
    )
    return LoadedPlan(plan, maker, files)


def _choose_settings(job: BuildJob, begun: BuildPlan | None) -> tuple[SampleMaker, Tensor]:
    """Choose an encoder, a vocabulary and limits. Return a sample maker that has them, and the embedding matrix."""
    config, scan = job.config, job.scan
    setup = ENCODERS[scan.stats.kind].configure(job.encoder_options, scan.stats)
    vocabulary, vocabulary_info = choose_vocabulary(job, setup)
    info = EncoderInfo(
        name=setup.pretrained.name if setup.pretrained else "",
        revision=setup.pretrained.revision if setup.pretrained else "",
        pooling=setup.pooling,
        shape=encoder_shape(setup.a, setup.b, vocabulary.embedding_matrix, vocabulary.tokenizer.get_vocab_size()),
        layer=setup.layers.layer,
        prefix=setup.prefix or None,
        vocabulary=vocabulary_info,
        dtype="fp32" if scan.in_fp32 else None,
        media=setup.preprocessing,
        layers=setup.layers.layers,
        pooled_layer=setup.backbone.pooled_layer if setup.backbone else None,
    )
    backbone, max_source_tokens = setup.backbone, setup.max_source_tokens
    if begun and begun.encoder.revision == info.revision and (kept := _with_features_of(begun.encoder, info)) != info:
        if kept.kind == "image":  # the length of Data B follows from the preprocessing
            max_source_tokens = _max_patches(job, kept)
        info, backbone = kept, None  # the backbone has to be loaded for those settings
    text = TextFormat(
        bos_id=vocabulary.bos_id,
        eos_id=vocabulary.eos_id,
        marker=MARKER if scan.has_thinking else None,
        max_source_tokens=max_source_tokens,
        max_target_tokens=config.max_target_tokens or MAX_TARGET_TOKENS,
    )
    source_tokenizer = setup.vocabulary.tokenizer if setup.vocabulary and vocabulary_info else None
    tokenizers = Tokenizers(vocabulary.tokenizer, train_y_tokenizer(scan.solutions), source_tokenizer)

    features = config.features or ("ab" if info.shape.b.width else "a")
    record = EncoderRecord(info, text, tokenizers, config.out, job.trust_remote_code)
    maker = _sample_maker(job, record, features, _b_dtype(config.b_dtype, info), backbone)
    return maker, vocabulary.embedding_matrix


def _with_features_of(begun: EncoderInfo, info: EncoderInfo) -> EncoderInfo:
    """Return `info` with the preprocessing and the layers of a begun build, whose defaults may have been others."""
    if (begun.media, begun.layers, begun.pooled_layer) == (info.media, info.layers, info.pooled_layer):
        return info
    shape = replace(info.shape, a=begun.shape.a, b=begun.shape.b)
    return replace(info, media=begun.media, layers=begun.layers, pooled_layer=begun.pooled_layer, shape=shape)


def _max_patches(job: BuildJob, info: EncoderInfo) -> int:
    """Return the longest Data B that a picture has with this preprocessing."""
    media = info.media
    assert media
    options = replace(job.encoder_options, grid=media.grid_flag)
    return ENCODERS[info.kind].configure(options, job.scan.stats).max_source_tokens


def _copy_settings(job: BuildJob, like: LikeTarget) -> tuple[SampleMaker, Tensor]:
    """Return the same as `_choose_settings`, but copied from `--like`.

    Only the storage settings and the target limit may differ, and a marker is added if only the new rows have thinking.
    """
    config, scan = job.config, job.scan
    _check_flags_agree(job, like)
    info = like.encoder_to_record(job.trust_remote_code)
    text = replace(like.text, max_target_tokens=config.max_target_tokens or like.text.max_target_tokens)
    if scan.has_thinking and not text.marker:
        text = replace(text, marker=MARKER)
    tokenizers = like.tokenizers
    if not like.has_y_tokenizer:
        tokenizers = Tokenizers(tokenizers.main, train_y_tokenizer(scan.solutions), tokenizers.source)

    features = config.features or like.features
    record = EncoderRecord(info, text, tokenizers, like.folder, job.trust_remote_code)
    ENCODERS[info.kind].check_compatible(info, scan.stats, like.name)
    maker = _sample_maker(job, record, features, _b_dtype(config.b_dtype or like.b_dtype, info))
    return maker, like.embedding_matrix(job.trust_remote_code)


def _check_flags_agree(job: BuildJob, like: LikeTarget) -> None:
    """Refuse a flag that contradicts what `--like` has."""
    info = like.encoder
    like_values = {
        "encoder": info.name or info.vocabulary_name,
        "vocabulary": info.vocabulary_name,
        "pooling": info.pooling,
        "grid": info.media and info.media.grid_flag,
        "window": info.media and ("clip" if info.media.padded_by else "full"),
        "prefix": info.prefix,
        "max_source_tokens": like.text.max_source_tokens,
    }
    for flag, value in like_values.items():
        given = getattr(job.config, flag)
        if given is not None and given != value:
            raise SemdecError(f"--{flag} is {given}, but --like {like.name} has {value}.", f"Leave out --{flag}.")
    if job.config.layer is not None and not _names_layers_of(job.config.layer, info):
        raise SemdecError(
            f"--layer is {job.config.layer}, but --like {like.name} has {describe_layers(info)}.", "Leave out --layer."
        )
    if job.config.language:
        raise SemdecError(f"--like {like.name} brings its tokenizer, with its language.", "Leave out --language.")


def _names_layers_of(choice: int | str, info: EncoderInfo) -> bool:
    if info.layers:
        return layer_numbers(choice, info.layers.depth, "--layer") == info.layers.numbers
    return choice == (-1 if info.layer is None else info.layer)


def _sample_maker(
    job: BuildJob, record: EncoderRecord, features: StoredFeatures, b_dtype: BDtype, backbone: Backbone | None = None
) -> SampleMaker:
    """Create the sample maker, and load the encoder's weights unless they are passed as `backbone`."""
    encoder = open_encoder(record, NeededOutputs(data_b=features == "ab"), backbone=backbone)
    encoder.load()
    return SampleMaker(encoder, features, b_dtype, drops_overlong=job.config.overlong == "drop")


def _b_dtype(requested: BDtype | None, info: EncoderInfo) -> BDtype:
    if requested == "fp16" and info.dtype == "fp32":
        raise SemdecError("fp16 would lose the differences between these features.", "Leave out --b_dtype.")
    return requested or info.dtype or "fp16"


def _log_loading(job: BuildJob) -> None:
    stats = job.scan.stats
    log.info(f"Read {stats.rows:,} rows. Loading the {'vocabulary' if stats.features else 'encoder'}.")
