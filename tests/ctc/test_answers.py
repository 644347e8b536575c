"""A model with a CTC head, as users call it."""

import json
from math import inf

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import semdec as library
from semdec.frozen.token_bytes import bytes_of_tokens
from semdec.inference.ctc.search import Transcript
from semdec.inference.ctc.words import agreement, align, find_words
from semdec.models.ctc import required_outputs
from semdec.saved.model_folder import ModelFolder
from tests.ctc.made_up import LETTERS, frames_of, save_language_model
from tests.ctc.test_joint_search import random_outputs
from tests.oracle.ctc import best_path_score, plain_ctc_loss
from tests.oracle.model import plain_model
from tests.oracle.step import plain_weights
from tests.support import MINILM, scores, semdec

TEXTS = ["red fox runs", "é", "add green hen é red"]


@pytest.fixture(scope="module")
def model(speller):
    return library.load(speller, trust_remote_code=True)


def answer(model, texts, **options):
    return model.decode(None, [frames_of(text, seed=99) for text in texts], **options)


def test_it_spells_longer_texts_than_it_was_trained_on(model):
    assert [found.solution for found in answer(model, TEXTS)] == TEXTS
    assert answer(model, TEXTS, batch_size=1) == answer(model, TEXTS)


def test_silence_gives_an_empty_answer(model):
    (silence,) = model.decode(None, [0.1 * np.random.RandomState(0).randn(30, len(LETTERS))])
    assert (silence.solution, silence.finished, silence.words) == ("", True, ())


def test_a_score_is_the_weighted_mean_of_both_heads_and_an_answers_log_probability(speller, model, frame_shards):
    answers = answer(model, TEXTS[:1], beams=4, num_answers=4)
    texts, frames = [found.solution for found in answers], frames_of(TEXTS[0], seed=99)
    assert len(set(texts)) == 4
    found = model.score_features(texts, None, [frames] * 4)
    assert found == pytest.approx([one.log_probability for one in answers], abs=1e-4)

    folder = ModelFolder(speller)
    plain = plain_model(
        folder.info.config, json.loads((frame_shards / "manifest.json").read_text())["encoder"]["shape"]
    )
    plain.load_state_dict(plain_weights(speller / "model"))
    b, table = torch.tensor(frames), model._contexts.embedding_matrix
    for text, score in zip(texts, found, strict=True):
        ids = torch.tensor(folder.vocabulary.encode_targets([""], [text])[0].ids).long()
        logits = plain(b.mean(0)[None], b[None], torch.ones(1, len(b), dtype=bool), ids[None, :-1], table)[0]
        decoder_loss = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum")
        weight = folder.info.search.decoder
        expected = -(plain_ctc_loss(plain.ctc_log_probs(b), text.encode()) + weight * decoder_loss) / (1 + weight)
        assert score == pytest.approx(expected.item(), rel=1e-3, abs=1e-3)
    assert model.score_features(["red green hen"], None, [frames_of("é")]) == [-inf]


def test_a_stop_and_a_limit_cut_the_answer_and_its_words(model):
    (stopped,) = answer(model, TEXTS[:1], stop=" runs")
    assert (stopped.solution, stopped.finished, [word.text for word in stopped.words]) == (
        "red fox",
        True,
        ["red", "fox"],
    )
    (cut,) = answer(model, TEXTS[:1], max_new_tokens=1)
    assert TEXTS[0].startswith(cut.solution)
    assert (cut.finished, len(cut.words)) == (False, 1)


@pytest.mark.parametrize("option", [{"temperature": 1}, {"start": "red"}])
def test_an_option_that_the_search_cannot_follow_is_refused(model, option):
    with pytest.raises(library.SemdecError, match="a model with a CTC head"):
        answer(model, TEXTS, **option)


def test_a_language_model_joins_the_search_of_every_command(speller, model, run, encoder, tmp_path, capsys):
    save_language_model(tmp_path, encoder)
    assert [found.solution for found in answer(model, TEXTS, lm=tmp_path)] == TEXTS
    blurred = [(frames_of("red", seed) + frames_of("hen", seed)) / 2 for seed in range(4)]
    several = {"beams": 8, "num_answers": 8}
    assert model.decode(None, blurred, lm=tmp_path, **several) != model.decode(None, blurred, **several)

    assert scores(capsys, speller, "--lm", tmp_path)["wer"] == 0
    assert library.compare(speller, lm=tmp_path)[0]["wer"] == 0
    with pytest.raises(library.SemdecError, match="has no CTC head"):
        library.load(run, trust_remote_code=True).generate("red fox", lm=tmp_path)


def test_each_word_lies_on_its_own_frames(model):
    (found,) = answer(model, TEXTS[2:])
    assert [word.text for word in found.words] == TEXTS[2].split()
    for word in found.words:
        first = 1 + 3 * TEXTS[2].index(word.text)
        assert first - 4 <= word.start < word.end <= first + 3 * len(word.text) + 4
        assert 0.5 < word.probability <= 1


def test_a_word_is_less_likely_where_other_texts_or_ctc_disagree():
    log_probs = (20 * torch.eye(257)[list(b"a b c")]).log_softmax(1).numpy()
    rivals = [Transcript(-1, text, [0, -1]) for text in (b"a b c", b"a b", b"a x c", b"y a x c")]
    assert agreement(["a", "b", "c"], [*rivals, Transcript(-99, b"z", [])], 2) == pytest.approx([1, 0.5, 0.75])
    a, b, c = find_words(rivals[0], rivals, log_probs, 1)
    assert [(word.start, word.end) for word in (a, b, c)] == [(0, 0.2), (0.4, 0.6), (0.8, 1)]
    assert a.probability > c.probability > b.probability > find_words(rivals[2], rivals, log_probs, 1)[1].probability


@given(st.text("a é日\u0e01\u0e48\u0301\n", max_size=8))
def test_any_text_has_its_words_in_order(text):
    transcript = Transcript(0, text.encode(), [0, 0])
    words = find_words(transcript, [transcript], np.full((60, 257), -5.0), 1)
    assert "".join(word.text for word in words) == "".join(text.split())
    times = [time for word in words for time in (word.start, word.end)]
    assert times == sorted(times)


@given(st.integers(0, 999), st.integers(1, 5), st.text("ab", min_size=1, max_size=3))
def test_the_alignment_is_the_likeliest_of_all_paths(seed, length, text):
    text = text.encode()
    log_probs = random_outputs(seed, [max(length, required_outputs(text))], b"ab")[0]
    path, firsts, lasts = align(text, log_probs.numpy())
    assert log_probs[range(len(path)), path].sum() == pytest.approx(best_path_score(log_probs, text), abs=1e-5)
    assert bytes(path[firsts].tolist()) == bytes(path[lasts].tolist()) == text
    assert (lasts - firsts + 1).sum() == (path != 256).sum()


@pytest.mark.parametrize(
    ("name", "text", "spelled"),
    [
        ("distilbert/distilgpt2", "Wait,\tЖил 日本", "Wait,\tЖил 日本"),
        (MINILM, "unaffable cats", " unaffable cats"),
        ("google-t5/t5-small", "Unaffable größer", " Unaffable größer"),
    ],
)
def test_the_bytes_of_a_texts_tokens_spell_it(name, text, spelled):
    tokenizer = Tokenizer.from_str(AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())
    tokenizer.no_padding()
    token_bytes = bytes_of_tokens(tokenizer)
    assert b"".join(token_bytes[i] for i in tokenizer.encode(text, add_special_tokens=False).ids) == spelled.encode()


def test_the_command_prints_the_words_as_json(speller, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"b": frames_of("red fox").tolist()}))
    capsys.readouterr()
    semdec(
        "generate", speller, "--file", tmp_path / "rows.jsonl", "--columns.data_b=b", "--json", "--trust_remote_code"
    )
    words = json.loads(capsys.readouterr().out)["words"]
    assert [list(word) for word in words] == [["text", "start", "end", "probability"]] * 2
