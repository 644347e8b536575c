"""Whether the embeddings choose better among five beams: `python -m tests.benchmarks.reranking RUN VAL TEST`.

A beam's score is its log-probability per token, plus a weight times the cosine between its embedding and the
problem's. The weight is chosen on VAL. Both are sources of a build.
"""

import sys

import numpy as np

import semdec
from semdec.reports.measures import Overlap, bootstrap
from tests.support import read

BEAMS, WEIGHTS = 5, [0, 0.1, 0.3, 1, 3, 100]


def bleu_by_weight(model, source):
    problems, references = ([row[key] for row in read(source)] for key in ("problem", "solution"))
    answers = model.generate(problems, beams=BEAMS, num_answers=BEAMS, max_new_tokens=100)
    texts = [answer.solution or "." for answer in answers]
    lengths = [len(ids) - 1 for ids, _ in model._vocabulary.targets([""] * len(texts), texts)]
    per_token = np.divide([answer.log_probability for answer in answers], lengths).reshape(-1, BEAMS)
    cosines = (model.embed_solutions(texts).unflatten(0, (-1, BEAMS)) @ model.embed_problems(problems)[..., None])[
        ..., 0
    ]
    firsts = BEAMS * np.arange(len(problems))
    chosen = {weight: firsts + (per_token + weight * cosines.numpy()).argmax(1) * bool(weight) for weight in WEIGHTS}
    each = [[reference] for reference in references]
    return {weight: Overlap.of("bleu", [texts[at] for at in rows], each) for weight, rows in chosen.items()}


if __name__ == "__main__":
    model = semdec.load(sys.argv[1])
    val = {weight: found.value for weight, found in bleu_by_weight(model, sys.argv[2]).items()}
    weight, test = max(WEIGHTS[1:], key=val.get), bleu_by_weight(model, sys.argv[3])
    print("Validation BLEU by weight:", {weight: round(bleu, 2) for weight, bleu in val.items()})
    print(f"Test BLEU, {weight} against 0: {bootstrap(test[0].score, [test[weight].counts], [test[0].counts]):+.2f}")
