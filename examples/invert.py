"""Recover a text from its embedding, using only semdec's public API. docs/features.md has the commands and scores.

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

FIRST_BEAMS = 32
BEAMS = 8
ROUNDS = 4  # The search decodes this many more times, each from a vector that is shifted by the remaining error.
STEP_SIZE = 0.5  # Each shift is this fraction of the error.
GUESSES_TO_BLEND = 16
EXACT_COSINE = 0.9999  # Only the original text reaches this cosine similarity.


def lines(file: str) -> list[str]:
    return [line for line in Path(file).read_text(encoding="utf-8").splitlines() if line.strip()]


def invent(texts: list[str], count: int) -> Iterator[str]:
    """Make new sentences by following one sentence and sometimes jumping to the same word in another.

    The encoder can embed any text, so this is free training data. It keeps the decoder from memorizing its rows.
    """
    rng = random.Random(0)
    sentences = [text.split() for text in texts]
    continuations = defaultdict(list)
    for words in sentences:
        for i, word in enumerate(words):
            continuations[word].append(words[i + 1 :])
    for _ in range(count):
        new_words: list[str] = []
        remaining = rng.choice(sentences)
        while remaining:
            word = remaining[0]
            new_words.append(word)
            jumps = len(new_words) < 16 and rng.random() < 0.25
            remaining = rng.choice(continuations[word]) if jumps else remaining[1:]
        yield " ".join(new_words)


def corrector_features(
    model: semdec.TrainedModel, vectors: Tensor, guesses: list[str]
) -> tuple[list[Tensor], list[Tensor]]:
    """Return Data A and Data B for a corrector, a second model that improves a guess, as in vec2text.

    Data A is the target vector and the direction from the guess's vector to it. Data B is a sequence of the target
    vector, the guess's vector, that direction, and the guess's token features. Each of these is extended by its
    component along the direction, the distance to the target, and a positional encoding.
    """
    all_a, all_b = [], []
    for target, guess_vector, token_features in zip(vectors, *model.encode(guesses), strict=True):
        direction = F.normalize(target - guess_vector, dim=0)
        distance = (1 - target @ guess_vector).clamp(min=0).sqrt()
        sequence = torch.cat([torch.stack([target, guess_vector, direction]), F.normalize(token_features)])
        component = (sequence @ direction).clamp(-0.3, 0.3)
        angles = torch.arange(len(sequence))[:, None] * 1.6 ** -torch.arange(7.0)
        extras = 3 * component[:, None], distance.expand(len(sequence), 1), 0.15 * angles.sin(), 0.15 * angles.cos()
        all_a.append(torch.cat([target, direction]))
        all_b.append(torch.cat([sequence, *extras], 1))
    return all_a, all_b


def guess(run: str, texts: list[str], folder: Path) -> None:
    """Write a corrector's training rows. The decoder has trained on these texts, so noise is added to cause errors."""
    model = semdec.load(run)
    generator = torch.Generator().manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "rows.jsonl").open("w") as rows:
        for start in range(0, len(texts), 512):
            vectors = model.encode(texts[start : start + 512])[0]
            noisy = F.normalize(vectors + 0.025 * torch.randn(vectors.shape, generator=generator))
            guesses = [answer.solution or "a" for answer in model.decode(noisy, batch_size=256)]
            for number, (a, b) in enumerate(zip(*corrector_features(model, vectors, guesses), strict=True), start):
                np.save(folder / f"{number}a.npy", a.half().numpy())
                np.save(folder / f"{number}b.npy", b.half().numpy())
                print(json.dumps({"a": f"{number}a.npy", "b": f"{number}b.npy", "solution": texts[number]}), file=rows)


class Search:
    """A `Search` collects guesses at each vector's text, and ranks them by encoding them again."""

    def __init__(self, model: semdec.TrainedModel, vectors: Tensor) -> None:
        self.model, self.vectors = model, vectors
        self.guesses: list[dict[str, Tensor]] = [{} for _ in vectors]

    def nearest(self, row: int) -> list[str]:
        """Return a row's guesses, starting with the one whose embedding is nearest to the row's vector."""
        return sorted(self.guesses[row], key=lambda text: -float(self.guesses[row][text] @ self.vectors[row]))

    def misses(self) -> dict[int, Tensor]:
        """Return, for each row that is not yet solved, its vector minus the embedding of its nearest guess."""
        best = {row: guesses[self.nearest(row)[0]] for row, guesses in enumerate(self.guesses)}
        return {
            row: self.vectors[row] - vector for row, vector in best.items() if vector @ self.vectors[row] < EXACT_COSINE
        }

    def add(self, guesses: Iterable[tuple[int, str]]) -> None:
        """Encode and record the (row, text) guesses that are new. They are sorted by length to reduce padding."""
        new = sorted({(len(text), row, text) for row, text in guesses if text and text not in self.guesses[row]})
        for start in range(0, len(new), 1024):  # Chunks bound the memory, since `encode` also returns Data B.
            chunk = new[start : start + 1024]
            vectors, _ = self.model.encode([text for _, _, text in chunk])
            for (_, row, text), vector in zip(chunk, vectors, strict=True):
                self.guesses[row][text] = vector

    def decode(self, rows: list[int], queries: Tensor, beams: int) -> list[str]:
        """Decode one query vector per row, add all beams as guesses, and return each row's likeliest beam."""
        texts = [answer.solution for answer in self.model.decode(F.normalize(queries), beams=beams, num_answers=beams)]
        self.add((rows[i // beams], text) for i, text in enumerate(texts))
        return texts[::beams]

    def correct(self, corrector: semdec.TrainedModel) -> None:
        """Add the corrector's revisions of each unsolved row's nearest guess."""
        rows = [*self.misses()]
        features = corrector_features(self.model, self.vectors[rows], [self.nearest(row)[0] for row in rows])
        answers = corrector.decode(*features, beams=BEAMS, num_answers=BEAMS)
        self.add((rows[i // BEAMS], answer.solution) for i, answer in enumerate(answers))

    def blend(self) -> None:
        self.add(blend for row in self.misses() for blend in self._blends(row))

    def _blends(self, row: int) -> Iterator[tuple[int, str]]:
        """Yield variations of the nearest guess, each with one phrase taken from a runner-up."""
        words, *others = (text.split() for text in self.nearest(row)[:GUESSES_TO_BLEND])
        for other in others:
            for _, start, end, other_start, other_end in SequenceMatcher(None, words, other).get_opcodes():
                yield row, " ".join(words[:start] + other[other_start:other_end] + words[end:])


def score(run: str, texts: list[str], corrector: str | None = None) -> None:
    """Search for the text of each text's embedding, and print the scores after each stage."""
    model = semdec.load(run)
    rows = list(range(len(texts)))
    search = Search(model, model.encode(texts)[0])

    def report(stage: str, answers: list[str] | None = None) -> None:
        """Print BLEU and exact match, ignoring letter case and the spaces that MiniLM's tokenizer adds."""
        answers = [re.sub(r" (['-]) ", r"\1", text) for text in answers or (search.nearest(row)[0] for row in rows)]
        exact = sum(a.replace(" ", "") == b.lower().replace(" ", "") for a, b in zip(answers, texts, strict=True))
        bleu = sacrebleu.corpus_bleu(answers, [texts], lowercase=True).score
        print(f"{stage:<24}BLEU {bleu:.1f}, {exact / len(texts):.1%} exact", flush=True)

    report("The likeliest beam", search.decode(rows, search.vectors, FIRST_BEAMS))
    report("The nearest beam")
    queries = search.vectors.clone()
    for _ in range(ROUNDS):  # Shift each query to compensate for the error of its nearest guess.
        misses = search.misses()
        for row, miss in misses.items():
            queries[row] += STEP_SIZE * miss
        search.decode([*misses], queries[[*misses]], BEAMS)
    report("After aiming again")
    for _ in range(3):
        search.blend()
    report("After blending")
    if corrector:
        corrector_model = semdec.load(corrector)
        for _ in range(2):
            search.correct(corrector_model)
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
