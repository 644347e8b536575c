"""Checking that a shard set's token ids and features mean the same as those of another set, or of a model."""

from semdec.frozen.tokens import Tokenizers
from semdec.shards.manifest import EncoderInfo, Manifest, TextFormat
from semdec.shards.storage import PathOrUrl


def find_incompatibilities(
    encoder: EncoderInfo, text: TextFormat, tokenizers: Tokenizers, aligns: bool, data: PathOrUrl, manifest: Manifest
) -> list[str]:
    """Name each way in which the shard set `data` does not suit a model, for an error message.

    The model is given by its `encoder`, `text` and `tokenizers`, and `has_aligner` says whether it has a Y-Encoder.
    """
    other = manifest.encoder
    other_tokenizers = Tokenizers.of_shards(data, manifest)
    same_revision = other.revision == encoder.revision
    same_vocabulary = _vocabulary_revision(other) == _vocabulary_revision(encoder)
    # Precomputed features have no revision, so only their widths and scales can tell them apart.
    both_precomputed = bool(encoder.precomputed_widths and other.precomputed_widths)
    checks = {
        "another encoder": not same_revision,
        "features of other widths": both_precomputed and other.precomputed_widths != encoder.precomputed_widths,
        "features of another scale": both_precomputed and not encoder.has_similar_rms(other.shape.a, other.shape.b),
        "another --vocabulary": not same_vocabulary,
        "another way to copy": same_vocabulary and other.retokenizes != encoder.retokenizes,
        "another way to prepare its files": same_revision and other.media != encoder.media,
        "another --pooling": other.pooling != encoder.pooling,
        "another --layer": other.b_layers != encoder.b_layers or other.pooled_layer != encoder.pooled_layer,
        "another --prefix": other.prefix != encoder.prefix,
        "another tokenizer": other_tokenizers.main.get_vocab() != tokenizers.main.get_vocab(),
        "another BPE for the Y-Encoder": aligns and other_tokenizers.y.get_vocab() != tokenizers.y.get_vocab(),
        "a larger --max_target_tokens": manifest.text.max_target_tokens > text.max_target_tokens,
    }
    return [name for name, differs in checks.items() if differs]


def _vocabulary_revision(encoder: EncoderInfo) -> str | None:
    return encoder.vocabulary.revision if encoder.vocabulary else None
