"""An answer shows only whole characters and no marker, wherever it is cut, with any kind of tokenizer."""

import copy
import pickle
from functools import cache

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from transformers import AutoTokenizer

from semdec.frozen.retokenizer import Retokenizer, with_uniform_words
from semdec.frozen.tokens import SourceTokenizer, Tokenizers
from semdec.frozen.vocabulary import ANY_WORD_START, BYTE_LEVEL, MARKER, Vocabulary
from semdec.inference.answers import AnswerParser
from semdec.inference.generator import Hypothesis
from semdec.shards.manifest import TextFormat
from tests.support import MINILM

EXACT_KINDS = "byte-level", "uniform", "byte fallback"
PIECES = st.sampled_from(["a", "Bo", "1", " ", "(", '"', "\n", "é", "北", "🙂", "\ufffd", "<|endoftext|>", "[MASK]"])
TEXTS = st.lists(PIECES, max_size=8).map("".join)


@cache
def tokenizer(kind):
    if kind == "byte fallback":
        tokens = ["</s>", " ", *(f"<0x{byte:02X}>" for byte in range(256))]
        result = Tokenizer(BPE({token: number for number, token in enumerate(tokens)}, [], byte_fallback=True))
        result.decoder = decoders.ByteFallback()
        return result
    if kind == "uniform":
        return with_uniform_words(tokenizer("byte-level"))
    return AutoTokenizer.from_pretrained(MINILM if kind == "word pieces" else BYTE_LEVEL[0]).backend_tokenizer


def text_format(kind):
    end = {"byte fallback": 0, "word pieces": 102}.get(kind, 50256)
    return TextFormat(end, end, MARKER, 64, 512)


@cache
def vocabulary(kind):
    return Vocabulary(tokenizer(kind), text_format(kind))


@pytest.mark.parametrize("kind", EXACT_KINDS)
@given(thinking=TEXTS.filter(str.strip), solution=TEXTS)
@example(thinking="(Bo🙂", solution="<|endoftext|>\ufffd北(Bo")
def test_a_cut_answer_is_a_beginning_of_the_whole_one_and_its_pieces_add_up(kind, thinking, solution):
    parser = AnswerParser(vocabulary(kind))
    ((target, _),) = vocabulary(kind).encode_targets([thinking], [solution])
    beginnings = [target[1:end].tolist() for end in range(2, len(target) + 1)]
    for ids in beginnings:
        answer = parser.parse(Hypothesis(tuple(ids), (0.0,) * len(ids)))
        assert thinking.startswith(answer.thinking)
        assert solution.startswith(answer.solution)
    for count in (len(beginnings) // 2, len(beginnings) - 1, len(beginnings)):
        ids = beginnings[count - 1]
        answer = parser.parse(Hypothesis(tuple(ids), (0.0,) * len(ids)))
        assert "".join(parser.stream_text(beginnings[:count])) == str(answer)
    assert (answer.thinking, answer.solution) == (thinking, solution)


@pytest.mark.parametrize("kind", EXACT_KINDS)
def test_half_a_character_is_left_out_of_the_middle_of_an_answer_too(kind):
    broken, rest = (tokenizer(kind).encode(text).ids for text in ("a🙂", " \ufffd北"))
    assert vocabulary(kind).decode_target(broken[:-1] + rest)[1].replace(" ", "") == "a\ufffd北"


@pytest.mark.parametrize("kind", [*EXACT_KINDS, "word pieces"])
def test_a_start_that_ends_in_a_space_leaves_it_to_the_next_token(kind):
    start, whole = vocabulary(kind).encode_starts(["the red ", "the red door"])
    (long_word,) = vocabulary(kind).encode_starts(["reddishness"])
    assert start == [*whole[: len(start) - 1], ANY_WORD_START]
    assert whole[len(start) - 1] in vocabulary(kind).word_start_ids
    assert long_word[-1] not in vocabulary(kind).word_start_ids


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_duplicate_of_each_tokenizer_reads_control_tokens_as_text(duplicate):
    text, texts = text_format("uniform"), ["a [MASK] <|endoftext|> [SEP]b"]
    tokenizers = Tokenizers(tokenizer("uniform"), tokenizer("word pieces"), tokenizer("word pieces"))
    source_tokenizer = SourceTokenizer(tokenizers, text, None)
    sources = source_tokenizer.tokenize(texts)
    for original, tokenize in (
        (tokenizers, lambda x: x.encode_for_y(texts)),
        (source_tokenizer, lambda x: x.tokenize(texts)),
        (Retokenizer(tokenizers, text, None), lambda x: x.retokenize(texts, sources)),
        (vocabulary("uniform"), lambda x: x.encode_targets(texts, texts)),
    ):
        assert tokenize(duplicate(original))[0].ids.tolist() == tokenize(original)[0].ids.tolist()
    assert duplicate(vocabulary("uniform")).round_trip(texts) == texts
