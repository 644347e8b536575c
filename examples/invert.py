"""Text from one vector, through semdec's public interface alone. docs/features.md has the commands and the scores.

python examples/invert.py invent TEXTS COUNT > MORE     # more sentences to train on, made from these
python examples/invert.py guess RUN TEXTS DIR           # DIR/rows.jsonl, from which a corrector learns
python examples/invert.py score RUN TEXTS [CORRECTOR]   # encode these, search for each vector's text, and score it
"""

import json
import random
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
import sacrebleu
import torch
import torch.nn.functional as F
from torch import Tensor

import semdec

FIRST_BEAMS, BEAMS, ROUNDS, STEP, DONORS = 32, 8, 4, 0.5, 16
FOUND = 0.9999  # a cosine that only the text itself reaches


def lines(file: str) -> list[str]:
    return [line for line in Path(file).read_text(encoding="utf-8").splitlines() if line.strip()]


def invent(texts: list[str], count: int) -> Iterator[str]:
    """Follow a sentence, and now and then go on from the same word in another.

    The encoder labels any text. With new ones, a decoder must read its vector, and cannot learn its rows by heart.
    """
    rng, sentences, sequels = random.Random(0), [text.split() for text in texts], defaultdict(list)
    for words in sentences:
        for at, word in enumerate(words):
            sequels[word].append(words[at + 1 :])
    for _ in range(count):
        written, rest = list[str](), rng.choice(sentences)
        while rest:
            written.append(rest[0])
            rest = rng.choice(sequels[rest[0]]) if len(written) < 16 and rng.random() < 0.25 else rest[1:]
        yield " ".join(written)


def mistakes(model: semdec.TrainedModel, vectors: Tensor, guesses: list[str]) -> tuple[list[Tensor], list[Tensor]]:
    """A corrector's features, after vec2text: the vector, the guess's vector, the way between them, and its tokens.

    Each row of Data B also has how far it points along that way, how long the way is, and its own position.
    """
    all_a, all_b = [], []
    for vector, guess, tokens in zip(vectors, *model.encode(guesses), strict=True):
        way, distance = F.normalize(vector - guess, dim=0), (1 - vector @ guess).clamp(min=0).sqrt()
        rows = torch.cat([torch.stack([vector, guess, way]), F.normalize(tokens)])
        along, angles = (rows @ way).clamp(-0.3, 0.3), torch.arange(len(rows))[:, None] * 1.6 ** -torch.arange(7.0)
        marks = 3 * along[:, None], distance.expand(len(rows), 1), 0.15 * angles.sin(), 0.15 * angles.cos()
        all_a.append(torch.cat([vector, way]))
        all_b.append(torch.cat([rows, *marks], 1))
    return all_a, all_b


def guess(run: str, texts: list[str], folder: Path) -> None:
    """The decoder knows these texts too well, so it gets their vectors with noise."""
    model, generator = semdec.load(run), torch.Generator().manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "rows.jsonl").open("w") as rows:
        for start in range(0, len(texts), 512):
            vectors = model.encode(texts[start : start + 512])[0]
            noisy = F.normalize(vectors + 0.025 * torch.randn(vectors.shape, generator=generator))
            guesses = [answer.solution or "a" for answer in model.decode(noisy, batch_size=256)]
            for number, (a, b) in enumerate(zip(*mistakes(model, vectors, guesses), strict=True), start):
                np.save(folder / f"{number}a.npy", a.half().numpy())
                np.save(folder / f"{number}b.npy", b.half().numpy())
                print(json.dumps({"a": f"{number}a.npy", "b": f"{number}b.npy", "solution": texts[number]}), file=rows)


class Search:
    """Guesses at each vector's text, which are judged by encoding them again."""

    def __init__(self, model: semdec.TrainedModel, vectors: Tensor) -> None:
        self.model, self.vectors = model, vectors
        self.guesses: list[dict[str, Tensor]] = [{} for _ in vectors]

    def nearest(self, row: int) -> list[str]:
        return sorted(self.guesses[row], key=lambda text: -float(self.guesses[row][text] @ self.vectors[row]))

    def misses(self) -> dict[int, Tensor]:
        """For each row that is not found yet, the way from its nearest guess to its vector."""
        best = {row: guesses[self.nearest(row)[0]] for row, guesses in enumerate(self.guesses)}
        return {row: self.vectors[row] - vector for row, vector in best.items() if vector @ self.vectors[row] < FOUND}

    def add(self, guesses: Iterable[tuple[int, str]]) -> None:
        new = sorted({(len(text), row, text) for row, text in guesses if text and text not in self.guesses[row]})
        for start in range(0, len(new), 1024):  # since `encode` also returns Data B
            some = new[start : start + 1024]
            for (_, row, text), vector in zip(some, self.model.encode([x[2] for x in some])[0], strict=True):
                self.guesses[row][text] = vector

    def decode(self, rows: list[int], aims: Tensor, beams: int) -> list[str]:
        """Adds all beams, and returns the likeliest of each row."""
        texts = [answer.solution for answer in self.model.decode(F.normalize(aims), beams=beams, num_answers=beams)]
        self.add((rows[at // beams], text) for at, text in enumerate(texts))
        return texts[::beams]

    def correct(self, corrector: semdec.TrainedModel) -> None:
        rows = [*self.misses()]
        features = mistakes(self.model, self.vectors[rows], [self.nearest(row)[0] for row in rows])
        answers = corrector.decode(*features, beams=BEAMS, num_answers=BEAMS)
        self.add((rows[at // BEAMS], answer.solution) for at, answer in enumerate(answers))

    def blend(self) -> None:
        self.add(blend for row in self.misses() for blend in self._blends(row))

    def _blends(self, row: int) -> Iterator[tuple[int, str]]:
        """The nearest guess, with one phrase from a runner-up."""
        words, *others = (text.split() for text in self.nearest(row)[:DONORS])
        for other in others:
            for _, start, end, other_start, other_end in SequenceMatcher(None, words, other).get_opcodes():
                yield row, " ".join(words[:start] + other[other_start:other_end] + words[end:])


def score(run: str, texts: list[str], corrector: str | None = None) -> None:
    model, rows = semdec.load(run), list(range(len(texts)))
    search = Search(model, model.encode(texts)[0])

    def report(stage: str, answers: list[str] | None = None) -> None:
        """In lower case, and with the spaces that MiniLM's tokenizer adds taken out again."""
        answers = [re.sub(r" (['-]) ", r"\1", text) for text in answers or (search.nearest(row)[0] for row in rows)]
        exact = sum(a.replace(" ", "") == b.lower().replace(" ", "") for a, b in zip(answers, texts, strict=True))
        bleu = sacrebleu.corpus_bleu(answers, [texts], lowercase=True).score
        print(f"{stage:<24}BLEU {bleu:.1f}, {exact / len(texts):.1%} exact", flush=True)

    report("The likeliest beam", search.decode(rows, search.vectors, FIRST_BEAMS))
    report("The nearest beam")
    aims = search.vectors.clone()
    for _ in range(ROUNDS):  # aim off by what the nearest guess misses
        misses = search.misses()
        for row, miss in misses.items():
            aims[row] += STEP * miss
        search.decode([*misses], aims[[*misses]], BEAMS)
    report("After aiming again")
    for _ in range(3):
        search.blend()
    report("After blending")
    if corrector:
        second = semdec.load(corrector)
        for _ in range(2):
            search.correct(second)
            search.blend()
        report("After correcting")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["invent", file, count]:
            print(*invent(lines(file), int(count)), sep="\n")
        case ["guess", run, file, folder]:
            guess(run, lines(file), Path(folder))
        case ["score", run, file, *corrector] if len(corrector) < 2:
            score(run, lines(file), *corrector)
        case _:
            sys.exit(__doc__)
