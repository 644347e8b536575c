"""Building without features, as the rows grow tenfold. Imports are not timed."""

import json
import random
import shutil
import string
from itertools import accumulate

from benchmarks import measure
from benchmarks.measure import clock, isolated
from tests.support import MINILM, prep


def write_rows(path, count):
    """Write a JSONL file of random words with Zipf frequencies, and return its path.

    Problems have about 60 MiniLM tokens, and solutions about 40.
    """
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 6))) for _ in range(20_000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def text(median):
        return " ".join(rng.choices(words, cum_weights=weights, k=1 + int(median * rng.lognormvariate(0, 0.35))))

    with path.open("w") as file:
        file.writelines(json.dumps({"problem": text(24), "solution": text(16)}) + "\n" for _ in range(count))
    return path


def build(input_file, out, *flags):
    """Run a build, and return its seconds and its peak memory."""
    from transformers import AutoModel, AutoTokenizer, BertModel  # noqa: F401

    import data_prep.build  # noqa: F401

    started = clock()
    prep("build", input_file, "--out", out, "--encoder", MINILM, *flags)
    return clock() - started, measure.process_memory("VmHWM")


def report(size, folder):
    for count in (100_000 // size.shrink, 1_000_000 // size.shrink):
        input_file = write_rows(folder / "rows.jsonl", count)
        seconds, memory = isolated(build, input_file, folder / "built", "--features=none")
        shutil.rmtree(folder / "built")
        yield {
            "Rows": f"{count:,}",
            "Microseconds per row": f"{seconds / count * 1e6:.0f}",
            "Peak memory": measure.gib(memory),
        }
