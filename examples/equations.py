"""MAWPS and ASDiv-A: a word problem in, a prefix equation over its numbers out.

    python examples/equations.py split DIR SVAMP/data/cv_mawps SVAMP/data/cv_asdiv-a   # fold 0 is the test set
    python examples/equations.py score MODEL FILE...                                   # how often the value is right

SVAMP is a clone of github.com/arkilpatel/SVAMP. In a row's `problem` and `solution`, number0, number1, ... stand for
its `numbers`. It has an `answer` and a `fold`.
"""

import csv
import json
import math
import operator
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zlib import crc32

import semdec

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def read(path: Path) -> list[dict[str, Any]]:
    """A JSONL file of rows, or a folder of five folds, each with the rows that it holds out."""
    if path.is_dir():
        folds = ((path / f"fold{fold}/dev.csv").read_text(encoding="utf-8").splitlines() for fold in range(5))
        return [as_row(record, fold) for fold, lines in enumerate(folds) for record in csv.DictReader(lines)]
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]


def as_row(record: dict[str, str], fold: int) -> dict[str, Any]:
    texts = {"problem": record["Question"], "solution": record["Equation"]}
    numbers = [float(number) for number in record["Numbers"].split()]
    return texts | {"numbers": numbers, "answer": float(record["Answer"]), "fold": fold}


def split(folder: Path, files: list[Path]) -> None:
    """NAME-test.jsonl is a file's fold 0, NAME-val.jsonl a tenth of the rest, and NAME-train.jsonl what is left.

    NAME-test-unseen.jsonl is fold 0 without the problems that another fold of any file repeats.
    """
    folder.mkdir(parents=True, exist_ok=True)
    seen = {row["problem"] for file in files for row in read(file) if row["fold"] != 0}
    for file in files:
        rows = read(file)
        places = [
            "test" if row["fold"] == 0 else "train" if crc32(row["problem"].encode()) % 10 else "val" for row in rows
        ]
        parts = {
            name: [row for row, place in zip(rows, places, strict=True) if place == name]
            for name in ("train", "val", "test")
        }
        parts["test-unseen"] = [row for row in parts["test"] if row["problem"] not in seen]
        for name, part in parts.items():
            lines = "".join(json.dumps(row) + "\n" for row in part)
            (folder / f"{file.stem.removeprefix('cv_')}-{name}.jsonl").write_text(lines)


def value(equation: str, numbers: list[float]) -> float:
    """NaN if it is not one whole equation over these numbers."""

    def term(words: Iterator[str]) -> float:
        word = next(words)
        if word in OPERATORS:
            return OPERATORS[word](term(words), term(words))
        return numbers[int(word.removeprefix("number"))] if word.startswith("number") else float(word)

    words = iter(equation.split())
    try:
        result = term(words)
    except (StopIteration, IndexError, ValueError, ZeroDivisionError, RecursionError):
        return math.nan
    return result if next(words, None) is None else math.nan


def score(run: Path, files: list[Path]) -> None:
    """An answer is the best of five beams that has a value."""
    model = semdec.load(run)
    for file in files:
        rows, right = read(file), 0
        answers = model.generate([row["problem"] for row in rows], beams=5, num_answers=5, max_new_tokens=48)
        for at, row in enumerate(rows):
            values = (value(answer.solution, row["numbers"]) for answer in answers[5 * at : 5 * at + 5])
            found = next((number for number in values if not math.isnan(number)), math.nan)
            right += math.isclose(found, row["answer"], abs_tol=0.01)
        print(f"{file}: {right} of {len(rows)} ({right / len(rows):.1%})")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["split" | "score" as command, place, *names] if names:
            {"split": split, "score": score}[command](Path(place), [Path(name) for name in names])
        case _:
            sys.exit(__doc__)
