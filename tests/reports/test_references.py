"""What `semdec eval` holds an answer against."""

from itertools import zip_longest

import pytest
import sacrebleu

from semdec import evaluate, load
from semdec.metrics.text_metrics import CorpusScore
from semdec.reports.exact_match import final_answer
from tests.support import MINILM, MODERN, WORD_PIECES, build, scores, semdec, train, write_jsonl

LEARNED = MODERN | {"train.steps": 60, "train.lr": 0.02, "train.batch_size": 2, "train.infonce_weight": 0}
FLAGS = "--val_fraction=0", "--max_target_tokens=40"  # a sampled answer may run up to the limit
ANSWERS = {"red": "2 red hens run to the fox", "green": "a green fox runs to 3 hens"}


@pytest.fixture(scope="module")
def learned(tmp_path_factory, encoder):
    folder, rows = tmp_path_factory.mktemp("learned"), [{"problem": p, "solution": s} for p, s in ANSWERS.items()]
    shards = build(write_jsonl(folder / "rows.jsonl", rows), folder / "shards", encoder, *FLAGS)
    return train(shards, folder / "run", LEARNED)


def scored(capsys, run, encoder, folder, pairs):
    source = write_jsonl(folder / "val.jsonl", [{"problem": p, "solution": s} for p, s in pairs])
    shards = build(source, folder / "val", encoder, "--like", run.parent / "shards", "--val_fraction=1")
    return scores(capsys, run, "--data", shards, "--exact_match", "--batch_size=1")


def test_an_answer_that_is_any_of_its_references_is_perfect(learned, encoder, tmp_path, capsys):
    pairs = [("green", "no such thing is so"), ("red", "It is 7."), *ANSWERS.items(), ("red", "So it is not.")]
    found = scored(capsys, learned, encoder, tmp_path, pairs)
    assert [found[key] for key in ("bleu", "chrf", "bleu_ceiling")] == pytest.approx([100] * 3)
    assert [found[key] for key in ("samples", "problems", "exact_match", "whole_match")] == [5, 2, 1, 1]
    own = evaluate(learned, data=tmp_path / "val", metrics={"same": str.__eq__})
    assert [own[key] for key in ("same", "rouge_l", "wer")] == [1, 1, 0]


def test_any_match_counts_a_right_answer_that_is_not_the_first(learned, encoder, tmp_path, capsys):
    first, *others = load(learned, trust_remote_code=True).generate("red", temperature=2, seed=0, num_answers=40)
    finished = [other for other in others if other.finished and other.solution.strip()]
    different = [other for other in finished if final_answer(other.solution) != final_answer(first.solution)]
    # `eval` reads features in fp16, which can change a draw. The likeliest answer is the safest from that.
    second = max(different, key=lambda answer: answer.log_probability)
    scored(capsys, learned, encoder, tmp_path, [("red", second.solution)])
    found = scores(capsys, learned, "--data", tmp_path / "val", "--exact_match", "--temperature=2", "--num_answers=40")
    assert (found["exact_match"], found["any_match"]) == (0, 1)


@pytest.mark.parametrize(("name", "metric"), [("bleu", sacrebleu.BLEU()), ("chrf", sacrebleu.CHRF())])
def test_uneven_numbers_of_references_give_sacrebleus_score(name, metric):
    answers, references = ["a b c d e f", "g h i j"], [["a b c d x", "y b c d e f z"], ["g h i j k"]]
    ours = CorpusScore.compute(name, answers, references)
    assert ours.value == pytest.approx(metric.corpus_score(answers, list(zip_longest(*references))).score)
    assert ours.signature == str(metric.get_signature())


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [
        ("两只狗在雪地里玩。", "zh"),
        ("犬が雪の中で遊ぶ。", "char"),
        ("สุนัขเล่นในหิมะ", "char"),
        ("The sign for a dog is 犬.", "13a"),
    ],
)
def test_bleu_splits_the_references_as_their_script_needs(text, tokenizer):
    perfect, near = (CorpusScore.compute("bleu", [answer], [[text]]) for answer in (text, text[:-2]))
    assert perfect.value == pytest.approx(100)
    assert near.value == pytest.approx(sacrebleu.corpus_bleu([text[:-2]], [[text]], tokenize=tokenizer).score)
    assert f"tok:{tokenizer}" in perfect.signature


def test_the_same_number_is_an_exact_match_and_no_whole_one(learned, encoder, tmp_path, capsys):
    found = scored(capsys, learned, encoder, tmp_path, [("red", "2 women sing"), ("green", ANSWERS["green"])])
    assert (found["exact_match"], found["whole_match"]) == (1, 0.5)


@pytest.mark.slow
def test_a_tokenizer_that_caps_the_scores_is_named(brief_run, tmp_path, capsys):
    source = write_jsonl(tmp_path / "a.jsonl", [{"problem": "Dogs", "solution": "Zwei Hunde laufen über die Straße."}])
    lossy = train(
        build(source, tmp_path / "shards", MINILM, WORD_PIECES, "--val", source, "--max_target_tokens=40"),
        tmp_path / "run",
        {"train.steps": 1},
    )
    for model, is_capped in ((lossy, True), (brief_run, False)):
        capsys.readouterr()
        semdec("eval", model, "--beams=1")
        assert ("a perfect model would get BLEU" in capsys.readouterr().out) == is_capped


def test_a_cut_target_teaches_no_end_and_lowers_the_ceiling(encoder, tmp_path, capsys):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"problem": "red", "solution": "It is 7. So it is not 3. Yes."}])
    shards = build(rows, tmp_path / "shards", encoder, "--val", rows, "--max_target_tokens=5")
    run = train(shards, tmp_path / "run", {"train.steps": 40, "train.batch_size": 1, "train.lr": 0.01})
    found = scores(capsys, run, "--beams=1")
    assert found["unfinished_answers"] == 1
    assert found["chrf_ceiling"] < 60
