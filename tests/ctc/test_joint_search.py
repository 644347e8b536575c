"""The joint search, checked against a list of all texts."""

from math import log
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from semdec import SemdecError
from semdec.device.layout import pack_padded
from semdec.frozen.language_model import LanguageModel
from semdec.inference.ctc import byte_scorer, search, utf8
from semdec.inference.ctc.search import JointSearch, WeightedModel
from semdec.inference.ctc.steps import DecoderSteps, LanguageModelSteps
from semdec.inference.ctc.token_models import Autoregressive, Unigram
from semdec.inference.ctc.trie import TokenTrie
from semdec.models.ctc import BLANK, certain_blank
from semdec.models.head import Candidates
from tests.ctc.made_up import save_language_model
from tests.inference.test_search import BOS, EOS, Case
from tests.oracle.ctc import exhaustive_texts, tokenizations

CPU = torch.device("cpu")
# Each text has at most one tokenization, although its beginning may have several.
UNAMBIGUOUS = [b"", b"", b"", b"a", b"ab", b"bb", b"\xc3", b"\xa9", b""]
AMBIGUOUS = [b"", b"", b"a", b"b", b"ab", b"AB", b"Ba", b"abb", "é".encode()]


def random_outputs(seed, lengths, symbols=b"ab\xc3\xa9"):
    torch.manual_seed(seed)
    logits = torch.full((len(lengths), max(lengths), 257), -torch.inf)
    logits[:, :, [*symbols, BLANK]] = 2 * torch.randn(len(lengths), max(lengths), len(symbols) + 1)
    is_real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.where(is_real[:, :, None], logits.log_softmax(2), certain_blank(CPU))


@pytest.fixture(scope="module", autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def unpruned(log_probs, models, bonus):
    with (
        patch.object(search, "MARGIN", 500),
        patch.multiple(byte_scorer, ESCAPE_PROBABILITY=1e-60, NEGLIGIBLE_SHARE=0, MAX_CUTS=9),
    ):
        return JointSearch(log_probs, models, bonus, num_beams=400).run()


def assert_ranks_all(found, scores):
    assert scores
    expected = sorted(scores, key=scores.get, reverse=True)
    assert [transcript.text for transcript in found[: len(expected)]] == expected
    assert [transcript.score for transcript in found[: len(expected)]] == pytest.approx(
        [scores[text] for text in expected], abs=1e-4
    )


def decoder_model(case, token_bytes):
    context = case.decoder.context(case.a, *pack_padded(case.b, case.mask))
    steps = DecoderSteps(case.decoder, case.decoder.head(case.embeddings, 0), BOS, context)
    return Autoregressive(TokenTrie(token_bytes, [EOS], False, CPU), steps, len(case.a))


@given(st.integers(0, 999), st.lists(st.integers(1, 5), min_size=1, max_size=3))
def test_ctc_alone_gives_every_valid_text_its_sum_over_paths(seed, lengths):
    log_probs = random_outputs(seed, lengths)
    for found, outputs in zip(unpruned(log_probs, [], 0), log_probs, strict=True):
        texts = exhaustive_texts(outputs)
        assert_ranks_all(found, texts)
        assert len(found) == len(texts)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "settings", [{}, {"block": "modern"}, {"block": "modern", "conditioning": "b_only", "head": "untied"}], ids=str
)
def test_with_the_decoder_it_equals_an_exhaustive_search(settings, seed):
    case = Case(problems=3, **settings)
    log_probs = random_outputs(seed, [5, 2, 4])
    all_found = unpruned(log_probs, [WeightedModel(decoder_model(case, UNAMBIGUOUS), 0.7)], bonus=0.4)
    for problem, found in enumerate(all_found):
        plain = case.plain(problem)
        scores = {}
        for text, by_ctc in exhaustive_texts(log_probs[problem]).items():
            for ids in tokenizations(text, UNAMBIGUOUS):
                by_decoder = sum(float(plain([ids[:at]])[0, token]) for at, token in enumerate([*ids, EOS]))
                scores[text] = by_ctc + 0.7 * by_decoder + 0.4 * len(text)
        assert_ranks_all(found, scores)


@pytest.mark.parametrize("seed", range(5))
def test_the_unigram_model_adds_up_all_tokenizations_in_any_case(seed):
    log_probs = random_outputs(seed, [5], b"aBb")
    unigram = Unigram(TokenTrie(AMBIGUOUS, [EOS], True, CPU), 1)
    chances = 1 / (torch.arange(len(AMBIGUOUS), dtype=torch.float64) + 100)
    chances /= chances[1:].sum()  # BOS is never written
    scores = {}
    for text, by_ctc in exhaustive_texts(log_probs[0]).items():
        ways = tokenizations(text.lower(), [token.lower() for token in AMBIGUOUS])
        scores[text] = by_ctc + 0.5 * log(sum(chances[[*ids, EOS]].prod() for ids in ways))
    assert_ranks_all(unpruned(log_probs, [WeightedModel(unigram, 0.5)], 0)[0], scores)


def test_a_token_that_the_decoder_has_no_logit_for_has_its_share_of_the_unigram_model():
    case, seen = Case(problems=1, block="modern"), torch.tensor([EOS, 3, 5])
    head = case.decoder.head(case.embeddings, 0, Candidates(seen, torch.zeros(3)))
    steps = DecoderSteps(case.decoder, head, BOS, case.decoder.context(case.a, *pack_padded(case.b, case.mask)))
    trie = TokenTrie(UNAMBIGUOUS, [EOS], False, CPU)
    model, ranks = Autoregressive(trie, steps, 1, unigram_share=0.25), torch.arange(6)

    zipf = 1 / (trie.sorted_ids + 100)
    by_decoder = torch.zeros(9).index_put((seen,), case.plain(0)([()])[0, seen].softmax(0))[trie.sorted_ids]
    expected = 0.75 * by_decoder + 0.25 * zipf / zipf.sum()
    torch.testing.assert_close(model.probability(model.first_rows, ranks, ranks + 1).float(), expected)


def test_at_its_defaults_it_finds_the_best_text_whatever_shares_its_batch():
    case, log_probs = Case(problems=5, block="modern"), random_outputs(0, [5, 1, 4, 5, 3])
    best = [found[0] for found in unpruned(log_probs, [WeightedModel(decoder_model(case, UNAMBIGUOUS), 0.4)], 0.5)]
    found = JointSearch(log_probs, [WeightedModel(decoder_model(case, UNAMBIGUOUS), 0.4)], 0.5, 8).run()
    assert [texts[0].text for texts in found] == [transcript.text for transcript in best]

    case.a, case.b, case.mask = case.a[2:3], case.b[2:3], case.mask[2:3]
    (alone,) = JointSearch(log_probs[2:3, :4], [WeightedModel(decoder_model(case, UNAMBIGUOUS), 0.4)], 0.5, 8).run()
    assert [transcript.text for transcript in alone] == [transcript.text for transcript in found[2]]


def test_ctc_can_write_what_no_token_spells():
    logits = 20 * torch.eye(257)[list(b"azab")]
    model = WeightedModel(decoder_model(Case(problems=1), UNAMBIGUOUS), 0.4)
    assert JointSearch(logits.log_softmax(1)[None], [model], 0, 8).run()[0][0].text == b"azab"


@given(
    st.lists(st.sampled_from(b"a\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xe0\xe1\xed\xf0\xf1\xf4\xf5"), max_size=4), st.text()
)
def test_the_automaton_accepts_exactly_what_python_decodes(tail, text):
    table = utf8.transitions().tolist()
    for data in (bytes(tail[:length]) for length in range(5)):
        state = utf8.BETWEEN_CHARACTERS
        for symbol in (*text.encode(), *data, utf8.END):
            state = state if state == utf8.INVALID else table[state][symbol]
        assert (state != utf8.INVALID) == (data.decode(errors="ignore").encode() == data)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_language_model_predicts_each_branch_as_if_it_were_alone(tmp_path, encoder, kind):
    plain = save_language_model(tmp_path, encoder, kind)
    language_model = LanguageModel(str(tmp_path), False, CPU, torch.float32)
    trie = TokenTrie(language_model.token_bytes, language_model.end_ids, True, CPU)
    model = Autoregressive(trie, LanguageModelSteps(language_model), 2)
    live = dict.fromkeys(model.first_rows.tolist(), (0,))
    for _ in range(7):  # some branches grow, some wait and some are dropped, so rows and slots are reused
        rows = torch.tensor(list(live))
        parents, tokens = rows[torch.randint(len(rows), (3,))], torch.randint(320, (3,))
        new_rows = model.extend(parents, tokens, rows)
        grown = zip(new_rows.tolist(), parents.tolist(), tokens.tolist(), strict=True)
        live = dict(list(live.items())[-2:]) | {row: (*live[parent], token) for row, parent, token in grown}
        for row, ids in live.items():
            expected = plain(torch.tensor([ids])).logits[0, -1].softmax(0)[trie.sorted_ids]
            ranks = torch.arange(len(expected))
            torch.testing.assert_close(model.probability(torch.tensor(row), ranks, ranks + 1).float(), expected)
    assert max(live) < 2 + 5


def test_a_model_that_is_not_causal_is_refused(bert):
    with pytest.raises(SemdecError, match="is no causal language model"):
        LanguageModel(str(bert), False, CPU, torch.float32)
