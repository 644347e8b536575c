import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from semdec.frozen.tokens import SourceTokenizer, Tokenizers
from semdec.frozen.vocabulary import Vocabulary
from semdec.shards.manifest import Manifest, TextFormat
from tests.support import MINILM, WORD_PIECES, prep, slow

TEXT = st.text(st.characters(codec="utf-8"), max_size=30)


def read(shards):
    return Tokenizers.of_shards(shards, Manifest.read(shards))


def sides(shards, **changes):
    """The source's tokenizer and the vocabulary."""
    tokenizers, text = read(shards), replace(Manifest.read(shards).text, **changes)
    return SourceTokenizer(tokenizers, text, Manifest.read(shards).encoder.prefix), Vocabulary(tokenizers.main, text)


@given(thinking=TEXT, solution=TEXT.filter(bool), limit=st.integers(3, 120))
def test_a_target_fits_its_limit_and_loses_its_thinking_first(shards, thinking, solution, limit):
    (_, vocabulary), (_, limited) = sides(shards), sides(shards, max_target_tokens=limit)
    ((whole, _),), ((ids, cut),) = (v.encode_targets([thinking], [solution]) for v in (vocabulary, limited))
    solution_ids = [*read(shards).main.encode(solution).ids, 1][: limit - 1]

    assert vocabulary.decode_target(whole[1:-1].tolist()) == (thinking, solution)
    assert cut == (len(whole) > limit)
    assert len(ids) <= limit
    assert ids[0] == 0
    assert ids[-len(solution_ids) :].tolist() == solution_ids


@pytest.mark.parametrize("passed_on", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))], ids=["itself", "pickled"])
def test_a_control_token_in_a_users_text_is_text(shards, passed_on):
    text, (tokenizer, vocabulary) = "<s> a </s> b <pad>", passed_on(sides(shards))
    assert not {0, 1, 2} & {*tokenizer.tokenize([text])[0][0], *vocabulary.encode_targets([text], [text])[0][0][1:-1]}
    assert 0 not in passed_on(read(shards)).encode_for_y([text])[0][0]


def test_an_empty_solution_is_a_whole_target_and_gives_the_y_encoder_a_token(shards):
    ((target, is_cut),), ((y_ids, _),) = sides(shards)[1].encode_targets([""], [""]), read(shards).encode_for_y([""])
    assert (target.tolist(), is_cut, y_ids.tolist()) == ([0, 1], False, [0])


def test_the_marker_survives_a_lossy_tokenizer_and_a_cut_source_keeps_its_special_tokens(source, tmp_path):
    prep(
        "build", source, "--out", tmp_path, "--encoder", MINILM, WORD_PIECES, "--features=none", "--max_source_tokens=5"
    )
    tokenizer, vocabulary = sides(tmp_path)
    ((target, _),) = vocabulary.encode_targets(["First\n\nthink"], ["Then answer"])
    assert vocabulary.decode_target(target[1:-1].tolist()) == ("first think", "then answer")
    ((ids, cut),) = tokenizer.tokenize(["one two three four"])
    assert (read(tmp_path).main.decode(ids, False), cut) == ("[CLS] one two three [SEP]", True)


@pytest.mark.parametrize("name", [MINILM, slow("distilbert/distilgpt2"), slow("google-t5/t5-small")])
def test_no_kind_of_tokenizer_finds_a_control_token_in_text(source, tmp_path, name):
    prep("build", source, "--out", tmp_path, "--encoder", name, "--vocabulary", name, "--features=none")
    tokenizer, vocabulary = sides(tmp_path)
    controls = [vocabulary.ids.bos, vocabulary.ids.eos]
    text = "a {} b{}c".format(*map(read(tmp_path).main.id_to_token, controls))
    ((plain, _), (source, _)), ((target, _),) = (
        tokenizer.tokenize(["a", text]),
        vocabulary.encode_targets([text], [text]),
    )
    assert np.isin(source, controls).sum() == np.isin(plain, controls).sum()
    assert np.isin(target, controls).sum() == 2


def test_a_control_token_that_is_also_an_ordinary_piece_comes_back_as_typed():
    pieces = [("<unk>", 0), ("</s>", 0), *((character, -5) for character in "\u2581ab</s>")]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    vocabulary = Vocabulary(tokenizer, TextFormat(1, 1, None, 99, 99))
    ((target, _),) = vocabulary.encode_targets([""], ["a</s>b </s>"])
    assert 1 not in target[1:-1]
    assert vocabulary.decode_target(target[1:-1].tolist()) == ("", "a</s>b </s>")
