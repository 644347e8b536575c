"""Time one problem's answer from 100 choices against its free answer, with the encoder included.

python -m benchmarks.choices RUN PROBLEM CHOICES.txt
"""

import sys
import time
from pathlib import Path
from statistics import median

import semdec

REPEATS = 9

if __name__ == "__main__":
    run, problem, file = sys.argv[1:]
    model, choices = semdec.load(run), Path(file).read_text(encoding="utf-8").splitlines()[:100]
    seconds = {"free": [], "choices": []}
    for _ in range(1 + REPEATS):
        for name, options in (("free", {}), ("choices", {"choices": choices})):
            start = time.perf_counter()
            model.generate(problem, **options)
            seconds[name].append(time.perf_counter() - start)
    free, chosen = (median(values[1:]) for values in seconds.values())
    print(f"A free answer: {1000 * free:.0f} ms. {len(choices)} choices: {1000 * chosen:.0f} ms, {chosen / free:.2f} x")
