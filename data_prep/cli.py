"""The `semdec-prep` command, which builds, inspects and verifies shard sets."""

import json
from collections.abc import Sequence

from data_prep.checks import verify_shard_set, warn_if_shards_lossy
from data_prep.config import BuildConfig
from data_prep.report import describe, describe_sample, render, render_details
from semdec.cli import console
from semdec.cli.parser import Parser
from semdec.errors import SemdecError, shell_quote
from semdec.settings.flags import from_flags


def build(parser: Parser, args: list[str]) -> None:
    """Tokenize and encode rows of problems and solutions, and write them as shards."""
    parser.add_argument(
        "sources",
        nargs="+",
        help="The data to read: JSONL, JSON, CSV, TSV, Parquet or .txt files, folders of them, "
        "line-aligned files as PROBLEMS+SOLUTIONS, corpora of recordings or pictures, WebDataset tars, "
        "vectors as MATRIX.npy+TEXTS, - for standard input, or data sets as OWNER/NAME[[:CONFIG]:SPLIT].",
    )
    parser.add_settings(BuildConfig)
    parser.add_trust_flag()
    values = parser.parse(args)
    config = from_flags(BuildConfig, values)
    data_sources = values["sources"]
    trust_remote_code = values["trust_remote_code"]
    _check_single_val_source(args, data_sources)

    from data_prep.build import build

    description = build(data_sources, config, trust_remote_code)
    if description:  # there is none while other workers are still building
        next_command = f"semdec train --data {shell_quote(config.out)}"
        if trust_remote_code and description["features"] == "none":  # training will run the encoder
            next_command += " --trust_remote_code"
        print(f"{render(description)}\n\nNext: {next_command}")


def _check_single_val_source(args: list[str], data_sources: list[str]) -> None:
    """Refuse `--val a b`, which is what a shell makes of an unquoted glob. `b` would become training data."""
    if "--val" not in args or len(data_sources) == 1:
        return
    after_value = args.index("--val") + 2
    if after_value < len(args) and args[after_value] in data_sources:
        raise SemdecError(
            "several files follow --val, which takes one source: the others would be trained on.",
            "Put the training sources first, and a --val glob in quotes.",
        )


def inspect(parser: Parser, args: list[str]) -> None:
    """Show what a shard set holds."""
    parser.add_argument("folder", help="The shard set.")
    parser.add_switch("json", "Print one JSON object.")
    parser.add_argument("--sample", type=int, default=0, help="The index of the sample to show.")
    values = parser.parse(args)
    folder = values["folder"]
    description = describe(folder) | {"sample": describe_sample(folder, values["sample"])}
    warn_if_shards_lossy(folder)
    if values["json"]:
        print(json.dumps(description))
    else:
        print(f"{render(description)}\n\n{render_details(description)}")


def verify(parser: Parser, args: list[str]) -> None:
    """Read a whole shard set and check it for damage."""
    parser.add_argument("folder", help="The shard set.")
    folder = parser.parse(args)["folder"]
    print(f"{folder} is whole: {verify_shard_set(folder):,} samples.")


COMMANDS = {"build": build, "inspect": inspect, "verify": verify}


def main(argv: Sequence[str] | None = None) -> None:
    console.run("semdec-prep", COMMANDS, argv)
