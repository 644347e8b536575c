"""Error rates and ROUGE-L against their libraries, scores by group, and a user's own metrics."""

import json

import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

import semdec as library
from semdec.reports.text_metrics import CorpusScore, metrics_by_relevance
from tests.support import AS_BRIEF, build, make_rows, refusal, semdec, write_jsonl

WORDS = st.sampled_from(["a", "A", "fox,", "fox", "it's", "12"])
PAIRS = st.lists(st.tuples(*(st.lists(WORDS, min_size=n, max_size=6).map(" ".join) for n in (0, 1))), min_size=1)


@given(PAIRS)
def test_a_corpus_has_the_libraries_own_scores(pairs):
    answers, references = map(list, zip(*pairs, strict=True))
    rouge = [RougeScorer(["rougeL"]).score(reference, answer)["rougeL"].fmeasure for answer, reference in pairs]
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    expected = {
        "wer": jiwer.wer(references, answers),
        "wer_normalized": jiwer.wer(plain(references), plain(answers)),
        "cer": jiwer.cer(references, answers),
        "rouge_l": np.mean(rouge),
    }
    found = {name: CorpusScore.compute(name, answers, [[one] for one in references]).value for name in expected}
    assert found == pytest.approx(expected)


def test_the_best_reference_counts_and_any_script_has_words():
    assert CorpusScore.compute("wer", ["a b\nc"], [["x", "a b c d", "a"]]).value == 1 / 4
    assert CorpusScore.compute("wer_normalized", ["so"], [["…"]]).value == 1
    for answer, reference in (("собака бежит", "собака спит"), ("狗跑", "狗睡"), ("कुत्ता दौड़ता", "कुत्ता सोता")):
        assert CorpusScore.compute("rouge_l", [answer], [["x", reference]]).value == 0.5


def test_no_error_in_ten_answers_is_no_certainty():
    wer, rouge = (CorpusScore.compute(name, ["a"] * 10, [["a"]] * 10) for name in ("wer", "rouge_l"))
    assert (wer.interval(wer.counts).high, rouge.interval(rouge.counts).low) == pytest.approx(
        (0.3085, 0.6915), abs=1e-4
    )


def test_the_task_chooses_the_leading_score():
    sentence = [["two dogs play in the snow"]]
    tasks = ("audio", sentence, 1), ("audio", [["两只狗在玩"]], 1), ("image", [["a dog"]], 1), (None, sentence, 9)
    assert [metrics_by_relevance(*task)[0] for task in tasks] == ["wer", "cer", "rouge_l", "rouge_l"]
    assert (
        metrics_by_relevance(None, sentence, 1)[:2]
        == metrics_by_relevance("image", sentence, 1)[:2]
        == ["bleu", "chrf"]
    )


@pytest.fixture(scope="module")
def kept(tmp_path_factory, encoder):
    """The rows of `brief_run` with more columns, which leave it the same set."""
    folder = tmp_path_factory.mktemp("kept")
    rows = [
        row | {"Kind": "xXy"[n % 3], "meta": {"id": f"00{n}"}, "tokens": "t"} for n, row in enumerate(make_rows(48))
    ]
    flags = *AS_BRIEF, "--columns.keep=kind+meta.id+tokens"
    return build(write_jsonl(folder / "rows.jsonl", rows), folder / "shards", encoder, *flags)


def test_each_group_and_each_own_metric_has_the_mean_of_its_samples(brief_run, kept, tmp_path):
    metrics = {"length": lambda answer, reference: np.int64(len(reference) + 100 * len(answer))}
    found = library.evaluate(brief_run, data=kept, by="KIND", metrics=metrics, samples=tmp_path / "samples.jsonl")
    lines = list(map(json.loads, (tmp_path / "samples.jsonl").read_text().splitlines()))
    rows = make_rows(48)
    assert all(rows[int(line["meta.id"])]["solution"] == line["solution"] for line in lines)
    assert {line["kept_tokens"] for line in lines} == {"t"}
    assert [name.lower() for name in found["groups"]] == ["x", "y"]
    for name, own in (*found["groups"].items(), ("xy", found)):
        its = [line for line in lines if line["kind"].lower() in name.lower()]
        assert own["samples"] == len(its)
        assert own["nll"] == pytest.approx(np.average([x["nll"] for x in its], weights=[x["tokens"] for x in its]))
        answers = {line["problem"]: line["generated"]["solution"] for line in its}
        longest = {p: max(len(line["solution"]) for line in lines if line["problem"] == p) for p in answers}
        assert own["length"] == pytest.approx(np.mean([longest[p] + 100 * len(a) for p, a in answers.items()]))
        assert own["intervals"]["length"][0] <= own["length"] <= own["intervals"]["length"][1]


def test_groups_are_a_table_and_mistakes_are_named(brief_run, kept, capsys):
    semdec("eval", brief_run, "--data", kept, "--by=kind")
    assert "\n'y' " in capsys.readouterr().out
    assert "--columns.keep" in refusal(capsys, semdec, "eval", brief_run, "--by=kind")
    for metrics, cause in (({"wer": max}, "cannot be called"), ([max], "a dict"), ({"mine": max}, "one finite number")):
        with pytest.raises(library.SemdecError, match=cause):
            library.evaluate(brief_run, metrics=metrics)
