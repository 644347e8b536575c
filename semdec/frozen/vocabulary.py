"""The vocabulary: what the decoder writes with. It is a tokenizer, its special ids and a frozen table."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from tokenizers import Tokenizer

from semdec.errors import SemdecError
from semdec.frozen.tokens import PlainTokenizer, Tokenized
from semdec.shards.manifest import EMBEDDING_FILE, Manifest, TextFormat
from semdec.shards.samples import ID
from semdec.shards.storage import PathOrUrl

if TYPE_CHECKING:  # `semdec-prep inspect` reads targets without waiting for torch
    from torch import Tensor

# Plain words, because some tokenizers drop line breaks and none may get a new token: the table is frozen.
# No token in it repeats: a one-layer decoder is bad at counting, and gets stuck in a marker like "====".
BYTE_LEVEL = "distilbert/distilgpt2", "2290a62682d06624634c1f46a6ad5be0f47f38aa"
"""The name and the revision of the vocabulary for targets that an encoder's own cannot write."""
MARKER = "\n[Solution]"


@dataclass(frozen=True)
class TokenIds:
    bos: int
    eos: int
    count: int
    """Rows of the table from here on are unknown to the tokenizer, and are never written."""
    controls: tuple[int, ...] = ()
    """Nor are these, which a copy head finds around its source."""


class Vocabulary:
    """An answer as a target, and back."""

    def __init__(self, tokenizer: Tokenizer, text: TextFormat) -> None:
        self.max_tokens = text.max_target_tokens
        self._tokenizer, self._plain = tokenizer, PlainTokenizer(tokenizer, text)
        controls = tuple(self._plain.controls - {text.eos_id})
        self.ids = TokenIds(text.bos_id, text.eos_id, tokenizer.get_vocab_size(), controls)
        self._marker = self._plain.ids([text.marker or ""])[0]

    def targets(self, thinkings: Sequence[str], solutions: Sequence[str]) -> list[Tokenized]:
        """BOS, thinking, marker, solution, EOS. The end of the thinking is the first thing to be cut.

        A solution that is cut has no EOS, or the decoder would learn to stop in mid-sentence.
        """
        room, targets = self.max_tokens - 2, []
        for thinking, solution in zip(self._plain.ids(thinkings), self._plain.ids(solutions), strict=True):
            kept = thinking[: max(0, room - len(solution) - len(self._marker))]
            body = (kept + self._marker if kept else []) + [*solution, self.ids.eos][: room + 1]
            cut = len(kept) < len(thinking) or len(solution) > room
            targets.append((np.array([self.ids.bos, *body], ID), cut))
        return targets

    def has_unknown(self, target: np.ndarray) -> bool:
        """Whether it has the token, such as [UNK], that stands for whatever the tokenizer cannot write."""
        return self._unknown is not None and self._unknown in target.tolist()[1:-1]

    @cached_property
    def _unknown(self) -> int | None:
        model = json.loads(self._tokenizer.to_str())["model"]
        return self._tokenizer.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")

    def read_target(self, ids: list[int], finished: bool = True) -> tuple[str, str]:
        """Thinking and solution, from a target without its BOS and EOS. One cut before its marker is all thinking."""
        width = len(self._marker)
        at = next((at for at in range(len(ids)) if width and ids[at : at + width] == self._marker), None)
        if at is None:
            thinking, solution = (ids, []) if width and not finished else ([], ids)
        else:
            thinking, solution = ids[:at], ids[at + width :]
        return self._tokenizer.decode(thinking, False), self._tokenizer.decode(solution, False)

    def without_open_marker(self, ids: list[int]) -> list[int]:
        """Without the last ids if they may be the start of the marker."""
        lengths = (n for n in range(len(self._marker) - 1, 0, -1) if ids[-n:] == self._marker[:n])
        return ids[: len(ids) - next(lengths, 0)]

    def starts(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of these beginnings of answers."""
        found = self._plain.ids(texts)
        for text, ids in zip(texts, found, strict=True):
            if ids and self._unknown in ids:
                raise SemdecError(f"the model's tokenizer cannot write the start {text[:40]!r}.", "Give another.")
            if len(ids) >= self.max_tokens:
                raise SemdecError(f"a start is past the model's limit of {self.max_tokens} tokens.", "Shorten it.")
        return found

    def as_written(self, texts: Sequence[str], cut: bool = False) -> list[str]:
        """What is left of each text after the tokenizer and, if `cut`, the limit: all that a decoder could write."""
        limit = self.max_tokens - 1 if cut else None
        return self._tokenizer.decode_batch([ids[:limit] for ids in self._plain.ids(texts)], False)


def special_ids(tokenizer: Any, rows: int) -> tuple[int, int]:
    """The ids that start and end a target: BOS and EOS, or what stands in for them among the table's rows."""

    def first(*names: str) -> int:
        for name in names:
            if (found := getattr(tokenizer, f"{name}_token_id", None)) is not None and found < rows:
                return found
        raise SemdecError("the encoder's tokenizer has no token that could end a text.", "Give it an `eos_token`.")

    ends = "eos", "sep", "pad", "bos", "cls", "mask", "unk"
    return first("bos", "cls", "pad", *ends), first(*ends)


def embedding_matrix_of(model: Any) -> "Tensor":
    """(V, H): a pretrained model's embedding table. Semantic-Lite-2 has it in a place of its own."""
    embedding = getattr(getattr(model, "backbone", None), "embedding", None)
    if not embedding and not hasattr(model, "get_input_embeddings"):  # a text tower in transformers 4
        embedding = next(module for module in model.modules() if hasattr(module, "num_embeddings"))
    return (embedding or model.get_input_embeddings()).weight


def read_embedding_matrix(folder: PathOrUrl, manifest: Manifest) -> "Tensor":
    """The same, as a shard set stores it."""
    from safetensors.torch import load

    return load(manifest.read_file(folder, EMBEDDING_FILE))["table"]
