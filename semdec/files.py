"""Writes files safely: a crash leaves the old content or the new, and an unrelated file is never overwritten."""

import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from semdec.errors import SemdecError

PARTIAL_FILE_GLOB = ".*.partial"
"""The glob pattern of the temporary files that a crash inside `atomic_replace` can leave behind."""


def user_cache_dir() -> Path:
    """Return the folder for this user's cached files, which is ~/.cache/semdec by default."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "semdec"


@contextmanager
def atomic_replace(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` atomically if the block succeeds."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):  # name the file that the user knows
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    with atomic_replace(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a path at which to make a folder, and rename that to `path` atomically if the block succeeds.

    `path` must be new or empty. The work is done in a hidden folder beside it, under a lock that ends with the process.
    So the next call can tell what a killed process has left, which it removes, from the work of a live one.
    """
    staging = path.absolute().parent / f".{path.name}.semdec-staging"
    content = staging / "content"
    staging.mkdir(parents=True, exist_ok=True)
    with (staging / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SemdecError(f"another command is writing {path}.", "Wait for it, or name another folder.") from None
        except OSError as error:  # some file systems, such as Lustre, may be mounted without support for locks
            if content.exists():
                raise SemdecError(
                    f"another command is writing {path}, or was killed while it did.",
                    f"If none is running, delete {staging}.",
                ) from error
        try:
            shutil.rmtree(content, ignore_errors=True)
            if path.exists() and (not path.is_dir() or any(path.iterdir())):
                raise SemdecError(f"{path} exists.", "Name a folder that is new or empty.")
            yield content
            content.replace(path)
        finally:
            shutil.rmtree(content, ignore_errors=True)
            (staging / "lock").unlink(missing_ok=True)
            lock.close()  # NFS keeps a deleted file in its folder for as long as it is open
            with suppress(OSError):  # another command may have just begun to use the folder
                staging.rmdir()


def check_output(path: Path, suffix: str, signature: bytes) -> None:
    """Raise a `SemdecError` unless a result can be written to `path`. Call this before computing the result.

    An existing file may be replaced only if it is an earlier result, which means that it starts with `signature`.
    """
    if path.suffix != suffix or not path.parent.is_dir():
        raise SemdecError(f"cannot write {path}.", f"Name a {suffix} file in a folder that exists.")
    try:
        with tempfile.TemporaryFile(dir=path.parent) as probe:
            probe.write(signature)
    except OSError as error:
        raise SemdecError(f"cannot write {path}: {error.strerror}.", "Name a file in another folder.") from error
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(signature)) != signature:
                raise SemdecError(f"{path} holds something else.", "Move it, or name another file.")
