"""Whether a shard set's ids and features mean the same as those of another set, or of a model."""

from semdec.frozen.tokens import Tokenizers
from semdec.shards.manifest import EncoderInfo, Manifest, TextFormat
from semdec.shards.storage import PathOrUrl


def differences(
    encoder: EncoderInfo, text: TextFormat, tokenizers: Tokenizers, aligns: bool, data: PathOrUrl, manifest: Manifest
) -> list[str]:
    """What the set in `data` was built with that a model of the first four cannot take."""
    other, theirs = manifest.encoder, Tokenizers.of_shards(data, manifest)
    vocabularies = {info.vocabulary and info.vocabulary.revision for info in (encoder, other)}
    are_own = encoder.is_own and other.is_own
    checks = {
        "another encoder": other.revision != encoder.revision,
        "features of other widths": are_own and other.own_widths != encoder.own_widths,
        "features of another scale": are_own and not encoder.shape.is_near(other.shape.a, other.shape.b),
        "another --vocabulary": len(vocabularies) > 1,
        "another way to copy": len(vocabularies) == 1 and other.spells != encoder.spells,
        "another way to prepare its files": other.revision == encoder.revision and other.media != encoder.media,
        "another --pooling": other.pooling != encoder.pooling,
        "another --layer": other.layer != encoder.layer,
        "another --prefix": other.prefix != encoder.prefix,
        "another tokenizer": theirs.main.get_vocab() != tokenizers.main.get_vocab(),
        "another BPE for the Y-Encoder": aligns and theirs.y.get_vocab() != tokenizers.y.get_vocab(),
        "a larger --max_target_tokens": manifest.text.max_target_tokens > text.max_target_tokens,
    }
    return [name for name, differs in checks.items() if differs]
