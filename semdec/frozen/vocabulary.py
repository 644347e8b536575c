"""The decoder's vocabulary: converting between an answer's texts and its target, which is its token ids."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Tokenizer

from semdec.errors import SemdecError
from semdec.frozen.retokenizer import CANCEL_SPACE
from semdec.frozen.token_bytes import bytes_of_tokens, decode_whole_characters
from semdec.frozen.tokens import PlainTokenizer, Tokenized
from semdec.shards.manifest import EMBEDDING_FILE, Manifest, TextFormat
from semdec.shards.samples import ID_DTYPE
from semdec.shards.storage import PathOrUrl

if TYPE_CHECKING:  # `semdec-prep inspect` reads targets without waiting for torch
    from torch import Tensor

BYTE_LEVEL = "distilbert/distilgpt2", "2290a62682d06624634c1f46a6ad5be0f47f38aa"
"""The name and the revision of the default vocabulary, for encoders whose tokenizer cannot represent the targets."""

MARKER = "\n[Solution]"
"""The text that separates the thinking from the solution in a target.

It is ordinary words, because the embedding matrix is frozen and some tokenizers drop line breaks. No token in it
repeats, because a one-layer decoder counts badly and gets stuck in a marker such as "====".
"""

ANY_WORD_START = -2
"""The value that stands, in place of an id at the end of a forced start, for any token that begins with a space."""


@dataclass(frozen=True)
class TokenIds:
    """The token ids that generation treats specially."""

    bos: int
    eos: int
    vocab_size: int
    """The tokenizer's size. The embedding matrix may be larger, and ids from here on are never generated."""
    controls: tuple[int, ...] = ()
    """The control tokens, such as [CLS], which are never generated although a copy head sees them in the source."""


class Vocabulary:
    """Converts answers to targets and back. A target is BOS, the thinking, the marker, the solution and EOS."""

    def __init__(self, tokenizer: Tokenizer, text: TextFormat) -> None:
        self.max_tokens = text.max_target_tokens
        self._tokenizer = tokenizer
        self._plain = PlainTokenizer(tokenizer, text)
        self._marker = self._plain.encode([text.marker or ""])[0]
        controls = tuple(self._plain.control_ids - {text.eos_id})
        self.ids = TokenIds(text.bos_id, text.eos_id, tokenizer.get_vocab_size(), controls)

    def encode_targets(self, thinkings: Sequence[str], solutions: Sequence[str]) -> list[Tokenized]:
        """Tokenize answers as targets. An answer without thinking has no marker.

        An answer that is too long loses the end of its thinking first. A solution that is cut gets no EOS, or the
        decoder would learn to stop in mid-sentence.
        """
        limit = self.max_tokens - 2  # BOS and EOS take two
        targets = []
        for thinking, solution in zip(self._plain.encode(thinkings), self._plain.encode(solutions), strict=True):
            kept_thinking = thinking[: max(0, limit - len(solution) - len(self._marker))]
            ids = [self.ids.bos]
            if kept_thinking:
                ids += kept_thinking + self._marker
            ids += [*solution, self.ids.eos][: limit + 1]
            is_cut = len(kept_thinking) < len(thinking) or len(solution) > limit
            targets.append(Tokenized(np.array(ids, ID_DTYPE), is_cut))
        return targets

    def has_unknown(self, target: np.ndarray) -> bool:
        """Return whether a target has the unknown token, such as [UNK], between its BOS and its EOS."""
        return self._unknown_id is not None and self._unknown_id in target.tolist()[1:-1]

    def decode_target(self, ids: list[int], finished: bool = True) -> tuple[str, str]:
        """Decode a target without its BOS and EOS into its thinking and its solution.

        If the marker is absent, the text is the solution. In an unfinished answer of a model that thinks, it is the
        thinking. An unfinished answer may stop inside a marker, whose beginning is then left out.
        """
        marker_start = self._find_marker(ids)
        thinking: list[int] = []
        solution: list[int] = []
        if marker_start is not None:
            thinking = ids[:marker_start]
            solution = ids[marker_start + len(self._marker) :]
        elif self._marker and not finished:
            return self._decode_unfinished(self._strip_partial_marker(ids)), ""
        else:
            solution = ids
        decode_solution = self._decode if finished else self._decode_unfinished
        return self._decode(thinking), decode_solution(solution)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """The bytes of each token, by id. BOS, EOS and the other control tokens have none."""
        all_bytes = bytes_of_tokens(self._tokenizer)
        for token_id in self._plain.control_ids:
            all_bytes[token_id] = b""
        return all_bytes

    def spell(self, ids: np.ndarray) -> bytes:
        """Return the bytes of a target's tokens, which are what a CTC head learns to write."""
        return b"".join(self.token_bytes[token_id] for token_id in ids.tolist())

    def to_text(self, spelled: bytes) -> str:
        """Undo `spell`: return the text as the tokenizer would decode it, without any bytes that make no character."""
        return self.round_trip([spelled.decode(errors="ignore").strip()])[0]

    @cached_property
    def word_start_ids(self) -> np.ndarray:
        """The ids of the tokens that begin with a space when they follow a word."""
        (word_ids,) = self._plain.encode(["a"])
        word_and_space = self._decode(word_ids) + " "
        texts = self._tokenizer.decode_batch([[*word_ids, token_id] for token_id in range(self.ids.vocab_size)], False)
        return np.flatnonzero([text.startswith(word_and_space) for text in texts])

    def encode_starts(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize the texts that answers are forced to start with.

        In a target, a space is part of the next word's token. So a final space becomes `ANY_WORD_START`.
        """
        all_ids = self._plain.encode([text.removesuffix(" ") for text in texts])
        for text, ids in zip(texts, all_ids, strict=True):
            if text.endswith(" ") and len(self.word_start_ids):
                ids.append(ANY_WORD_START)
            if self._unknown_id in ids:
                raise SemdecError(f"the model's tokenizer cannot write the start {text[:40]!r}.", "Give another.")
            if len(ids) >= self.max_tokens:
                raise SemdecError(f"a start is past the model's limit of {self.max_tokens} tokens.", "Shorten it.")
        return all_ids

    def round_trip(self, texts: Sequence[str], cut: bool = False) -> list[str]:
        """Tokenize and decode the texts, which gives the closest that a decoder can come to them.

        With `cut`, they are also truncated to the token limit.
        """
        limit = self.max_tokens - 1 if cut else None
        return [
            self._decode_unfinished(ids[:limit]) if limit and len(ids) > limit else self._decode(ids)
            for ids in self._plain.encode(texts)
        ]

    def _decode(self, ids: list[int]) -> str:
        return decode_whole_characters(self._tokenizer, ids)

    def _decode_unfinished(self, ids: list[int]) -> str:
        return self._decode(ids).rstrip(CANCEL_SPACE)

    def _strip_partial_marker(self, ids: list[int]) -> list[int]:
        """Remove the last ids if they could be the beginning of the marker."""
        for length in range(len(self._marker) - 1, 0, -1):
            if ids[-length:] == self._marker[:length]:
                return ids[:-length]
        return ids

    def _find_marker(self, ids: list[int]) -> int | None:
        if not self._marker:
            return None
        length = len(self._marker)
        return next((start for start in range(len(ids)) if ids[start : start + length] == self._marker), None)

    @cached_property
    def _unknown_id(self) -> int | None:
        model = json.loads(self._tokenizer.to_str())["model"]
        return self._tokenizer.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")


def special_ids(hf_tokenizer: Any, num_embeddings: int) -> tuple[int, int]:
    """Return the ids that start and end a target. If the tokenizer lacks BOS or EOS, another special token serves."""

    def first_available(*names: str) -> int:
        for name in names:
            token_id = getattr(hf_tokenizer, f"{name}_token_id", None)
            if token_id is not None and token_id < num_embeddings:
                return token_id
        raise SemdecError("the encoder's tokenizer has no token that could end a text.", "Give it an `eos_token`.")

    eos_choices = "eos", "sep", "pad", "bos", "cls", "mask", "unk"
    return first_available("bos", "cls", "pad", *eos_choices), first_available(*eos_choices)


def embedding_matrix_of(model: Any) -> "Tensor":
    """Return a pretrained model's input embedding matrix, of shape (vocabulary, width)."""
    embedding = getattr(getattr(model, "backbone", None), "embedding", None)  # Semantic-Lite-2's interface
    if not embedding and not hasattr(model, "get_input_embeddings"):  # a text tower in transformers 4
        embedding = next(module for module in model.modules() if hasattr(module, "num_embeddings"))
    return (embedding or model.get_input_embeddings()).weight


def read_embedding_matrix(folder: PathOrUrl, manifest: Manifest) -> "Tensor":
    """Read the embedding matrix that a shard set stores."""
    from safetensors.torch import load

    return load(manifest.read_file(folder, EMBEDDING_FILE))["table"]
