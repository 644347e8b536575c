"""The description of a shard set that a build and `semdec-prep inspect` print."""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from semdec.errors import SemdecError, pluralize
from semdec.frozen.tokens import Tokenizers
from semdec.settings.layers import layer_choice
from semdec.shards.manifest import SPLITS, Manifest
from semdec.shards.split import Split
from semdec.shards.storage import Location

_BAR_WIDTH = 40
_MEASURED_ARRAYS = "source", "target"
_B_UNITS = {"audio": "frame", "image": "patch"}
_OPTIONAL_COUNTS = {
    "tool_answers": ("tool calls", "{:,} of the skipped rows answer with a tool call"),
    "tool_history": ("tool history", "{:,} conversations lost the tool calls of earlier turns, and keep the results"),
    "no_text": ("empty texts", "{:,} of the skipped rows have a file and no text. --keep_empty keeps them"),
    "no_file": ("no file", "{:,} of the skipped rows have a text whose recording or picture is missing"),
    "other_splits": ("other splits", "{:,} rows are left out, because the corpus holds them out"),
    "more_references": ("references", "{:,} rows are further solutions from a list"),
    "long_clips": ("long clips", "{:,} of the dropped rows have a clip that is past the encoder's limit"),
    "held_out": ("held out", "{:,} rows are left out, because the --like set validates on them"),
    "unwritable": ("unwritable", "{:,} training rows are left out: the vocabulary has no token for a part of each"),
    "in_both_splits": ("overlap", "{:,} validation rows have a problem that is also trained on"),
    "repeated": ("repeated", "{:,} rows repeat an earlier one, and are not removed"),
}
"""The label and the text of each count that is shown only if it is not 0."""


def describe(folder: str) -> dict[str, Any]:
    """Return a set's settings, counts, length histograms and size, as `inspect --json` prints them."""
    manifest = Manifest.read(folder)
    description = {"format_version": manifest.format_version, **asdict(manifest)}
    del description["shards"], description["checksums"]

    histograms = {name: Counter[int]() for name in _MEASURED_ARRAYS}
    description["splits"] = {name: _measure_split(Split(folder, manifest, name), histograms) for name in SPLITS}
    description["lengths"] = {
        name: {2**exponent: histogram[exponent] for exponent in range(min(histogram), max(histogram) + 1)}
        for name, histogram in histograms.items()
    }
    description["bytes"] = sum(Location(folder).file_sizes().values())
    return description


def _measure_split(split: Split, histograms: dict[str, Counter[int]]) -> dict[str, int]:
    """Count a split's samples and tokens, and add each length to its histogram under ceil(log2(length))."""
    tokens = {f"{name}_tokens": 0 for name in histograms}
    for index in split.indexes():
        for name, histogram in histograms.items():
            tokens[f"{name}_tokens"] += int(index[name].sum())
            _, exponents = np.frexp(index[name] - 1)
            histogram += Counter(dict(enumerate(np.bincount(exponents).tolist())))
    return {"samples": len(split), "shards": len(split.tars), **tokens}


def describe_sample(folder: str, number: int) -> dict[str, Any]:
    """Decode one sample's ids, with their control tokens. It is a training sample, if the set has any."""
    manifest = Manifest.read(folder)
    split_name = "train" if manifest.shards["train"] else "val"
    split = Split(folder, manifest, split_name)
    if not 0 <= number < len(split):
        raise SemdecError(
            f"the {split_name} split has no sample {number}.", f"Pass a --sample from 0 to {len(split) - 1}."
        )
    (sample,) = split.read(np.array([number]))
    tokenizers = Tokenizers.of_shards(folder, manifest)
    source = sample.file
    if manifest.encoder.has_token_ids:
        source = (tokenizers.source or tokenizers.main).decode(sample.source.tolist(), False)
    return {
        "split": split_name,
        "number": number,
        "source": source,
        "target": tokenizers.main.decode(sample.target.tolist(), False),
        "y": tokenizers.y.decode(sample.y.tolist(), False),
    }


def render(description: dict[str, Any]) -> str:
    """Format the result of `describe` as a summary with one labelled line for each topic."""
    encoder = description["encoder"]
    lines = _count_lines(description["counts"], description["text"])
    for name, split in description["splits"].items():
        lines[name] = (
            f"{split['samples']:,} samples, {split['source_tokens']:,} source and {split['target_tokens']:,} "
            f"target tokens, {pluralize(split['shards'], 'shard')}"
        )
    lines["encoder"] = _name_and_revision(encoder) if encoder["name"] else "none: the features are your own"
    if encoder["vocabulary"]:
        lines["vocabulary"] = _name_and_revision(encoder["vocabulary"])
    if encoder["prefix"]:
        lines["prefix"] = repr(encoder["prefix"])
    if description["kept"]:
        lines["kept"] = ", ".join(map(repr, description["kept"]))
    lines["features"] = _features_line(description)
    lines["size"] = f"{description['bytes'] / 2**20:,.1f} MiB on disk"
    lines["fingerprint"] = description["fingerprint"]
    return "\n".join(f"{label:<13}{line}" for label, line in lines.items())


def render_details(description: dict[str, Any]) -> str:
    """Format the length histograms, and the sample that `describe_sample` has added under "sample"."""
    lines = []
    for name, histogram in description["lengths"].items():
        lines.append(f"{name} tokens")
        for upper_bound, count in histogram.items():
            bar = "#" * math.ceil(_BAR_WIDTH * count / max(histogram.values()))
            lines.append(f"  {upper_bound // 2 + 1:>6} to {upper_bound:<6} {count:>11,} {bar}")
    sample = description["sample"]
    lines.append(f"\n{sample['split']} sample {sample['number']}, as the models see it")
    for name, label in {"source": "encoder", "target": "decoder", "y": "Y-Encoder"}.items():
        if sample[name]:
            lines.append(f"  {label:<11}{sample[name]!r}")  # quoted, so that line breaks and escape codes show as text
    return "\n".join(lines)


def _count_lines(counts: dict[str, int], text: dict[str, Any]) -> dict[str, str]:
    lines = {
        "rows": f"{counts['kept']:,} kept, {counts['skipped']:,} skipped (no problem or no solution), "
        f"{counts['cut']:,} cut, {counts['dropped']:,} dropped (too long)"
    }
    for key, (label, template) in _OPTIONAL_COUNTS.items():
        if counts.get(key):
            lines[label] = template.format(counts[key])
    if counts["cut"] or counts["cut_y"]:
        lines["cut"] = (
            f"{counts['cut_source']:,} problems at {text['max_source_tokens']:,} tokens, "
            f"{counts['cut_target']:,} targets at {text['max_target_tokens']:,}; "
            f"the Y-Encoder reads only the start of {counts['cut_y']:,} solutions"
        )
    return lines


def _features_line(description: dict[str, Any]) -> str:
    encoder, features = description["encoder"], description["features"]
    shape = encoder["shape"]
    storage = {
        "ab": f"stored in {description['b_dtype']}",
        "a": f"stored in {encoder['dtype'] or 'fp16'}",
        "none": "computed in training",
    }
    parts = [f"A {shape['a']['width']}"]
    if features != "a":
        parts.append(f"B {shape['b']['width']} per {_b_unit(encoder['media'])}{_b_layers(encoder)}")
    parts.append(f"table {shape['table_rows']:,} x {shape['table']['width']}")
    return f"{storage[features]}: {', '.join(parts)}"


def _b_unit(media: dict[str, Any] | None) -> str:
    """Name what one vector of Data B stands for."""
    if not media:
        return "token"
    if media["grid"]:
        return f"cell of a grid of {media['grid']}"
    return "column" if media["columns"] else _B_UNITS[media["kind"]]


def _b_layers(encoder: dict[str, Any]) -> str:
    if encoder["layers"]:
        return f" from layers {layer_choice(encoder['layers']['numbers'])}"
    return "" if encoder["layer"] is None else f" from layer {encoder['layer']}"


def _name_and_revision(model: dict[str, Any]) -> str:
    return f"{model['name']} at {model['revision'][:12]}"
