"""`make bench` prints its results as Markdown tables. docs/performance.md describes the method."""

import argparse
import os
import tempfile
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.measure import DEVICE, hardware
from benchmarks.workload import SIZES

# Each suite is a module. The first line of its docstring is the title of its table, and its `report(size, folder)`
# yields the table's lines as dicts from column heading to value.
SUITES = ["step", "preset", "generation", "operations", "padding", "loader", "ranks", "costs"]
ON_REQUEST = ["network", "store", "prep", "encoding"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"By default {', '.join(SUITES)}. Also: {', '.join(ON_REQUEST)}.")
    parser.add_argument("--size", choices=SIZES, default="full")
    args = parser.parse_args()
    if unknown := set(args.suites) - {*SUITES, *ON_REQUEST}:
        parser.error(f"no such suite: {', '.join(unknown)}")
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled", "DS_ACCELERATOR": DEVICE.type}

    print(f"{hardware()}; torch {torch.__version__}; {args.size} size")
    with tempfile.TemporaryDirectory() as folder:
        for suite in args.suites or SUITES:
            module = import_module(f"benchmarks.{suite}")
            print(f"\n## {module.__doc__.splitlines()[0]}\n")
            for i, line in enumerate(module.report(SIZES[args.size], Path(folder))):
                if i == 0:
                    print("| " + " | ".join(line) + " |\n" + "|---" * len(line) + "|")
                print("| " + " | ".join(map(str, line.values())) + " |", flush=True)


if __name__ == "__main__":
    main()
