"""Prepare and score MAWPS and ASDiv-A, which map a word problem to a prefix equation over its numbers.

    python examples/equations.py split DIR SVAMP/data/cv_mawps SVAMP/data/cv_asdiv-a   # fold 0 is the test set
    python examples/equations.py score MODEL FILE...                                   # how often the value is right

SVAMP is a clone of github.com/arkilpatel/SVAMP. In a row's `problem` and `solution`, number0, number1, ... stand for
its `numbers`. A row also has an `answer` and a `fold`.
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
    """Read the rows of a JSONL file, or the held-out rows of each of a folder's five folds."""
    if path.is_dir():
        folds = ((path / f"fold{fold}/dev.csv").read_text(encoding="utf-8").splitlines() for fold in range(5))
        return [as_row(record, fold) for fold, lines in enumerate(folds) for record in csv.DictReader(lines)]
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]


def as_row(record: dict[str, str], fold: int) -> dict[str, Any]:
    texts = {"problem": record["Question"], "solution": record["Equation"]}
    numbers = [float(number) for number in record["Numbers"].split()]
    return texts | {"numbers": numbers, "answer": float(record["Answer"]), "fold": fold}


def split_name(row: dict[str, Any]) -> str:
    if row["fold"] == 0:
        return "test"
    return "val" if crc32(row["problem"].encode()) % 10 == 0 else "train"


def split(folder: Path, files: list[Path]) -> None:
    """Split each file into NAME-test.jsonl (fold 0), NAME-val.jsonl (a tenth of the rest) and NAME-train.jsonl.

    NAME-test-unseen.jsonl is fold 0 without the problems that occur in another fold of any file.
    """
    folder.mkdir(parents=True, exist_ok=True)
    seen = {row["problem"] for file in files for row in read(file) if row["fold"] != 0}
    for file in files:
        parts: dict[str, list[dict[str, Any]]] = {"train": [], "val": [], "test": []}
        for row in read(file):
            parts[split_name(row)].append(row)
        parts["test-unseen"] = [row for row in parts["test"] if row["problem"] not in seen]
        for name, part in parts.items():
            lines = "".join(json.dumps(row) + "\n" for row in part)
            (folder / f"{file.stem.removeprefix('cv_')}-{name}.jsonl").write_text(lines)


def value(equation: str, numbers: list[float]) -> float:
    """Evaluate a prefix equation over the given numbers. Return NaN if it is malformed."""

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
    """Print each file's accuracy. The answer to a problem is the best of five beams that is a valid equation."""
    model = semdec.load(run)
    for file in files:
        rows = read(file)
        correct = 0
        answers = model.generate([row["problem"] for row in rows], beams=5, num_answers=5, max_new_tokens=48)
        for i, row in enumerate(rows):
            values = (value(answer.solution, row["numbers"]) for answer in answers[5 * i : 5 * i + 5])
            prediction = next((number for number in values if not math.isnan(number)), math.nan)
            correct += math.isclose(prediction, row["answer"], abs_tol=0.01)
        print(f"{file}: {correct} of {len(rows)} ({correct / len(rows):.1%})")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["split" | "score" as command, path, *names] if names:
            {"split": split, "score": score}[command](Path(path), [Path(name) for name in names])
        case _:
            sys.exit(__doc__)
