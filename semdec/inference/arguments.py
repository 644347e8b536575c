"""What callers hand to a trained model, checked: texts, files, features and batch sizes."""

import logging
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from semdec.errors import SemdecError, check_text
from semdec.frozen.tokens import Tokenized
from semdec.inputs.features import PrecomputedFeatures, as_array
from semdec.inputs.media import Media
from semdec.inputs.rows import stripped
from semdec.settings.ranges import PositiveInt
from semdec.settings.run import ModelConfig
from semdec.settings.validation import convert_number
from semdec.shards.channels import SAME_LENGTH
from semdec.shards.manifest import NOUNS, EncoderInfo, MediaKind
from semdec.terminal import progress_bar

log = logging.getLogger("semdec")

Texts = str | Iterable[str]
Given = Any
"""One problem or several: texts or, for a model that reads them, paths, PIL images, or pairs of samples and a rate."""
_FAR = 2.5  # times the usual length, or that much shorter. A gain tells that length only to within a factor of 1.4

Origin = tuple[list, int]
"""The text behind a Data B that `encode` gave: its ids or its spelling, and its hash, which seeds its samples.

It stays with that tensor as the attribute `semdec_origin`, in types that `torch.load` accepts.
"""


def listed(texts: Texts, kind: str = "problem", strip: bool = True) -> list[str]:
    is_table = isinstance(texts, Mapping) or hasattr(texts, "columns")  # which would give its columns' names
    if is_table or not np.iterable(texts):
        raise SemdecError(
            f"the {kind}s are a {type(texts).__name__}.", "Give a text, or a list or one column of texts."
        )
    found = [texts] if isinstance(texts, str) else list(texts)
    for number, text in enumerate(found, 1):
        if not isinstance(text, str):
            remedy = "Give a text, or leave it out. Features go to `decode`."
            raise SemdecError(f"{kind} {number} is {reprlib.repr(text)}.", remedy)
        check_text(text, f"{kind} {number}")
    return [stripped(text) for text in found] if strip else found


def listed_media(given: Given, kind: MediaKind) -> list[Media]:
    if hasattr(given, "columns") or hasattr(given, "column_names"):
        raise SemdecError(f"the problems are a {type(given).__name__}.", "Give a list, or one column.")
    is_pair = isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[1], int | float | np.number)
    is_array = getattr(getattr(given, "dtype", None), "kind", "f") not in "OUT" and 0 < getattr(given, "ndim", 0) < 4
    is_one = is_pair or is_array or isinstance(given, str | bytes | Mapping) or not np.iterable(given)
    found = []
    for number, item in enumerate([given] if is_one else given, 1):
        if not (media := item if isinstance(item, Media) else Media.of(item, kind, Path(), f"problem {number}")):
            raise SemdecError(f"problem {number} is empty.", "Leave it out.")
        if media.kind != kind:
            raise SemdecError(f"{media} is {NOUNS[media.kind]}, and the model reads {NOUNS[kind]}.", "Leave it out.")
        found.append(media)
    return found


def checked(texts: list[str], tokenized: list[Tokenized], kind: str, places: Sequence[str] = ()) -> list[np.ndarray]:
    """Messages name a text by its place, or else by its kind and number."""
    for at, (text, (ids, cut)) in enumerate(zip(texts, tokenized, strict=True)):
        name = places[at] if places else f"{kind} {at + 1}"
        if not text or not len(ids):
            raise SemdecError(f"{name} is empty.", "Leave it out.")
        if cut:
            log.warning(f"{name} is cut to the model's limit of {len(ids)} tokens.")
    return [ids for ids, _ in tokenized]


def stops_and_starts(stop: Texts | None, start: Texts | None, problems: int) -> tuple[list[str], list[str]]:
    """The stop texts, and a start for each problem."""
    stops = listed(() if stop is None else stop, "stop text", strip=False)
    starts = listed("" if start is None else start, "start", strip=False)
    if "" in stops:
        raise SemdecError("a stop text is empty.", "Leave it out.")
    if len(starts) not in (1, problems):
        raise SemdecError(f"there are {problems} problems and {len(starts)} starts.", "Give one for all, or for each.")
    if clash := next((stop for stop in stops for start in starts if stop in start), None):
        raise SemdecError(f"a start holds the stop text {clash!r}.", "Leave it out of one of them.")
    return stops, starts * problems if len(starts) == 1 else starts


def spans(count: int, batch_size: int, label: str) -> Iterator[slice]:
    """The batches of a call, whose progress shows if it is long."""
    batch_size = convert_number("batch_size", PositiveInt, batch_size)
    with progress_bar(label, "rows", count) as bar:
        for start in range(0, count, batch_size):
            yield slice(start, start + batch_size)
            bar.update(min(batch_size, count - start))


def listed_features(
    a: Any, b: Any, model: ModelConfig, encoder: EncoderInfo, lengths: tuple[float, float]
) -> tuple[list[PrecomputedFeatures], list[Origin | None]]:
    """Each row's, with its origin if it has one. They have the widths and the parts that this model needs.

    `lengths` are those that all its training vectors had, or 0.
    """
    pools = encoder.is_own and encoder.pooling and b is not None
    if b is None and model.uses_b:
        raise SemdecError(
            "this model reads Data B, a vector for each token, and got Data A alone.",
            "Give it both. To decode single vectors, train on shards that are built with --features a.",
        )
    if a is None and (b is None or (model.uses_a and not pools)):
        raise SemdecError("this model reads Data A, and got none.", "Give it a vector for each answer.")
    if b is not None and not encoder.shape.b.width:
        raise SemdecError("this model has never seen Data B.", "Give it Data A alone.")
    all_a, all_b = _rows(a, 1, "Data A"), _rows(b, 2, "Data B")
    if a is not None and b is not None and len(all_a) != len(all_b):
        raise SemdecError(f"there are {len(all_a)} of Data A and {len(all_b)} of Data B.", "Give as many of each.")
    vectors = _arrays(all_a, 1, "Data A", encoder.shape.a.width)
    matrices = _arrays(all_b, 2, "Data B", encoder.shape.b.width)
    is_normalized = encoder.pooling and encoder.reads_text
    if a_length := 1.0 if is_normalized else lengths[0]:
        vectors = [_at_length(x, a_length) for x in vectors]
    if lengths[1] and encoder.is_own:
        matrices = [_at_length(x, lengths[1]) for x in matrices]
    if model.uses_a and (a_length or not encoder.media):  # whose gain is from noise
        _check_scale(vectors, "Data A", a_length or encoder.shape.a.usual_length)
    if model.uses_b and encoder.is_own:  # an encoder's gain is from made-up ids, and says less about its Data B
        _check_scale(matrices, "Data B", encoder.shape.b.usual_length)
    features = [PrecomputedFeatures(a, b, encoder.stored_as) for a, b in zip_longest(vectors, matrices)]
    return features, [getattr(x, "semdec_origin", None) for x in all_b or all_a]


def _rows(values: Any, dimensions: int, name: str) -> list[Any]:
    """Those of a batch. What has only the dimensions of one row is a batch of one."""
    if values is None:
        return []
    if isinstance(values, str | Mapping) or hasattr(values, "columns") or not np.iterable(values):
        raise SemdecError(f"{name} is a {type(values).__name__}.", "Give an array, a tensor, or a list of them.")
    rows = inner = list(values)
    for _ in range(dimensions):
        inner = inner[0] if np.iterable(inner) and len(inner) else []
    return rows if np.iterable(inner) else [values]


def _arrays(rows: list[Any], dimensions: int, name: str, width: int) -> list[np.ndarray]:
    arrays = [as_array(row, dimensions, f"{name} {number}") for number, row in enumerate(rows, 1)]
    for number, array in enumerate(arrays, 1):
        if array.shape[-1] != width:
            raise SemdecError(
                f"{name} {number} has a width of {array.shape[-1]:,}, and the model takes {width:,}.",
                "Give it features from the encoder that it was trained on.",
            )
    return arrays


def _at_length(x: np.ndarray, length: float) -> np.ndarray:
    """One that is near it stays as it is, since a large offset would turn a small correction into a large one."""
    ratios = np.linalg.norm(x.astype(float), axis=-1, keepdims=True) / length
    is_off = (ratios > SAME_LENGTH) | ((ratios > 0) & (ratios < 1 / SAME_LENGTH))
    return x / np.where(is_off, ratios, 1).astype(np.float32)


def _check_scale(arrays: list[np.ndarray], name: str, usual: float) -> None:
    lengths = [float(np.sqrt(np.square(array, dtype=float).sum(-1).mean())) for array in arrays]
    if far := [number for number, length in enumerate(lengths) if not usual / _FAR <= length <= usual * _FAR]:
        log.warning(
            f"{len(far):,} of {len(arrays):,} are far from the trained scale, and may decode to noise: {name} "
            f"{far[0] + 1} has a length of {lengths[far[0]]:.3g}, where the model knows about {usual:.2g}.\n"
            "Scale or normalize them as those that it was trained on."
        )
