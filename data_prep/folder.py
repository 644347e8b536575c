"""The folder of a shard set, with the state that lets its build resume and lets several workers share the build.

The state is the plan, and a done marker for each finished part. No worker ever waits for another's parts.
"""

import fcntl
import json
import os
import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from data_prep.linking import link_to_copy
from data_prep.plan import BuildPlan
from semdec.errors import SemdecError, first_line
from semdec.frozen.tokens import TOKENIZER_FILES
from semdec.shards.index import index_name
from semdec.shards.manifest import BUILD_STATE, EMBEDDING_FILE, MANIFEST, SPLITS, Manifest, checksum
from semdec.shards.storage import Location

SCAN_PREFIX = "scan-"
_PLAN = "plan.json"
_CLEARING = b"{}"  # replaces the plan while an unfinished build is removed
_MARKER_NAME = re.compile(r"(\d+)\.json")
_INDEX_NAME = re.compile(rf"({'|'.join(SPLITS)})/\d{{6,}}\.index\.npy")


def tar_name(part: int) -> str:
    return f"{part:06}.tar"


@dataclass(frozen=True)
class DoneMarker:
    """The record of a finished part, which is written after its tars."""

    counts: dict[str, int]
    """How many of the part's rows were kept, cut, dropped and so on."""
    samples: dict[str, int]
    """The number of samples in each split that has any."""


class BuildFolder:
    """Reads and writes the plan and the done markers of the shard set at `path`."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self.state_folder = path / BUILD_STATE
        self._plan_file = self.state_folder / _PLAN
        self._active_plan: BuildPlan | None = None
        self._has_vocabulary_files = False

    # The folder

    def lock(self, is_shared: bool, cleanup: ExitStack) -> None:
        """Keep other builds out of a local folder until `cleanup` ends. The workers of one build share the lock.

        Folders that this creates are removed again if the build leaves them empty.
        """
        path = self.path.local
        if not path:
            return
        for folder in reversed([path, *path.parents]):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, folder)
        descriptor = os.open(path, os.O_RDONLY)
        cleanup.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._other_build_error("is writing to") from None
        except OSError:
            pass  # the file system has no locks, so a second build is noticed by `check_plan_is_unchanged`

    def check_is_shard_set_or_empty(self) -> None:
        """Refuse a folder that holds anything other than a finished or unfinished shard set."""
        # The order matters. Another worker may start at any moment, and its first act is to create the state folder.
        if self._is_empty() or self._has_state_folder():
            return
        if not self.is_finished():
            raise SemdecError(f"{self.path} exists, and is not a shard set.", "Pass an --out that is new or empty.")
        try:
            Manifest.read(self.path)  # it may be a set that was copied without its state, or another program's
        except SemdecError as error:
            raise SemdecError(
                f"{self.path} exists, and is not a shard set that semdec can read: {first_line(error)}.",
                "Not even --overwrite touches such a folder. Pass an --out that is new or empty.",
            ) from error

    def mark_as_shard_set(self) -> None:
        """Create the state folder, by which later builds and the search for input files recognize a shard set."""
        if self.state_folder.local:
            self.state_folder.local.mkdir(parents=True, exist_ok=True)

    def is_finished(self) -> bool:
        return (self.path / MANIFEST).is_file()

    def files_written_by_builds(self) -> list[str]:
        """Return the names of all files that builds may have written here, the manifest first.

        Any other file in the folder belongs to the user.
        """
        tars = set()
        for part in self.done_parts():
            if marker := self._read_marker(part):
                tars |= {f"{split}/{tar_name(part)}" for split in marker.samples}
        with suppress(SemdecError):
            tars |= {f"{split}/{tar}" for split, names in Manifest.read(self.path).shards.items() for tar in names}
        if not self.is_finished():  # an interrupted part has no marker, but its index is written before its tar
            indexes = filter(_INDEX_NAME.fullmatch, self.path.file_sizes())
            tars |= {name.replace(".index.npy", ".tar") for name in indexes}
        shard_files = [name for tar in sorted(tars) for name in (tar, index_name(tar))]
        state_files = [f"{BUILD_STATE}/{name}" for name in self.state_folder.file_sizes()]
        return [MANIFEST, EMBEDDING_FILE, *TOKENIZER_FILES, *shard_files, *state_files]

    def check_tar_names_are_free(self, parts: range) -> None:
        """Refuse to replace a user's file that has the name of one of these parts."""
        needed = {f"{split}/{tar_name(part)}" for split in SPLITS for part in parts}
        if taken := (needed & self.path.file_sizes().keys()) - set(self.files_written_by_builds()):
            raise SemdecError(f"{self.path / min(taken)} is not from this build, which needs that name.", "Move it.")

    # The plan

    def read_plan(self) -> BuildPlan | None:
        """Return the stored plan, or None if it is missing or damaged."""
        if not self._plan_file.is_file():
            return None
        try:
            return BuildPlan.parse(self._plan_file.read_bytes(), self._plan_file)
        except ValueError:
            return None

    def write_plan(self, plan: BuildPlan) -> None:
        if self.read_plan() != plan:
            self._plan_file.write_bytes(plan.serialize())
        self._active_plan = plan

    def check_plan_is_unchanged(self) -> None:
        if self.read_plan() != self._active_plan:
            raise self._other_build_error("has taken over")

    def write_vocabulary_files(self, files: dict[str, bytes], nearby_sets: Iterable[Path]) -> None:
        """Write the embedding matrix and the tokenizers, unless they were just read from this folder."""
        if self._has_vocabulary_files:
            return
        for name, content in files.items():
            file = self.path / name
            if not (name == EMBEDDING_FILE and file.local and link_to_copy(file.local, content, nearby_sets)):
                file.write_bytes(content)

    def read_vocabulary_files(self, plan: BuildPlan) -> dict[str, bytes] | None:
        """Read the embedding matrix and the tokenizers, or return None if any of them is missing or damaged."""
        if not all((self.path / name).is_file() for name in plan.checksums):
            return None
        files = {name: (self.path / name).read_bytes() for name in plan.checksums}
        if any(checksum(content) != plan.checksums[name] for name, content in files.items()):
            return None
        self._has_vocabulary_files = True
        return files

    # The parts

    def done_parts(self) -> set[int]:
        matches = map(_MARKER_NAME.fullmatch, self.state_folder.file_sizes())
        return {int(match[1]) for match in matches if match}

    def write_marker(self, part: int, marker: DoneMarker) -> None:
        self.check_plan_is_unchanged()
        self._marker_file(part).write_bytes(json.dumps(asdict(marker)).encode())

    def read_marker_or_fail(self, part: int) -> DoneMarker:
        marker = self._read_marker(part)
        if not marker:
            raise SemdecError(f"{self._marker_file(part)} is damaged.", "Run the same command again.")
        return marker

    def unmark_parts_with_missing_files(self) -> None:
        """Remove each done marker that is damaged or whose files are gone, so that its part is written again."""
        done_parts = self.done_parts()
        existing = self.path.file_sizes()
        for part in done_parts:
            marker = self._read_marker(part)
            names = tar_name(part), index_name(tar_name(part))
            if not marker or any(f"{split}/{name}" not in existing for split in marker.samples for name in names):
                self._marker_file(part).unlink()

    # Cleaning up

    def remove_stale_build(self, current_plan: BuildPlan) -> None:
        """Remove an unfinished build whose plan is missing, is damaged or differs from `current_plan`.

        The markers go first and the tars last, so a crash can never leave parts of two builds marked as done. While
        the tars are removed, the plan file is unreadable. After a crash, the next build therefore removes the rest.
        """
        has_build = self._plan_file.is_file() or self.done_parts()
        if not has_build or self.read_plan() == current_plan:
            return
        shard_files = [name for name in self.files_written_by_builds() if name.partition("/")[0] in SPLITS]
        for part in self.done_parts():
            self._marker_file(part).unlink()
        self._plan_file.write_bytes(_CLEARING)
        for name in shard_files:
            (self.path / name).unlink()
        self.remove_partial_files()

    def remove_partial_files(self, part: int | None = None) -> None:
        """Remove the half-written files of killed workers: those of one part, or else all of them."""
        if not self.path.local:
            return
        if part is None:
            patterns = [f"{split}/.{'[0-9]' * 6}.*.partial" for split in SPLITS]
            patterns += [f".{name}.*.partial" for name in (EMBEDDING_FILE, *TOKENIZER_FILES)]
        else:
            patterns = [f"{split}/.{part:06}.*.partial" for split in SPLITS]
        for pattern in patterns:
            for path in self.path.local.glob(pattern):
                path.unlink(missing_ok=True)

    def remove_shared_scans(self) -> None:
        for name in self.state_folder.file_sizes():
            if name.startswith(SCAN_PREFIX):
                (self.state_folder / name).unlink()

    def _is_empty(self) -> bool:
        path = self.path.local
        if not path:
            return not self.path.file_sizes()
        return not path.exists() or (path.is_dir() and not any(path.iterdir()))

    def _has_state_folder(self) -> bool:
        path = self.state_folder.local
        return path.is_dir() if path else bool(self.state_folder.file_sizes())

    def _marker_file(self, part: int) -> Location:
        return self.state_folder / f"{part:06}.json"

    def _read_marker(self, part: int) -> DoneMarker | None:
        """Return a part's done marker, or None if it is damaged."""
        try:
            values = json.loads(self._marker_file(part).read_bytes())
            marker = DoneMarker(dict(values["counts"]), dict(values["samples"]))
        except (ValueError, TypeError, KeyError):
            return None
        return marker if marker.counts else None

    def _other_build_error(self, action: str) -> SemdecError:
        return SemdecError(f"another build {action} {self.path}.", "Let it finish, or pass another --out.")


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
