"""`--overwrite` on a finished set: the new one is built in a folder inside it, and takes its place once it is whole."""

import json
import shutil

from data_prep.ledger import Ledger
from semdec.shards.manifest import MANIFEST

_FOLDER, _TO_REMOVE = ".semdec-next", "to-remove.json"


def replacement_of(old: Ledger) -> Ledger:
    return Ledger(old.out / _FOLDER)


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
        shutil.rmtree(new.out.local)
