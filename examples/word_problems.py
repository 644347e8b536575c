"""Write the demo's word problems, and score a model on them.

    python examples/word_problems.py write DIR        # train.jsonl, val.jsonl and test.jsonl
    python examples/word_problems.py score DIR RUN    # answers to the test problems, and their exact match

No test problem is in the training set, but each of its names, objects and calculations is.
"""

import json
import random
import sys
from itertools import product
from pathlib import Path

from tokenizers import Tokenizer

import semdec

NAMES = ["Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Iris", "Jack", "Kate", "Leo"]
THINGS = ["apples", "books", "coins", "eggs", "flowers", "pens", "shells", "stamps"]
ROWS = {"test": 256, "val": 64, "train": 4000}


def word_problems(name: str, things: str, a: int, b: int) -> list[tuple[str, str, str]]:
    """Return an addition, a subtraction and a multiplication, each as (problem, thinking, solution)."""
    return [
        (
            f"{name} has {a} {things} and finds {b} more. How many {things} does {name} have now?",
            f"{a} + {b} = {a + b}",
            f"{name} has {a + b} {things}.",
        ),
        (
            f"{name} has {a + b} {things} and gives {b} away. How many {things} are left?",
            f"{a + b} - {b} = {a}",
            f"{name} has {a} {things} left.",
        ),
        (
            f"{name} fills {a} boxes with {b} {things} each. How many {things} is that in all?",
            f"{a} * {b} = {a * b}",
            f"{name} packs {a * b} {things}.",
        ),
    ]


def write(folder: Path) -> None:
    rows = [row for parts in product(NAMES, THINGS, range(2, 10), range(2, 10)) for row in word_problems(*parts)]
    random.Random(0).shuffle(rows)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in ROWS.items():
        records = (dict(zip(("problem", "thinking", "solution"), rows.pop(), strict=True)) for _ in range(count))
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def score(folder: Path, run: Path) -> None:
    rows = [json.loads(line) for line in (folder / "test.jsonl").read_text().splitlines()]
    answers = semdec.load(run).generate([row["problem"] for row in rows])
    tokenizer = Tokenizer.from_file(str(run / "model" / "tokenizer.json"))

    def as_decoded(text: str) -> str:
        """Return the text as the model would generate it. MiniLM's tokenizer has no capital letters."""
        return tokenizer.decode(tokenizer.encode(text).ids)

    exact = 0
    for number, (row, answer) in enumerate(zip(rows, answers, strict=True)):
        exact += (answer.thinking, answer.solution) == (as_decoded(row["thinking"]), as_decoded(row["solution"]))
        if number < 6:
            print(f"{row['problem']}\n    {answer.thinking}\n    {answer.solution}")
    print(f"\nExact match, thinking and solution, on unseen problems: {exact}/{len(rows)} ({exact / len(rows):.1%})")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", folder]:
            write(Path(folder))
        case ["score", folder, run]:
            score(Path(folder), Path(run))
        case _:
            sys.exit(__doc__)
