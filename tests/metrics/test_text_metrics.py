"""Error rates and ROUGE-L against their libraries, scores by group, and a user's own metrics."""

import json
import unicodedata

import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

import semdec as library
from semdec.metrics.text_metrics import TEXT_METRICS, CorpusScore, metrics_by_relevance
from semdec.reports.exact_match import same_final_answer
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
        "cer_normalized": jiwer.cer(plain(references), plain(answers)),
        "rouge_l": np.mean(rouge),
    }
    found = {name: CorpusScore.compute(name, answers, [[one] for one in references]).value for name in expected}
    assert found == pytest.approx(expected)


def test_the_best_reference_counts_and_any_script_has_words():
    assert CorpusScore.compute("wer", ["a b\nc"], [["x", "a b c d", "a"]]).value == 1 / 4
    assert CorpusScore.compute("wer_normalized", ["so"], [["…"]]).value == 1
    for answer, reference in (("собака бежит", "собака спит"), ("狗跑", "狗睡"), ("कुत्ता दौड़ता", "कुत्ता सोता")):
        assert CorpusScore.compute("rouge_l", [answer], [["x", reference]]).value == 0.5


def normalized_scores(answer, reference):
    names = "wer_normalized", "cer_normalized", "rouge_l"
    return [CorpusScore.compute(name, [answer], [[reference]]).value for name in names]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        *(
            (text, unicodedata.normalize("NFD", text))
            for text in ("안녕하세요 여러분", "Tiếng Việt", "がっこう", "İyi")
        ),
        ("\uff21\uff22\uff23 \uff11\uff12\uff0e\uff15", "abc 12.5"),
        ("ｶﾞｲﾄﾞ", "ガイド"),
        ("ﬁn Straße ΟΔΟΣ", "fin STRASSE οδος"),
        ("İyi akşamlar", "iyi akşamlar"),
        ("IŞIK İÇİN Irmak It", "Iş\u0131k için \u0131rmak it"),
        ("It is IT", "it is It"),
        ("今天 天气 很 好。", "今天天气很好"),
        ("我用 iPhone 打 𠮷 人々", "我用iphone打𠮷人 々"),
        ("私 は\u3000コーヒー が 好き", "私はコーヒーが好き"),
        ("วันนี้ อากาศ\u200bดี", "วันนี้อากาศดี"),
        ("", ""),
        ("👍", "👍"),
    ],
)
def test_forms_capitals_and_spaces_in_unspaced_scripts_do_not_count(one, other):
    assert normalized_scores(one, other) == normalized_scores(other, one) == [0, 0, 1]
    assert same_final_answer(one, other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("s\u0131n\u0131r", "sinir"),
        ("SİNİR", "s\u0131n\u0131r"),
        ("côte", "cote"),
        ("か", "が"),
        ("ไม้", "ไม่"),
        ("काम", "कम"),
        ("10²", "102"),
        ("a part", "apart"),
        ("아버지가 방에", "아버지 가방에"),
        ("👍", "👎"),
        ("so", ""),
    ],
)
def test_letters_marks_and_spaces_between_words_still_count(one, other):
    wer, cer, rouge = normalized_scores(one, other)
    assert min(wer, cer, 1 - rouge) > 0
    assert not same_final_answer(one, other)


def test_a_character_of_an_unspaced_script_weighs_as_much_as_a_word():
    assert normalized_scores("我 用 phone 打", "我要phone打") == [1 / 4, 1 / 8, 3 / 4]


@pytest.mark.parametrize(
    ("answers", "references", "wer", "rouge"),
    [
        (["a b c d", "", "x y"], ["a b c d", "", ""], 2 / 4, 2 / 3),
        (["", ""], ["", ""], 0, 1),
        (["", "x y"], ["", ""], 2, 1 / 2),
    ],
)
def test_words_for_an_empty_reference_are_insertions(answers, references, wer, rouge):
    reference_lists = [[reference] for reference in references]
    names = metrics_by_relevance("audio", True, reference_lists, 1)
    scores = {name: CorpusScore.compute(name, answers, reference_lists) for name in names}
    assert scores["wer"].value == scores["wer_normalized"].value == jiwer.wer(references, answers) == wer
    assert scores["cer"].value == scores["cer_normalized"].value == jiwer.cer(references, answers)
    assert scores["rouge_l"].value == rouge
    for name in TEXT_METRICS:
        interval = scores[name].interval(scores[name].counts)
        assert interval.low <= interval.value <= interval.high


def test_no_error_in_ten_answers_is_no_certainty():
    wer, rouge = (CorpusScore.compute(name, ["a"] * 10, [["a"]] * 10) for name in ("wer", "rouge_l"))
    assert (wer.interval(wer.counts).high, rouge.interval(rouge.counts).low) == pytest.approx(
        (0.3085, 0.6915), abs=1e-4
    )


def test_the_task_chooses_the_leading_score():
    sentence = [["two dogs play in the snow"]]
    tasks = {
        "wer": ("audio", True, sentence, 1),
        "cer_normalized": ("audio", True, [["两只狗在玩"]], 1),
        "cer": ("image", True, sentence, 1),
        "rouge_l": ("image", False, [["a dog"]], 1),
        "bleu": ("image", False, sentence, 1),
    }
    assert [metrics_by_relevance(*task)[0] for task in tasks.values()] == list(tasks)
    assert metrics_by_relevance("text", False, sentence, 9)[0] == "rouge_l"
    assert metrics_by_relevance("text", False, sentence, 1)[:2] == ["bleu", "chrf"]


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
