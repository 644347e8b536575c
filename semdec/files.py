"""Writing files so that nothing is lost: a crash leaves the old content or the new, and a stranger's file is kept."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from semdec.errors import SemdecError

PARTIAL = ".*.partial"
"""The pattern of what a crash can leave behind."""


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "semdec"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` when the block ends well."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def check_output(path: Path, suffix: str, start: bytes) -> None:
    """Refuse, before the work, a file that cannot be written, or that does not `start` like an earlier result."""
    if path.suffix != suffix or not path.parent.is_dir():
        raise SemdecError(f"cannot write {path}.", f"Name a {suffix} file in a folder that exists.")
    try:
        with tempfile.TemporaryFile(dir=path.parent) as trial:
            trial.write(start)
    except OSError as error:
        raise SemdecError(f"cannot write {path}: {error.strerror}.", "Name a file in another folder.") from error
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(start)) != start:
                raise SemdecError(f"{path} holds something else.", "Move it, or name another file.")
