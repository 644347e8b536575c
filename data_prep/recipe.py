"""A build's recipe: the encoder, the vocabulary, the limits and the storage types that turn its rows into samples.

A recipe is chosen from the flags and the rows, or copied from `--like`, or loaded from the plan of an unfinished build.
"""

import logging
from dataclasses import dataclass, replace

from safetensors.torch import save
from torch import Tensor

from data_prep.job import BuildJob
from data_prep.plan import BuildPlan
from data_prep.reference import Reference
from data_prep.state import BuildState
from data_prep.vocabularies import choose_vocabulary
from data_prep.y_tokenizer import train_y_tokenizer
from semdec.cluster.devices import local_device
from semdec.encoders.base import Encoder, EncoderRecord, Outputs
from semdec.encoders.kinds import ENCODERS, open_encoder
from semdec.errors import SemdecError
from semdec.frozen.feature_specs import encoder_shape
from semdec.frozen.tokens import Tokenizers
from semdec.frozen.vocabulary import MARKER
from semdec.settings.run import MAX_TARGET_TOKENS
from semdec.shards.manifest import EMBEDDING_FILE, BDtype, EncoderInfo, StoredFeatures, TextFormat, checksum

log = logging.getLogger("semdec")


@dataclass(frozen=True)
class Recipe:
    """Everything that decides how a row becomes a sample."""

    encoder: Encoder
    features: StoredFeatures
    b_dtype: BDtype
    drops_overlong: bool
    files: dict[str, bytes]
    """The contents of the embedding matrix's file and of the tokenizers' files, by name."""
    is_stored: bool = False
    """Whether those files are in the output folder already."""

    @property
    def info(self) -> EncoderInfo:
        return self.encoder.record.info

    @property
    def text(self) -> TextFormat:
        return self.encoder.record.text

    @property
    def tokenizers(self) -> Tokenizers:
        return self.encoder.record.tokenizers

    def checksums(self) -> dict[str, str]:
        return {name: checksum(content) for name, content in self.files.items()}


def resolve_recipe(job: BuildJob) -> Recipe:
    """Make the recipe for a build that has no usable plan yet."""
    _log_loading(job)
    return _copy_recipe(job, job.reference) if job.reference else _choose_recipe(job)


def load_recipe(job: BuildJob, plan: BuildPlan, state: BuildState) -> Recipe | None:
    """Rebuild the recipe from a stored plan, or return None if the plan or its files are incomplete."""
    if not (plan.text and plan.features and plan.b_dtype):
        return None
    files = state.read_files(plan)
    if not files:
        return None
    _log_loading(job)
    model_folder = job.reference.folder if job.reference else state.folder
    record = EncoderRecord(plan.encoder, plan.text, Tokenizers.from_files(files), model_folder, job.trust_remote_code)
    encoder = _load_encoder(record, plan.features)
    return Recipe(encoder, plan.features, plan.b_dtype, job.config.overlong == "drop", files, is_stored=True)


def _choose_recipe(job: BuildJob) -> Recipe:
    """Choose an encoder, a vocabulary and limits from the flags and the rows."""
    config, scan = job.config, job.scan
    device = local_device()
    setup = ENCODERS[scan.stats.kind].configure(job.encoder_options, scan.stats, device)
    vocabulary, vocabulary_info = choose_vocabulary(job, setup)
    info = EncoderInfo(
        name=setup.pretrained.name if setup.pretrained else "",
        revision=setup.pretrained.revision if setup.pretrained else "",
        pooling=setup.pooling,
        shape=encoder_shape(setup.a, setup.b, vocabulary.embedding_matrix, vocabulary.tokenizer.get_vocab_size()),
        layer=setup.backbone.layer if setup.backbone else None,
        prefix=setup.prefix or None,
        vocabulary=vocabulary_info,
        dtype="fp32" if scan.in_fp32 else None,
        media=setup.media,
    )
    text = TextFormat(
        bos_id=vocabulary.bos_id,
        eos_id=vocabulary.eos_id,
        marker=MARKER if scan.has_thinking else None,
        max_source_tokens=setup.max_source_tokens,
        max_target_tokens=config.max_target_tokens or MAX_TARGET_TOKENS,
    )
    source_tokenizer = setup.vocabulary.tokenizer if setup.vocabulary and vocabulary_info else None
    tokenizers = Tokenizers(vocabulary.tokenizer, train_y_tokenizer(scan.solutions), source_tokenizer)

    features = config.features or ("ab" if info.shape.b.width else "a")
    record = EncoderRecord(info, text, tokenizers, config.out, job.trust_remote_code)
    encoder = open_encoder(record, Outputs(data_b=features == "ab"), device, setup.backbone)
    files = _serialize(tokenizers, vocabulary.embedding_matrix)
    return Recipe(encoder, features, _b_dtype(config.b_dtype, info), config.overlong == "drop", files)


def _copy_recipe(job: BuildJob, reference: Reference) -> Recipe:
    """Copy the recipe of `--like`. Only the storage types, the target limit and a missing marker may be new."""
    config, scan = job.config, job.scan
    _check_flags_agree(job, reference)
    info = reference.encoder_to_record(job.trust_remote_code)
    text = replace(reference.text, max_target_tokens=config.max_target_tokens or reference.text.max_target_tokens)
    if scan.has_thinking and not text.marker:
        text = replace(text, marker=MARKER)
    tokenizers = reference.tokenizers
    if not reference.has_y_tokenizer:
        tokenizers = Tokenizers(tokenizers.main, train_y_tokenizer(scan.solutions), tokenizers.source)

    features = config.features or reference.features
    record = EncoderRecord(info, text, tokenizers, reference.folder, job.trust_remote_code)
    ENCODERS[info.kind].check_accepts(info, scan.stats, reference.name)
    encoder = _load_encoder(record, features)
    files = _serialize(tokenizers, reference.embedding_matrix(job.trust_remote_code))
    return Recipe(
        encoder, features, _b_dtype(config.b_dtype or reference.b_dtype, info), config.overlong == "drop", files
    )


def _check_flags_agree(job: BuildJob, reference: Reference) -> None:
    """Refuse a flag that contradicts what `--like` has."""
    info = reference.encoder
    reference_values = {
        "encoder": info.name or info.vocabulary_name,
        "vocabulary": info.vocabulary_name,
        "pooling": info.pooling,
        "layer": info.layer,
        "prefix": info.prefix,
        "max_source_tokens": reference.text.max_source_tokens,
    }
    for flag, value in reference_values.items():
        given = getattr(job.config, flag)
        if given is not None and given != value:
            raise SemdecError(f"--{flag} is {given}, but --like {reference.name} has {value}.", f"Leave out --{flag}.")
    if job.config.language:
        raise SemdecError(f"--like {reference.name} brings its tokenizer, with its language.", "Leave out --language.")


def _load_encoder(record: EncoderRecord, features: StoredFeatures) -> Encoder:
    encoder = open_encoder(record, Outputs(data_b=features == "ab"), local_device())
    encoder.load()
    return encoder


def _b_dtype(requested: BDtype | None, info: EncoderInfo) -> BDtype:
    if requested == "fp16" and info.dtype == "fp32":
        raise SemdecError("fp16 would lose the differences between these features.", "Leave out --b_dtype.")
    return requested or info.dtype or "fp16"


def _serialize(tokenizers: Tokenizers, embedding_matrix: Tensor) -> dict[str, bytes]:
    return tokenizers.files() | {EMBEDDING_FILE: save({"table": embedding_matrix.detach().contiguous()})}


def _log_loading(job: BuildJob) -> None:
    stats = job.scan.stats
    log.info(f"Read {stats.rows:,} rows. Loading the {'vocabulary' if stats.features else 'encoder'}.")
