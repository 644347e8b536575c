"""Building a shard set."""

import logging
import shutil
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from safetensors.torch import save
from tqdm import tqdm

from data_prep.config import BuildConfig
from data_prep.corpus import Survey, assigned_rows, survey
from data_prep.recipe import Recipe, make_recipe
from semdec.data.manifest import MANIFEST, SPLITS, Manifest
from semdec.data.shards import TABLE, Sample, ShardWriter, Text, fingerprint
from semdec.data.tokens import TOKENIZER_FILES
from semdec.errors import SemdecError
from semdec.files import write_atomically

log = logging.getLogger("semdec")

# Rows are encoded in windows: long enough to find similar lengths in, and short enough to bound the memory.
_WINDOW_ROWS, _WINDOW_CHARACTERS = 1024, 1 << 17
_STAGING = ".unfinished"
_COUNTS = ("kept", "skipped", "cut", "cut_source", "cut_target", "cut_y")


def build(sources: list[str], config: BuildConfig, overwrite: bool, trust_remote_code: bool) -> None:
    """Write into a hidden folder, then move the set into place: a failed build costs no earlier one."""
    out = Path(config.out)
    _check_may_write(out, overwrite)
    found = survey(sources, config)
    log.info(f"Read {found.rows.total():,} rows. Loading the encoder.")
    recipe = make_recipe(config, found, trust_remote_code)

    staging = out / _STAGING
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    recipe.tokenizers.write(staging)
    write_atomically(staging / TABLE, save({"table": recipe.table.detach().contiguous()}))
    shards, counts = _write_shards(staging, sources, config, recipe, found)
    text = recipe.tokenizers.text
    digest = fingerprint(staging, shards, recipe.info, text)
    Manifest(digest, recipe.info, text, recipe.features, counts, shards).write(staging)
    _move_into_place(staging, out)


def _check_may_write(out: Path, overwrite: bool) -> None:
    if (out / MANIFEST).exists():
        Manifest.read(out)  # some other program's is not ours to replace
        if not overwrite:
            raise SemdecError(f"{out} already holds a shard set.", "Pass another --out, or --overwrite to replace it.")
    elif out.exists() and (not out.is_dir() or (any(out.iterdir()) and not (out / _STAGING).exists())):
        raise SemdecError(f"{out} exists, and is not a shard set.", "Pass an --out that is new or empty.")


def _write_shards(
    folder: Path, sources: list[str], config: BuildConfig, recipe: Recipe, found: Survey
) -> tuple[dict[str, dict[str, int]], dict[str, int]]:
    writers = {split: _SplitWriter(folder / split, config.shard_megabytes * 2**20) for split in SPLITS}
    counts = Counter(skipped=found.rows["skipped"])
    with tqdm(desc="Writing", total=found.rows["train"] + found.rows["val"], unit=" rows", mininterval=1) as bar:
        for window in _windows(assigned_rows(sources, config)):
            for split, rows in groupby(sorted(window, key=lambda row: row[0]), key=lambda row: row[0]):
                for sample in recipe.samples([text for _, text in rows], counts):
                    writers[split].add(sample)
            bar.update(len(window))
    if counts["kept"] + counts["skipped"] != found.rows.total():
        raise SemdecError("the input changed while it was being read.", "Run the same command again.")
    return {split: writer.finish() for split, writer in writers.items()}, {key: int(counts[key]) for key in _COUNTS}


def _windows(rows: Iterator[tuple[str, Text]]) -> Iterator[list[tuple[str, Text]]]:
    window, characters = [], 0
    for split, text in rows:
        if split != "skipped":
            window.append((split, text))
            characters += len(text.problem) + (len(text.thinking) + len(text.solution)) // 16
        if len(window) == _WINDOW_ROWS or characters >= _WINDOW_CHARACTERS:
            yield window
            window, characters = [], 0
    yield window


class _SplitWriter:
    def __init__(self, folder: Path, shard_bytes: float) -> None:
        folder.mkdir()
        self._folder, self._shard_bytes = folder, shard_bytes
        self._shard: ShardWriter | None = None
        self._counts: dict[str, int] = {}

    def add(self, sample: Sample) -> None:
        self._shard = self._shard or ShardWriter(self._folder / f"{len(self._counts):06}.tar")
        self._shard.add(sample)
        if self._shard.size >= self._shard_bytes:
            self.finish()

    def finish(self) -> dict[str, int]:
        """Close the open tar. Returns the number of samples in each tar so far."""
        if self._shard:
            self._shard.finish()
            self._counts[self._shard.path.name], self._shard = len(self._shard.entries), None
        return self._counts


def _move_into_place(staging: Path, out: Path) -> None:
    (out / MANIFEST).unlink(missing_ok=True)
    for name in (*SPLITS, TABLE, *TOKENIZER_FILES, MANIFEST):
        if (out / name).exists():
            (out / name).rename(staging / f"old-{name}")
        (staging / name).rename(out / name)
    shutil.rmtree(staging)
