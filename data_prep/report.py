"""Describing a shard set, after a build and on `inspect`."""

from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np

from semdec.errors import SemdecError, counted
from semdec.frozen.tokens import Tokenizers
from semdec.shards.manifest import SPLITS, Manifest
from semdec.shards.split import Split
from semdec.shards.storage import Location

_BAR = 40
_RARE_COUNTS = {
    "tool_answers": ("tool calls", "{:,} of the skipped rows answer with a tool call"),
    "tool_history": ("tool history", "{:,} conversations lost the tool calls of earlier turns, and keep the results"),
    "more_references": ("references", "{:,} rows are further solutions from a list"),
    "long_clips": ("long clips", "{:,} of the dropped rows have a clip that is past the encoder's limit"),
    "held_out": ("held out", "{:,} rows are left out, because the --like set validates on them"),
    "unwritable": ("unwritable", "{:,} training rows are left out: the vocabulary has no token for a part of each"),
    "in_both_splits": ("overlap", "{:,} validation rows have a problem that is also trained on"),
}


def describe(folder: str) -> dict[str, Any]:
    manifest = Manifest.read(folder)
    facts = {"format_version": manifest.format_version, **asdict(manifest)}
    del facts["shards"], facts["checksums"]
    splits = {name: Split(folder, manifest, name) for name in SPLITS}
    bins = {ids: Counter[int]() for ids in ("source", "target")}
    facts["splits"] = {name: _describe_split(split, bins) for name, split in splits.items()}
    facts["lengths"] = {ids: {2**p: found[p] for p in range(min(found), max(found) + 1)} for ids, found in bins.items()}
    facts["bytes"] = sum(Location(folder).sizes().values())
    return facts


def _describe_split(split: Split, bins: dict[str, Counter[int]]) -> dict[str, int]:
    """It also counts, into `bins`, the samples whose length is up to each power of two and over the one before."""
    tokens = {f"{ids}_tokens": 0 for ids in bins}
    for index in split.indexes():
        for ids, found in bins.items():
            tokens[f"{ids}_tokens"] += int(index[ids].sum())
            found += Counter(dict(enumerate(np.bincount(np.frexp(index[ids] - 1)[1]).tolist())))
    return {"samples": len(split), "shards": len(split.tars), **tokens}


def describe_sample(folder: str, number: int) -> dict[str, Any]:
    """A training sample's ids as text, control tokens and all. A set with no training split gives a validation one."""
    manifest = Manifest.read(folder)
    name = "train" if manifest.shards["train"] else "val"
    split, tokenizers = Split(folder, manifest, name), Tokenizers.of_shards(folder, manifest)
    if not 0 <= number < len(split):
        raise SemdecError(f"the {name} split has no sample {number}.", f"Pass a --sample from 0 to {len(split) - 1}.")
    (sample,) = split.read(np.array([number]))
    readers = {"source": tokenizers.source or tokenizers.main, "target": tokenizers.main, "y": tokenizers.y}
    texts = {ids: reader.decode(getattr(sample, ids).tolist(), False) for ids, reader in readers.items()}
    if not manifest.encoder.reads_text:
        texts["source"] = sample.file
    return {"split": name, "number": number, **texts}


def render(facts: dict[str, Any]) -> str:
    encoder, text, counts = facts["encoder"], facts["text"], facts["counts"]
    shape = encoder["shape"]
    features = {
        "ab": f"stored in {facts['b_dtype']}",
        "a": f"stored in {encoder['dtype'] or 'fp16'}",
        "none": "computed in training",
    }
    layer = "" if encoder["layer"] is None else f" from layer {encoder['layer']}"
    unit = {"audio": "frame", "image": "patch"}[encoder["media"]["kind"]] if encoder["media"] else "token"
    b = "" if facts["features"] == "a" else f", B {shape['b']['width']} per {unit}{layer}"
    lines = {
        "rows": f"{counts['kept']:,} kept, {counts['skipped']:,} skipped (no problem or no solution), "
        f"{counts['cut']:,} cut, {counts['dropped']:,} dropped (too long)",
        **{name: line.format(counts[key]) for key, (name, line) in _RARE_COUNTS.items() if counts.get(key)},
        "repeated": f"{counts['repeated']:,} rows repeat an earlier one, and are not removed",
        "cut": f"{counts['cut_source']:,} problems at {text['max_source_tokens']:,} tokens, "
        f"{counts['cut_target']:,} targets at {text['max_target_tokens']:,}; "
        f"the Y-Encoder reads only the start of {counts['cut_y']:,} solutions",
        **{
            name: f"{split['samples']:,} samples, {split['source_tokens']:,} source and {split['target_tokens']:,} "
            f"target tokens, {counted(split['shards'], 'shard')}"
            for name, split in facts["splits"].items()
        },
        "encoder": _pinned(encoder) if encoder["name"] else "none: the features are your own",
        **({"vocabulary": _pinned(encoder["vocabulary"])} if encoder["vocabulary"] else {}),
        **({"prefix": repr(encoder["prefix"])} if encoder["prefix"] else {}),
        **({"kept": ", ".join(map(repr, facts["kept"]))} if facts["kept"] else {}),
        "features": f"{features[facts['features']]}: A {shape['a']['width']}{b}, "
        f"table {shape['table_rows']:,} x {shape['table']['width']}",
        "size": f"{facts['bytes'] / 2**20:,.1f} MiB on disk",
        "fingerprint": facts["fingerprint"],
    }
    if not counts["cut"] + counts["cut_y"]:
        del lines["cut"]
    if not counts["repeated"]:
        del lines["repeated"]
    return "\n".join(f"{name:<13}{line}" for name, line in lines.items())


def _pinned(model: dict[str, Any]) -> str:
    return f"{model['name']} at {model['revision'][:12]}"


def render_details(facts: dict[str, Any]) -> str:
    lines, sample = [], facts["sample"]
    for ids, histogram in facts["lengths"].items():
        lines.append(f"{ids} tokens")
        for top, count in histogram.items():
            bar = "#" * -(-_BAR * count // max(histogram.values()))
            lines.append(f"  {top // 2 + 1:>6} to {top:<6} {count:>11,} {bar}")
    lines.append(f"\n{sample['split']} sample {sample['number']}, as the models see it")
    labels = {"source": "encoder", "target": "decoder", "y": "Y-Encoder"}
    # Quoted, so that line breaks show and escape codes stay text.
    return "\n".join([*lines, *(f"  {label:<11}{sample[ids]!r}" for ids, label in labels.items() if sample[ids])])
