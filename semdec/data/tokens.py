"""Text to ids and back, in the one way that building, training and generating share."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from semdec.config import Y_MAX_TOKENS
from semdec.data.manifest import Manifest, TextFormat
from semdec.data.shards import ID
from semdec.data.storage import Place
from semdec.errors import SemdecError, summary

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
        probe = main.encode("a")
        own = [at for at, sequence in enumerate(probe.sequence_ids) if sequence is not None] or [len(probe) // 2]
        self._before, self._after = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]
        # A Unigram model has "</s>" among its own pieces, and finds it in text all the same.
        controls = {i: main.id_to_token(i) for i in (text.bos_id, text.eos_id, *self._before, *self._after)}
        self._spelled = {i: list(chain(*_encode(main, list(token)))) for i, token in controls.items() if token}
        self.marker = self._ids([text.marker or ""])[0]

    @staticmethod
    def of_shards(folder: Place, manifest: Manifest) -> "Tokenizers":
        main, y = (Tokenizer.from_buffer(manifest.read_file(folder, name)) for name in TOKENIZER_FILES)
        return Tokenizers(main, y, manifest.text)

    @staticmethod
    def read(folder: Path, text: TextFormat) -> "Tokenizers":
        try:
            main, y = (Tokenizer.from_buffer((folder / name).read_bytes()) for name in TOKENIZER_FILES)
        except (ValueError, OSError) as error:
            raise SemdecError(f"cannot read the tokenizers in {folder}: {summary(error)}.", "Copy it again.") from error
        return Tokenizers(main, y, text)

    def files(self) -> dict[str, bytes]:
        return {name: t.to_str().encode() for name, t in zip(TOKENIZER_FILES, (self.main, self.y), strict=True)}

    @property
    def vocab_size(self) -> int:
        return self.main.get_vocab_size()

    def sources(self, problems: Sequence[str]) -> list[Tokenized]:
        """The encoder's input, with the special tokens that its tokenizer adds."""
        room = self.text.max_source_tokens - len(self._before) - len(self._after)
        return [(np.array(self._before + ids[:room] + self._after, ID), len(ids) > room) for ids in self._ids(problems)]

    def latest(self, turns: Sequence[str]) -> str:
        """A conversation from its oldest turn on that lets it fit, or else its last turn alone."""

        def fits(start: int) -> bool:
            return not self.sources(["\n\n".join(turns[start:])])[0][1]

        return "\n\n".join(turns[bisect_left(range(len(turns) - 1), True, key=fits) :])

    def targets(self, thinkings: Sequence[str], solutions: Sequence[str]) -> list[Tokenized]:
        """BOS, thinking, marker, solution, EOS. The end of the thinking is the first thing to be cut."""
        room = self.text.max_target_tokens - 2
        targets = []
        for thinking, solution in zip(self._ids(thinkings), self._ids(solutions), strict=True):
            kept = thinking[: max(0, room - len(solution) - len(self.marker))]
            body = (kept + self.marker if kept else []) + solution[:room]
            cut = len(kept) < len(thinking) or len(solution) > room
            targets.append((np.array([self.text.bos_id, *body, self.text.eos_id], ID), cut))
        return targets

    def ys(self, solutions: Sequence[str]) -> list[Tokenized]:
        return [(np.array(ids[:Y_MAX_TOKENS], ID), len(ids) > Y_MAX_TOKENS) for ids in _encode(self.y, solutions)]

    def read_target(self, ids: list[int], finished: bool = True) -> tuple[str, str]:
        """Thinking and solution, from a target without its BOS and EOS. One cut before its marker is all thinking."""
        width = len(self.marker)
        at = next((at for at in range(len(ids)) if width and ids[at : at + width] == self.marker), None)
        if at is None:
            thinking, solution = (ids, []) if width and not finished else ([], ids)
        else:
            thinking, solution = ids[:at], ids[at + width :]
        return self.main.decode(thinking, False), self.main.decode(solution, False)

    def as_written(self, texts: Sequence[str]) -> list[str]:
        """What is left of each text after the tokenizer, which is all that the decoder could write of it."""
        return self.main.decode_batch(self._ids(texts), False)

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids with no control token among them."""
        spelled = self._spelled
        return [
            ids if spelled.keys().isdisjoint(ids) else [piece for i in ids for piece in spelled.get(i, [i])]
            for ids in _encode(self.main, texts)
        ]


def _encode(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
