"""`--overwrite`: the new shard set is built in a subfolder of the old one, and replaces it only when it is complete."""

import json
import shutil

from data_prep.state import BuildState
from semdec.shards.manifest import MANIFEST

_REPLACEMENT_FOLDER = ".semdec-next"
_REMOVAL_LIST = "to-remove.json"


def replacement_for(old: BuildState) -> BuildState:
    return BuildState(old.folder / _REPLACEMENT_FOLDER)


def swap_in_replacement(old: BuildState) -> None:
    """Move a finished replacement into the old set's folder. After a crash at any point, another call completes it."""
    new = replacement_for(old)
    removal_list = new.folder / _REMOVAL_LIST
    if new.is_finished():
        # The old files are listed before any is removed, because the manifest that names them is the first to go.
        if not removal_list.is_file():
            removal_list.write_bytes(json.dumps(old.files_written_by_builds()).encode())
        for name in json.loads(removal_list.read_bytes()):
            (old.folder / name).unlink()
        removal_list.write_bytes(b"[]")
        # The manifest moves last, because it marks a set as finished.
        for name in (*sorted(new.folder.file_sizes().keys() - {MANIFEST, _REMOVAL_LIST}), MANIFEST):
            (new.folder / name).move_to(old.folder / name)
    if removal_list.is_file():
        discard(new)


def discard(replacement: BuildState) -> None:
    """Delete a replacement's folder, if it exists."""
    for name in replacement.folder.file_sizes():
        (replacement.folder / name).unlink()
    if replacement.folder.local:
        shutil.rmtree(replacement.folder.local, ignore_errors=True)
