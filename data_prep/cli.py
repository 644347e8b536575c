"""The `semdec-prep` command."""

import json
from collections.abc import Sequence

from data_prep.checks import check_stored_targets, check_whole
from data_prep.config import BuildConfig
from data_prep.report import describe, describe_sample, render, render_details
from semdec.cli import console
from semdec.cli.parser import Parser
from semdec.errors import SemdecError, quoted
from semdec.settings.flags import from_values


def build(parser: Parser, args: list[str]) -> None:
    """Tokenize and encode rows of problems and solutions, and write them as shards."""
    parser.add_argument(
        "sources",
        nargs="+",
        help="JSONL, JSON, CSV, TSV, Parquet or .txt files, folders of them, line-aligned files as PROBLEMS+SOLUTIONS, "
        "folders of recordings or pictures, vectors as MATRIX.npy+TEXTS, - for standard input, "
        "or data sets as OWNER/NAME[[:CONFIG]:SPLIT].",
    )
    parser.add_settings(BuildConfig)
    parser.add_trust_flag()
    values = parser.parse(args)
    config, sources, trusts = from_values(BuildConfig, values), values["sources"], values["trust_remote_code"]
    if "--val" in args and len(sources) > 1 and set(args[args.index("--val") + 2 :][:1]) & set(sources):
        raise SemdecError(
            "several files follow --val, which takes one source: the others would be trained on.",
            "Put the training sources first, and a --val glob in quotes.",
        )

    from data_prep.build import build

    if facts := build(sources, config, trusts):
        trust = " --trust_remote_code" if trusts and facts["features"] == "none" else ""
        print(f"{render(facts)}\n\nNext: semdec train --data {quoted(config.out)}{trust}")


def inspect(parser: Parser, args: list[str]) -> None:
    """Show what a shard set holds."""
    parser.add_argument("folder", help="The shard set.")
    parser.add_switch("json", "Print one JSON object.")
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
