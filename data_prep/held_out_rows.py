"""This module recognizes the rows of held-out inputs where a training input has them too."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from semdec.errors import SemdecError
from semdec.inputs.columns import Columns
from semdec.inputs.input import Input
from semdec.inputs.rows import Row
from semdec.inputs.split_lists import Clip, clip_of
from semdec.inputs.split_names import HELD_OUT_SPLITS
from semdec.shards.samples import text_hash


class HeldOutRows:
    """`HeldOutRows` knows the files of `--val`, and the text problems of the inputs that are named as held out.

    It reads those inputs only when it is first asked about a row that could be in them.
    """

    def __init__(self, val_inputs: list[Input], input_splits: dict[Input, str | None], columns: Columns) -> None:
        """`val_inputs` must not be training inputs too. `input_splits` has the split that each input is named for."""
        self._val_inputs = val_inputs
        self._input_splits = input_splits
        self._columns = columns
        has_training_input = "train" in input_splits.values()
        self._named_inputs = [
            data_input for data_input, split in input_splits.items() if has_training_input and split in HELD_OUT_SPLITS
        ]

    def contains(self, row: Row, data_input: Input) -> bool:
        """Return whether a row must not be trained on.

        That holds for a file of `--val`, whose folder may be inside the source's. It holds for a text problem only in
        an input that is named for no split, such as all.jsonl beside train.jsonl and test.jsonl.
        """
        if row.media:
            return bool(self._val_inputs) and clip_of(row.media) in self._val_clips
        is_checked = self._named_inputs and not row.features and not self._input_splits.get(data_input, "val")
        return bool(is_checked) and row.problem_hash in self._problem_hashes

    @cached_property
    def _val_clips(self) -> set[Clip]:
        rows = (row for data_input in self._val_inputs for row in data_input.read(self._columns))
        return {clip for row in rows if row.media and (clip := clip_of(row.media))}

    @cached_property
    def _problem_hashes(self) -> set[int]:
        columns = replace(self._columns, needs_solution=False, solution=None, thinking="", keep=None, group=None)
        hashes: set[int] = set()
        for data_input in self._named_inputs:
            with suppress(SemdecError):  # a test file may have other columns
                hashes.update(text_hash(row.text.problem) for row in data_input.read(columns))
        return hashes
