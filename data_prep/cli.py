"""The `semdec-prep` command."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from data_prep.checks import check_stored_targets, check_whole
from data_prep.config import BuildConfig
from data_prep.report import describe, describe_sample, render, render_details
from semdec import console
from semdec.console import Parser
from semdec.errors import SemdecError
from semdec.schema import from_flags


def build(parser: Parser, args: list[str]) -> None:
    """Tokenize and encode rows of problems and solutions, and write them as shards."""
    facts, flags = run_build(parser, args)
    if facts:
        trust = " --trust_remote_code" if flags["trust_remote_code"] and facts["features"] == "none" else ""
        print(render(facts))
        print(f"\nNext: semdec train --data {shlex.quote(flags['out'])}{trust}")


def run_build(parser: Parser, args: list[str]) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """The set's description if it is finished, and the flags."""
    parser.add_argument(
        "sources",
        nargs="+",
        help="JSONL, JSON, CSV, TSV, Parquet or .txt files, folders of them, line-aligned files as PROBLEMS+SOLUTIONS, "
        "vectors as MATRIX.npy+TEXTS, - for standard input, or data sets as OWNER/NAME[[:CONFIG]:SPLIT].",
    )
    parser.add_class_arguments(BuildConfig, skip={"overwrite", "columns"})
    parser.add_column_flags("problem", "thinking", "solution", "messages", "data_a", "data_b")
    parser.add_argument("--overwrite", action="store_true", help="Replace the shard set in --out.")
    parser.add_trust_flag()
    flags = parser.parse(args)
    config, sources = from_flags(BuildConfig, flags), flags["sources"]
    if "--val" in args and len(sources) > 1 and set(args[args.index("--val") + 2 :][:1]) & set(sources):
        raise SemdecError(
            "several files follow --val, which takes one source: the others would be trained on.",
            "Put the training sources first, and a --val glob in quotes.",
        )

    from data_prep.build import build

    return describe(config.out) if build(sources, config, flags["trust_remote_code"]) else None, flags


def inspect(parser: Parser, args: list[str]) -> None:
    """Show what a shard set holds."""
    parser.add_argument("folder", help="The shard set.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--sample", type=int, default=0, help="Which sample to show.")
    flags = parser.parse(args)
    facts = describe(flags["folder"]) | {"sample": describe_sample(flags["folder"], flags["sample"])}
    check_stored_targets(flags["folder"])
    print(json.dumps(facts) if flags["json"] else "\n\n".join(show(facts) for show in (render, render_details)))


def verify(parser: Parser, args: list[str]) -> None:
    """Read a whole shard set and check it for damage."""
    parser.add_argument("folder", help="The shard set.")
    folder = parser.parse(args)["folder"]
    print(f"{folder} is whole: {check_whole(folder):,} samples.")


COMMANDS = {"build": build, "inspect": inspect, "verify": verify}


def main(argv: Sequence[str] | None = None) -> None:
    console.run("semdec-prep", COMMANDS, argv)
