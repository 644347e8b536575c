"""`make bench`: prints its figures as Markdown tables. docs/performance.md describes the method."""

import argparse
import os
import tempfile
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.measure import DEVICE, hardware
from benchmarks.workload import SIZES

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
            for number, row in enumerate(module.rows(SIZES[args.size], Path(folder))):
                if not number:
                    print("| " + " | ".join(row) + " |\n" + "|---" * len(row) + "|")
                print("| " + " | ".join(map(str, row.values())) + " |", flush=True)


if __name__ == "__main__":
    main()
