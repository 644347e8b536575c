from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from semdec.data.manifest import Manifest
from semdec.data.tokens import Tokenizers
from tests.support import MINILM, prep

TEXT = st.text(st.characters(codec="utf-8"), max_size=30)


@pytest.fixture(scope="module")
def tokenizers(shards):
    return Tokenizers.read(shards, Manifest.read(shards).text)


@given(thinking=TEXT, solution=TEXT.filter(bool), limit=st.integers(3, 120))
def test_a_target_fits_its_limit_and_loses_its_thinking_first(tokenizers, thinking, solution, limit):
    limited = Tokenizers(tokenizers.main, tokenizers.y, replace(tokenizers.text, max_target_tokens=limit))
    ((whole, _),), ((ids, cut),) = (t.targets([thinking], [solution]) for t in (tokenizers, limited))
    solution_ids = tokenizers.main.encode(solution).ids[: limit - 2]

    assert tokenizers.read_target(whole[1:-1].tolist()) == (thinking, solution)
    assert cut == (len(whole) > limit)
    assert len(ids) <= limit
    assert ids[0] == 0
    assert ids[-len(solution_ids) - 1 :].tolist() == [*solution_ids, 1]


def test_a_control_token_in_a_users_text_is_text(tokenizers):
    text = "<s> a </s> b <pad>"
    assert not {0, 1, 2} & {*tokenizers.sources([text])[0][0], *tokenizers.targets([text], [text])[0][0][1:-1]}
    assert 0 not in tokenizers.ys([text])[0][0]


def test_the_marker_survives_a_lossy_tokenizer_and_a_cut_source_keeps_its_special_tokens(source, tmp_path):
    prep("build", source, "--out", tmp_path, "--encoder", MINILM, "--features=none", "--max_source_tokens=5")
    tokenizers = Tokenizers.read(tmp_path, Manifest.read(tmp_path).text)
    ((target, _),) = tokenizers.targets(["First\n\nthink"], ["Then answer"])
    assert tokenizers.read_target(target[1:-1].tolist()) == ("first think", "then answer")
    ((ids, cut),) = tokenizers.sources(["one two three four"])
    assert (tokenizers.main.decode(ids, False), cut) == ("[CLS] one two three [SEP]", True)


@pytest.mark.parametrize("name", [MINILM, "distilbert/distilgpt2", "google-t5/t5-small"])
def test_no_kind_of_tokenizer_finds_a_control_token_in_text(source, tmp_path, name):
    prep("build", source, "--out", tmp_path, "--encoder", name, "--features=none")
    tokenizers = Tokenizers.read(tmp_path, Manifest.read(tmp_path).text)
    controls = [tokenizers.text.bos_id, tokenizers.text.eos_id]
    text = "a {} b{}c".format(*map(tokenizers.main.id_to_token, controls))
    ((plain, _), (source, _)), ((target, _),) = tokenizers.sources(["a", text]), tokenizers.targets([text], [text])
    assert np.isin(source, controls).sum() == np.isin(plain, controls).sum()
    assert np.isin(target, controls).sum() == 2
