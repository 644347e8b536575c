"""What a build has set out to do and has done, kept in its folder. Through it a build resumes, and workers share one.

The rows are cut into parts, and a part is done once it has a receipt. No worker waits for another or locks anything.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from semdec.data.manifest import MANIFEST, SPLITS, Manifest
from semdec.data.shards import index_name
from semdec.data.storage import Location
from semdec.errors import SemdecError

LEDGER = ".semdec-build"


def tar_name(part: int) -> str:
    return f"{part:06}.tar"


@dataclass(frozen=True)
class Receipt:
    counts: dict[str, int]
    samples: dict[str, int]
    """By split."""


class Ledger:
    def __init__(self, out: Location) -> None:
        self.out, self._folder = out, out / LEDGER
        self._plan_file = self._folder / "plan.json"
        self._ours: dict[str, Any] | None = None

    def check_is_ours(self) -> None:
        """Refuse a folder that holds anything but a shard set, finished or not."""
        out, ledger = self.out.local, self._folder.local
        # In this order, because a worker beside this one makes the ledger before anything else.
        taken = out.exists() and (not out.is_dir() or any(out.iterdir())) if out else self.out.sizes()
        if not taken or (ledger.is_dir() if ledger else self._plan_file.is_file()):
            return
        if not self.finished():
            raise SemdecError(f"{self.out} exists, and is not a shard set.", "Pass an --out that is new or empty.")
        Manifest.read(self.out)  # a copy without its ledger, or some other program's folder

    def finished(self) -> bool:
        return (self.out / MANIFEST).is_file()

    def plan(self) -> dict[str, Any] | None:
        return json.loads(self._plan_file.read_bytes()) if self._plan_file.is_file() else None

    def begin(self, plan: dict[str, Any]) -> None:
        if self.plan() != plan:
            self._plan_file.write_bytes(json.dumps(plan, indent=2).encode())
        self._ours = plan

    def check_still_ours(self) -> None:
        if self.plan() != self._ours:
            raise SemdecError(f"another build has taken over {self.out}.", "Let it finish, or pass another --out.")

    def clear(self) -> None:
        """Remove the set that is here, in an order that a crash cannot turn into a mix of two sets."""
        for part in self.done():
            self._receipt_file(part).unlink()
        self.begin({})
        (self.out / MANIFEST).unlink()
        self.remove_shards(keep={})

    def remove_shards(self, keep: dict[str, dict[str, int]]) -> None:
        """All but these tars and their indexes."""
        for split in SPLITS:
            for name in (self.out / split).sizes():
                if name.endswith((".tar", ".index.npy")) and f"{name.split('.')[0]}.tar" not in keep.get(split, ()):
                    (self.out / split / name).unlink()
        self.remove_partials("")

    def remove_partials(self, prefix: str) -> None:
        """What killed workers left half written, of the tars, indexes and table whose names start like this."""
        for pattern in (f"*/.{prefix}*.partial", f".{prefix}table.*.partial") if self.out.local else ():
            for path in Path(self.out.url).glob(pattern):
                if path.parent.name != LEDGER:
                    path.unlink(missing_ok=True)

    def forget_lost_parts(self) -> None:
        """Withdraw each receipt whose files are gone."""
        done, there = self.done(), self.out.sizes()
        for part in done:
            names = (tar_name(part), index_name(tar_name(part)))
            if any(f"{split}/{name}" not in there for split in self.receipt(part).samples for name in names):
                self._receipt_file(part).unlink()

    def done(self) -> set[int]:
        return {int(name[:-5]) for name in self._folder.sizes() if name[:-5].isdigit()}

    def record(self, part: int, receipt: Receipt) -> None:
        self.check_still_ours()
        self._receipt_file(part).write_bytes(json.dumps(asdict(receipt)).encode())

    def receipt(self, part: int) -> Receipt:
        return Receipt(**json.loads(self._receipt_file(part).read_bytes()))

    def _receipt_file(self, part: int) -> Location:
        return self._folder / f"{part:06}.json"
