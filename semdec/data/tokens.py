"""Text to ids and back, in the one way that building, training and generating share."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from semdec.config import Y_MAX_TOKENS
from semdec.data.manifest import TextFormat
from semdec.data.shards import ID
from semdec.errors import SemdecError, summary
from semdec.files import write_atomically

# Plain words, because some tokenizers drop line breaks and none may get a new token: the table is frozen.
# No token in it repeats: a one-layer decoder is bad at counting, and gets stuck in a marker like "====".
MARKER = "\n[Solution]"
TOKENIZER_FILES = ("tokenizer.json", "y_tokenizer.json")

Tokenized = tuple[np.ndarray, bool]
"""Ids, and whether a limit cut them."""


class Tokenizers:
    def __init__(self, main: Tokenizer, y: Tokenizer, text: TextFormat) -> None:
        self.main, self.y, self.text = main, y, text
        for tokenizer in (main, y):
            tokenizer.no_padding()
            tokenizer.no_truncation()
            tokenizer.encode_special_tokens = True  # "<|endoftext|>" in a user's text is text
        self.marker: list[int] = main.encode(text.marker or "", add_special_tokens=False).ids

    @staticmethod
    def read(folder: Path, text: TextFormat) -> "Tokenizers":
        try:
            main, y = (Tokenizer.from_str((folder / name).read_text("utf-8")) for name in TOKENIZER_FILES)
        except Exception as error:  # the library raises nothing narrower
            raise SemdecError(f"cannot read the tokenizers in {folder}: {summary(error)}.", "Copy it again.") from error
        return Tokenizers(main, y, text)

    def write(self, folder: Path) -> None:
        for name, tokenizer in zip(TOKENIZER_FILES, (self.main, self.y), strict=True):
            write_atomically(folder / name, tokenizer.to_str())

    @property
    def vocab_size(self) -> int:
        return self.main.get_vocab_size()

    def sources(self, problems: Sequence[str]) -> list[Tokenized]:
        """The encoder's input, with the special tokens that its tokenizer adds."""
        room = self.text.max_source_tokens - self.main.num_special_tokens_to_add(False)
        sources = []
        for encoding in self.main.encode_batch_fast(problems, add_special_tokens=False):
            cut = len(encoding) > room
            encoding.truncate(room)
            sources.append((np.array(self.main.post_process(encoding).ids, ID), cut))
        return sources

    def targets(self, thinkings: Sequence[str], solutions: Sequence[str]) -> list[Tokenized]:
        """BOS, thinking, marker, solution, EOS. The end of the thinking is the first thing to be cut."""
        room = self.text.max_target_tokens - 2
        targets = []
        for thinking, solution in zip(_ids(self.main, thinkings), _ids(self.main, solutions), strict=True):
            kept = thinking[: max(0, room - len(solution) - len(self.marker))]
            body = (kept + self.marker if kept else []) + solution[:room]
            cut = len(kept) < len(thinking) or len(solution) > room
            targets.append((np.array([self.text.bos_id, *body, self.text.eos_id], ID), cut))
        return targets

    def ys(self, solutions: Sequence[str]) -> list[Tokenized]:
        return [(np.array(ids[:Y_MAX_TOKENS], ID), len(ids) > Y_MAX_TOKENS) for ids in _ids(self.y, solutions)]

    def read_target(self, ids: list[int]) -> tuple[str, str]:
        """Thinking and solution, from a target without its BOS and EOS. With no marker, all of it is the solution."""
        width = len(self.marker)
        at = next((at for at in range(len(ids)) if width and ids[at : at + width] == self.marker), None)
        thinking, solution = ([], ids) if at is None else (ids[:at], ids[at + width :])
        return self.main.decode(thinking, False), self.main.decode(solution, False)


def _ids(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
