"""What `eval` says went wrong, and its intervals over groups."""

from types import SimpleNamespace

import jiwer
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from semdec.metrics.statistics import ratio
from semdec.reports.error_analysis import analyse_errors, render_errors
from semdec.reports.evaluation import Evaluation

SENTENCE = st.lists(st.sampled_from(["a", "b", "cd"]), min_size=1, max_size=6).map(" ".join)


@given(st.lists(st.tuples(SENTENCE, SENTENCE), min_size=1, max_size=5))
def test_the_kinds_of_error_are_jiwers(pairs):
    answers, references = map(list, zip(*pairs, strict=True))
    for metric, process in (("wer", jiwer.process_words), ("cer", jiwer.process_characters)):
        found = analyse_errors(metric, answers, answers, [[reference] for reference in references])
        for kind in ("substitutions", "deletions", "insertions"):
            assert found[kind] == getattr(process(references, answers), kind)


def test_the_commonest_confusion_and_the_worst_row_come_first():
    references = [["the cat sat"], ["far off", "a cat"], ["dog"], ["x y z"]]
    errors = analyse_errors("wer", list("1234"), ["the hat sat", "a hat", "dog", "\x1b"], references)
    assert errors["confusions"][0] == {"reference": "cat", "answer": "hat", "count": 2}
    assert [(row["problem"], row["errors"]) for row in errors["worst"]] == [("4", 3), ("1", 1), ("2", 1)]
    text = "\n".join(render_errors(errors))
    assert "3 substitutions, 2 deletions, 0 insertions" in text
    assert "\x1b" not in text


def test_repeating_each_speakers_clips_does_not_narrow_the_interval():
    errors, everything = np.array([0.0, 1, 5, 2, 9, 3]), np.ones(60, bool)
    evaluation = SimpleNamespace(group_of_sample=np.arange(6).repeat(10))
    sums = (Evaluation.sum_by_group(evaluation, values, everything) for values in (errors.repeat(10), np.ones(60)))
    assert ratio(*sums) == ratio(errors, np.ones(6))
