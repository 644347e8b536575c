"""What a build has set out to do and has done, kept in its folder. Through it a build resumes, and workers share one.

The rows are cut into parts, and a part is done once it has a receipt. No worker waits for another's parts.
"""

import fcntl
import json
import os
import re
import shutil
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from semdec.errors import SemdecError, summary
from semdec.frozen.tokens import TOKENIZER_FILES
from semdec.shards.manifest import BUILD_STATE, EMBEDDING_FILE, MANIFEST, SPLITS, Manifest
from semdec.shards.samples import index_name
from semdec.shards.storage import Location

_NEXT, _TO_REMOVE = ".semdec-next", "to-remove.json"
_INDEX = re.compile(rf"({'|'.join(SPLITS)})/\d{{6,}}\.index\.npy")


def tar_name(part: int) -> str:
    return f"{part:06}.tar"


@dataclass(frozen=True)
class Receipt:
    counts: dict[str, int]
    samples: dict[str, int]
    """By split."""


class Ledger:
    def __init__(self, out: Location) -> None:
        self.out, self._folder = out, out / BUILD_STATE
        self._goal_file = self._folder / "plan.json"
        self._ours: dict[str, Any] | None = None

    def lock(self, shared: bool, cleanup: ExitStack) -> None:
        """Keep other builds out of a local folder, if its file system has locks. Workers share it.

        A new folder goes again if the build leaves nothing in it.
        """
        if not (out := self.out.local):
            return
        for folder in reversed([out, *out.parents]):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, folder)
        cleanup.callback(os.close, handle := os.open(out, os.O_RDONLY))
        try:
            fcntl.flock(handle, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise self._taken("is writing to") from None
        except OSError:
            pass  # `check_still_ours` then notices, later

    def check_is_ours(self) -> None:
        """Refuse a folder that holds anything but a shard set, finished or not."""
        out, ledger = self.out.local, self._folder.local
        # In this order, because a worker beside this one makes the ledger before anything else.
        taken = out.exists() and (not out.is_dir() or any(out.iterdir())) if out else self.out.sizes()
        if not taken or (ledger.is_dir() if ledger else self._folder.sizes()):
            return
        if not self.finished():
            raise SemdecError(f"{self.out} exists, and is not a shard set.", "Pass an --out that is new or empty.")
        try:
            Manifest.read(self.out)  # a copy without its ledger, or some other program's folder
        except SemdecError as error:
            raise SemdecError(
                f"{self.out} exists, and is not a shard set that semdec can read: {summary(error)}.",
                "Not even --overwrite touches such a folder. Pass an --out that is new or empty.",
            ) from error

    def finished(self) -> bool:
        return (self.out / MANIFEST).is_file()

    def goal(self) -> dict[str, Any] | None:
        """One that is damaged counts as empty, and the build starts again."""
        if not self._goal_file.is_file():
            return None
        with suppress(ValueError, TypeError):
            if {"request", "encoder"} <= (goal := dict(json.loads(self._goal_file.read_bytes()))).keys():
                return goal
        return {}

    def begin(self, goal: dict[str, Any]) -> None:
        if self.goal() != goal:
            self._goal_file.write_bytes(json.dumps(goal, indent=2).encode())
        self._ours = goal

    def check_still_ours(self) -> None:
        if self.goal() != self._ours:
            raise self._taken("has taken over")

    def own_files(self) -> list[str]:
        """What builds have written here, the manifest first. Anything else is the user's."""
        tars = {f"{split}/{tar_name(part)}" for part in self.done() for split in self.receipt(part).samples}
        with suppress(SemdecError):
            tars |= {f"{split}/{tar}" for split, listed in Manifest.read(self.out).shards.items() for tar in listed}
        if not self.finished():  # a part that was under way has no receipt
            tars |= {name.replace(".index.npy", ".tar") for name in self.out.sizes() if _INDEX.fullmatch(name)}
        shards = (name for tar in sorted(tars) for name in (tar, index_name(tar)))
        return [
            MANIFEST,
            EMBEDDING_FILE,
            *TOKENIZER_FILES,
            *shards,
            *(f"{BUILD_STATE}/{name}" for name in self._folder.sizes()),
        ]

    def check_names_are_free(self, parts: range) -> None:
        names = {f"{split}/{tar_name(part)}" for split in SPLITS for part in parts}
        if taken := (names & self.out.sizes().keys()) - set(self.own_files()):
            raise SemdecError(f"{self.out / min(taken)} is not from this build, which needs that name.", "Move it.")

    def clear(self) -> None:
        """Remove an unfinished build, in an order that a crash cannot turn into a mix of two."""
        shards = [name for name in self.own_files() if name.startswith(tuple(f"{split}/" for split in SPLITS))]
        for part in self.done():
            self._receipt_file(part).unlink()
        self.begin({})
        for name in shards:
            (self.out / name).unlink()
        self.remove_partials()

    def remove_partials(self, part: int | None = None) -> None:
        """What killed workers left half written: of one part, or of all parts and the table."""
        number = "[0-9]" * 6 if part is None else f"{part:06}"
        patterns = [f"{split}/.{number}.*.partial" for split in SPLITS]
        if part is None:
            patterns.append(f".{EMBEDDING_FILE}.*.partial")
        for pattern in patterns:
            for path in self.out.local.glob(pattern) if self.out.local else ():
                path.unlink(missing_ok=True)

    def forget_lost_parts(self) -> None:
        """Withdraw each receipt that is damaged, or whose files are gone."""
        done, there = self.done(), self.out.sizes()
        for part in done:
            names, receipt = (tar_name(part), index_name(tar_name(part))), self.receipt(part)
            if not receipt.counts or any(f"{split}/{name}" not in there for split in receipt.samples for name in names):
                self._receipt_file(part).unlink()

    def done(self) -> set[int]:
        return {int(name[:-5]) for name in self._folder.sizes() if name[:-5].isdigit()}

    def record(self, part: int, receipt: Receipt) -> None:
        self.check_still_ours()
        self._receipt_file(part).write_bytes(json.dumps(asdict(receipt)).encode())

    def receipt(self, part: int) -> Receipt:
        """One that is damaged has no counts."""
        try:
            return Receipt(
                **{key: dict(value) for key, value in json.loads(self._receipt_file(part).read_bytes()).items()}
            )
        except (ValueError, TypeError, AttributeError):
            return Receipt({}, {})

    def _taken(self, how: str) -> SemdecError:
        return SemdecError(f"another build {how} {self.out}.", "Let it finish, or pass another --out.")

    def _receipt_file(self, part: int) -> Location:
        return self._folder / f"{part:06}.json"


def replacement_of(old: Ledger) -> Ledger:
    """`--overwrite` builds a set in a folder inside the old one, whose place it takes once it is whole."""
    return Ledger(old.out / _NEXT)


def swap_in(old: Ledger) -> None:
    """If the replacement is whole, move it into place. After a crash at any point, another call completes that."""
    new = replacement_of(old)
    to_remove = new.out / _TO_REMOVE
    if new.finished():
        if not to_remove.is_file():
            to_remove.write_bytes(json.dumps(old.own_files()).encode())
        for name in json.loads(to_remove.read_bytes()):
            (old.out / name).unlink()
        to_remove.write_bytes(b"[]")
        for name in (*sorted(new.out.sizes().keys() - {MANIFEST, _TO_REMOVE}), MANIFEST):
            (new.out / name).move_to(old.out / name)
    if to_remove.is_file():
        discard(new)


def discard(new: Ledger) -> None:
    for name in new.out.sizes():
        (new.out / name).unlink()
    if new.out.local:
        shutil.rmtree(new.out.local, ignore_errors=True)  # it may not be there


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
