"""A sample is one row of the user's data after tokenizing and encoding. This module converts it to and from a tar."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from semdec.shards.index import INDEX, index_name, index_record, resize_records, stored_index_dtype
from semdec.shards.storage import Location
from semdec.shards.tar import decode_npy, encode_npy, encode_sample_members, end_of_archive, iter_members

# The dtypes in which a sample's arrays are stored.
ID_DTYPE = np.dtype("<i4")
FEATURE_DTYPE = np.dtype("<f2")
FP32_FEATURE_DTYPE = np.dtype("<f4")
DIGEST_DTYPE = np.dtype("<u8")

TEXT_MEMBER = "text.json"
"""The suffix of the one member of a sample that is not an array."""
_ANSWER_MEMBERS = "target.npy", TEXT_MEMBER, "y.npy"  # by name, these come after all the members of the problem
_WRITE_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class Text:
    """The three texts of a row. The model is given the problem, and generates the thinking and then the solution."""

    problem: str
    thinking: str
    solution: str


@dataclass(frozen=True)
class Sample:
    """A `Sample` holds one row's texts, token ids and features. `arrays.ARRAYS` gives each array's dtype and shape."""

    text: Text
    source: np.ndarray
    """The problem's token ids. If the problem is not text, this has one zero for each vector of Data B."""
    target: np.ndarray
    """The token ids that the decoder learns to generate, from BOS to EOS."""
    y: np.ndarray
    """The solution in the Y-Encoder's token ids."""
    a: np.ndarray | None = None
    """Data A, which is one vector for the whole problem."""
    b: np.ndarray | None = None
    """Data B, which is one vector for each token or frame of the problem."""
    b_scale: np.ndarray | None = None
    """The centres and step sizes that dequantize `b`, if `b` is int8."""
    digest: np.ndarray | None = None
    """The hash that identifies the problem, if the problem is a media file or precomputed features."""
    spelling: np.ndarray | None = None
    """The retokenized source: the problem in the decoder's vocabulary, if that differs from the encoder's.

    Each token has three numbers: its id, and the start and stop of the range of Data B vectors that covers it.
    """
    file: str = ""
    """The path of the problem's audio or image file. It does not affect `content_hash`."""
    kept: dict[str, str] = field(default_factory=dict)
    """The extra columns that the user asked to keep. They do not affect `content_hash`."""

    @property
    def display_problem(self) -> str:
        """The problem as a report displays it: its text, or else the path of its file."""
        return self.text.problem or self.file

    @property
    def problem_hash(self) -> int:
        return text_hash(self.text.problem) if self.digest is None else int(self.digest[0])

    def text_json(self) -> bytes:
        """Return the content of this sample's `text.json`."""
        values = dict(vars(self.text))
        if self.file:
            values["file"] = self.file
        if self.kept:
            values["kept"] = self.kept
        return json.dumps(values).encode()


def text_hash(text: str) -> int:
    return xxh3_64_intdigest(text.encode())


def content_hash(sample: Sample) -> int:
    """Hash a sample's texts, token ids and digest. Data A and Data B are left out."""
    text = sample.text
    lengths = len(sample.source), len(sample.target), len(sample.y)
    header = json.dumps([text.problem, text.thinking, text.solution, *lengths]).encode()
    arrays = sample.source, sample.target, sample.y, sample.digest, sample.spelling
    return xxh3_64_intdigest(header + b"".join(array.tobytes() for array in arrays if array is not None))


def _member_contents(sample: Sample) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """Return the contents of the tar members that hold a sample's problem, and of those that hold its answer."""
    problem = {TEXT_MEMBER: sample.text_json()}
    for name, value in vars(sample).items():
        if isinstance(value, np.ndarray):
            problem[f"{name}.npy"] = encode_npy(value)
    answer = {suffix: problem.pop(suffix) for suffix in _ANSWER_MEMBERS}
    return problem, answer


def decode_sample(raw: bytes) -> Sample:
    """Parse the tar members of one sample, whose checksum the caller has verified. The arrays are views of `raw`."""
    members = dict(iter_members(raw))
    texts = json.loads(bytes(members.pop(TEXT_MEMBER)))
    file = texts.pop("file", "")
    kept = texts.pop("kept", {})
    arrays = {suffix.removesuffix(".npy"): decode_npy(content) for suffix, content in members.items()}
    return Sample(Text(**texts), **arrays, file=file, kept=kept)


@dataclass
class _WrittenProblem:
    """The problem that a `ShardWriter` has written last."""

    contents: dict[str, bytes]
    key: str
    offset: int
    size: int
    hasher: xxh3_64
    """The state of a checksum after the problem's members."""
    references: int = 0
    """The number of answers that have been written after it."""


class ShardWriter:
    """A `ShardWriter` appends samples to a tar file, and collects their index records.

    With `shares_features`, consecutive samples of one problem form one WebDataset record. It has the problem's members
    once, then the first answer's, and then those of each further reference N, named "KEY.refN.target.npy" and so on.
    """

    def __init__(self, file: BinaryIO, key_prefix: str, shares_features: bool = False) -> None:
        self._file = file
        self._key_prefix = key_prefix
        self._shares_features = shares_features
        self._bytes_written = 0
        self._problem: _WrittenProblem | None = None
        self.records: list[tuple[int, ...]] = []
        """The index record of each sample so far."""

    def add(self, sample: Sample) -> None:
        problem_contents, answer_contents = _member_contents(sample)
        if not (self._shares_features and self._problem and self._problem.contents == problem_contents):
            self._problem = self._write_problem(problem_contents)
        problem = self._problem

        answer_key = f"{problem.key}.ref{problem.references}" if problem.references else problem.key
        answer = encode_sample_members(answer_key, answer_contents)
        hasher = problem.hasher.copy()
        hasher.update(answer)
        record = {
            "offset": problem.offset,
            "size": problem.size + len(answer),
            "checksum": hasher.intdigest(),
            "source": len(sample.source),
            "target": len(sample.target),
            "y": len(sample.y),
            "problem": sample.problem_hash,
            "solution": text_hash(sample.text.solution),
            "content": content_hash(sample),
            "spelling": 0 if sample.spelling is None else len(sample.spelling),
            "gap": self._bytes_written - problem.offset - problem.size,
        }
        self.records.append(index_record(record))
        self._write(answer)
        problem.references += 1

    def _write_problem(self, contents: dict[str, bytes]) -> _WrittenProblem:
        key = f"{self._key_prefix}-{len(self.records):07}"
        raw = encode_sample_members(key, contents)
        problem = _WrittenProblem(contents, key, self._bytes_written, len(raw), xxh3_64(raw))
        self._write(raw)
        return problem

    def _write(self, raw: bytes) -> None:
        self._file.write(raw)
        self._bytes_written += len(raw)

    def close(self) -> None:
        """Write the end of the archive. The file itself stays open."""
        self._file.write(end_of_archive(self._bytes_written))


@contextmanager
def open_shard_writer(folder: Location, tar: str, shares_features: bool = False) -> Iterator[ShardWriter]:
    """Yield a writer for a new shard. The tar and its index appear in `folder` only if the block succeeds.

    The index appears first, so a tar without an index was not written by semdec.
    """
    with (folder / tar).atomic_write() as tar_path:
        with tar_path.open("wb", buffering=_WRITE_BUFFER_BYTES) as tar_file:
            writer = ShardWriter(tar_file, tar.removesuffix(".tar"), shares_features)
            yield writer
            writer.close()
        with (folder / index_name(tar)).atomic_write() as index_path, index_path.open("wb") as index_file:
            index = np.array(writer.records, INDEX)
            dtype = stored_index_dtype(bool(index["spelling"].any()), shares_features)
            np.save(index_file, resize_records(index, dtype))
