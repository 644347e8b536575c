"""Choosing an answer's tokens: greedily, by sampling, or by beam search."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf, nan

import numpy as np
import torch
from torch import Tensor

from semdec.device.kernels import fast_kernels
from semdec.errors import SemdecError
from semdec.frozen.vocabulary import TokenIds, Vocabulary
from semdec.hashing import hashed
from semdec.inference.writer import Writer
from semdec.models.decoder import Context, Decoder
from semdec.models.head import Head
from semdec.settings.using import Decoding

_ANSWERS_AT_ONCE = 8  # for each problem


@dataclass(frozen=True)
class Hypothesis:
    ids: tuple[int, ...] = ()
    log_probability: float = 0.0

    def then(self, token: int, log_probability: float) -> "Hypothesis":
        return Hypothesis((*self.ids, token), self.log_probability + log_probability)

    @property
    def per_token(self) -> float:
        return self.log_probability / len(self.ids)


@dataclass(frozen=True)
class Answer:
    thinking: str
    solution: str
    finished: bool
    """False if the token limit ended it, and not its own EOS."""
    log_probability: float = field(default=nan, compare=False)
    """Of all its tokens with the EOS, in nats, whatever the temperature."""

    def __str__(self) -> str:
        return "\n\n".join(filter(None, (self.thinking, self.solution)))


def read_answer(hypothesis: Hypothesis, vocabulary: Vocabulary) -> Answer:
    ids, finished = list(hypothesis.ids), hypothesis.ids[-1] == vocabulary.ids.eos
    thinking, solution = vocabulary.read_target(ids[:-1] if finished else ids, finished)
    return Answer(thinking, solution, finished, hypothesis.log_probability)


def answer_keys(problems: Sequence[int], decoding: Decoding) -> np.ndarray:
    """(B, num_answers): each answer's seed, from the problems' hashes. A repeated problem gets its next answers."""
    seen, firsts = Counter[int](), []
    for problem in problems:
        firsts.append(seen[problem])
        seen[problem] += decoding.num_answers
    numbers = np.array(firsts, int)[:, None] + np.arange(decoding.num_answers)
    return hashed(decoding.seed % 2**64, np.array(problems, np.uint64)[:, None], numbers)


@contextmanager
def _memory_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        remedy = "Pass a lower --batch_size (in Python, batch_size), or ask for fewer beams."
        raise SemdecError("memory ran out while writing answers.", remedy) from error


@fast_kernels()
@_memory_explained()
def decode(
    decoder: Decoder, context: Context, head: Head, ids: TokenIds, decoding: Decoding, keys: np.ndarray
) -> list[list[Hypothesis]]:
    """Each problem's answers. One ends at its EOS, at `max_new_tokens`, or at the decoder's last position."""
    positions, problems = decoder.pos_embed.num_embeddings, context.layout.count
    steps = min(decoding.max_new_tokens or positions, positions)
    if decoding.beams > 1:
        found = _search(Writer(decoder, context, head, decoding.beams, ids), ids, steps, problems, decoding.beams)
        return [ranked[: decoding.num_answers] for ranked in found]
    found = [[] for _ in range(problems)]
    for start in range(0, decoding.num_answers, _ANSWERS_AT_ONCE):
        some = keys[:, start : start + _ANSWERS_AT_ONCE]
        rows = _write(Writer(decoder, context, head, some.shape[1], ids), ids, steps, decoding, some.ravel())
        for row, hypothesis in enumerate(rows):
            found[row // some.shape[1]].append(hypothesis)
    return found


def _write(writer: Writer, ids: TokenIds, steps: int, decoding: Decoding, keys: np.ndarray) -> list[Hypothesis]:
    written, active, latest = [Hypothesis()] * len(keys), list(range(len(keys))), [ids.bos] * len(keys)
    for position in range(steps):
        scores = writer.next(latest)
        chosen = (
            _draw(scores, decoding, hashed(keys[active], position)) if decoding.temperature else scores.argmax(1, True)
        )
        latest = chosen[:, 0].tolist()
        for row, token, score in zip(active, latest, scores.gather(1, chosen)[:, 0].tolist(), strict=True):
            written[row] = written[row].then(token, score)
        if not (going := [at for at, token in enumerate(latest) if token != ids.eos]):
            break
        if len(going) < len(active):  # or one answer that never ends would keep the whole batch computing
            active, latest = [active[at] for at in going], [latest[at] for at in going]
            writer.keep(going)
    return written


def _draw(scores: Tensor, decoding: Decoding, bits: np.ndarray) -> Tensor:
    """(N, 1): an id for each row's random bits, from the fewest likeliest ones that hold `top_p` of the probability."""
    shifted = scores - scores.amax(1, keepdim=True)  # or a tiny temperature underflows
    weights = (shifted / decoding.temperature).exp_()
    weights, ids = weights.sort(dim=1, descending=True, stable=True) if decoding.top_p < 1 else (weights, None)
    cumulative = weights.cumsum(1)
    total = cumulative.gather(1, torch.searchsorted(cumulative, decoding.top_p * cumulative[:, -1:]))
    chosen = torch.searchsorted(cumulative, total * total.new_tensor(((bits >> 40) + 1) / 2**24)[:, None])
    return chosen if ids is None else ids.gather(1, chosen)


def _search(writer: Writer, ids: TokenIds, steps: int, problems: int, width: int) -> list[list[Hypothesis]]:
    """Answers are ranked by their log-probability per token. A search ends when `width` of them lead all its beams."""
    finished: list[list[Hypothesis]] = [[] for _ in range(problems)]
    beams = {problem: [Hypothesis(), *[Hypothesis((), -inf)] * (width - 1)] for problem in range(problems)}
    for _ in range(steps):
        rows = [beam for some in beams.values() for beam in some]
        scores = writer.next([beam.ids[-1] if beam.ids else ids.bos for beam in rows])
        best, tokens = (part.tolist() for part in scores.topk(min(width + 1, scores.shape[1])))  # one may be EOS
        parents = []
        for at, problem in enumerate(list(beams)):
            own = range(at * width, (at + 1) * width)
            options = [(row, token, score) for row in own for token, score in zip(tokens[row], best[row], strict=True)]
            options.sort(key=lambda option: -rows[option[0]].log_probability - option[2])
            ended = (rows[row].then(*step) for row, *step in options[:width] if step[0] == ids.eos)
            answers = finished[problem] + [answer for answer in ended if answer.log_probability > -inf]
            finished[problem] = answers = sorted(answers, key=lambda answer: -answer.per_token)[:width]
            going = [option for option in options if option[1] != ids.eos][:width]
            beams[problem] = [rows[row].then(*step) for row, *step in going]
            if len(answers) == width and answers[-1].per_token >= beams[problem][0].per_token:
                del beams[problem]
            else:
                parents += [row for row, *_ in going]
        if not beams:
            break
        writer.keep(parents)
    return [some + beams.get(problem, []) for problem, some in enumerate(finished)]
