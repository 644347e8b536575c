"""Describing a shard set, after a build and on `inspect`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from semdec.data.manifest import FORMAT_VERSION, SPLITS, Manifest
from semdec.data.shards import Split


def describe(folder: Path) -> dict[str, Any]:
    manifest = Manifest.read(folder)
    facts = {"format_version": FORMAT_VERSION, **asdict(manifest)}
    del facts["shards"]
    facts["splits"] = {name: _describe_split(Split(folder, manifest, name)) for name in SPLITS}
    facts["bytes"] = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return facts


def _describe_split(split: Split) -> dict[str, int]:
    tokens = {f"{ids}_tokens": sum(int(index[ids].sum()) for index in split.indexes) for ids in ("source", "target")}
    return {"samples": len(split), "shards": len(split.tars), **tokens}


def render(facts: dict[str, Any]) -> str:
    encoder, text, counts = facts["encoder"], facts["text"], facts["counts"]
    shape = encoder["shape"]
    lines = {
        "rows": f"{counts['kept']:,} kept, {counts['skipped']:,} skipped (no problem or no solution), "
        f"{counts['cut']:,} cut",
        "cut": f"{counts['cut_source']:,} problems at {text['max_source_tokens']:,} tokens, "
        f"{counts['cut_target']:,} targets at {text['max_target_tokens']:,}; "
        f"the Y-Encoder reads only the start of {counts['cut_y']:,} solutions",
        **{
            name: f"{split['samples']:,} samples, {split['source_tokens']:,} source and {split['target_tokens']:,} "
            f"target tokens, {split['shards']:,} shard{'s' * (split['shards'] != 1)}"
            for name, split in facts["splits"].items()
        },
        "encoder": f"{encoder['name']} at {encoder['revision'][:12]}",
        "features": f"{'stored' if facts['features'] == 'ab' else 'computed in training'}: A {shape['a']['width']}, "
        f"B {shape['b']['width']} per token, table {shape['table_rows']:,} x {shape['table']['width']}",
        "size": f"{facts['bytes'] / 2**20:,.1f} MiB on disk",
        "fingerprint": facts["fingerprint"],
    }
    if not counts["cut"] + counts["cut_y"]:
        del lines["cut"]
    return "\n".join(f"{name:<13}{line}" for name, line in lines.items())
