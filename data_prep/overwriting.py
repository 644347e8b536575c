"""`--overwrite`: the new shard set is built in a subfolder of the old one, and replaces it only when it is complete."""

import json
import shutil

from data_prep.folder import BuildFolder
from semdec.shards.manifest import MANIFEST

_REPLACEMENT_FOLDER = ".semdec-next"
_REMOVAL_LIST = "to-remove.json"


def replacement_folder(old: BuildFolder) -> BuildFolder:
    return BuildFolder(old.path / _REPLACEMENT_FOLDER)


def swap_in_replacement_if_finished(old: BuildFolder) -> None:
    """Move a finished replacement into the old set's folder. After a crash at any point, another call completes it."""
    new = replacement_folder(old)
    removal_list = new.path / _REMOVAL_LIST
    if new.is_finished():
        # The old files are listed before any is removed, because the manifest that names them is the first to go.
        if not removal_list.is_file():
            removal_list.write_bytes(json.dumps(old.files_written_by_builds()).encode())
        for name in json.loads(removal_list.read_bytes()):
            (old.path / name).unlink()
        removal_list.write_bytes(b"[]")
        # The manifest moves last, because it marks a set as finished.
        for name in (*sorted(new.path.file_sizes().keys() - {MANIFEST, _REMOVAL_LIST}), MANIFEST):
            (new.path / name).move_to(old.path / name)
    if removal_list.is_file():
        delete_folder(new)


def discard_replacement(old: BuildFolder) -> None:
    """Delete the subfolder of an unfinished `--overwrite`, if there is one."""
    delete_folder(replacement_folder(old))


def delete_folder(folder: BuildFolder) -> None:
    for name in folder.path.file_sizes():
        (folder.path / name).unlink()
    if folder.path.local:
        shutil.rmtree(folder.path.local, ignore_errors=True)  # it may not exist
