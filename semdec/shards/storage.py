"""A shard set can be on a local disk or in an object store. This module gives both the same file operations."""

import errno
import logging
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from stat import S_ISREG
from typing import Any, TypeVar

from semdec.errors import SemdecError, first_line
from semdec.files import atomic_replace
from semdec.shards.s3 import S3_OPTIONS, read_signed

log = logging.getLogger("semdec")
T = TypeVar("T")

FileSystem = Any
"""An fsspec file system. fsspec is imported only when a URL is used."""
ByteRange = tuple[str, int, int]
"""A file's name or URL, an offset in that file, and a number of bytes."""

_MAX_OUTAGE_SECONDS = 120
_MAX_SIGNING_FAILURES = 8

_reached_file_systems: set[FileSystem] = set()
"""The file systems on which at least one request has succeeded."""
_signing_failures = Counter[FileSystem]()
"""For each file system, the number of consecutive calls in which all signed reads failed and s3fs itself succeeded."""


class Location:
    """A `Location` is a file or a folder, named by a local path or by a URL such as `s3://bucket/shards`."""

    def __init__(self, path_or_url: "PathOrUrl") -> None:
        self.url = str(path_or_url).removeprefix("file://")
        self.local = None if "://" in self.url else Path(self.url)
        """The path on a local disk, or None if the location is remote."""

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return Location(self.local / name if self.local else f"{self.url.rstrip('/')}/{name}")

    def is_file(self) -> bool:
        return self.local.is_file() if self.local else self._request(lambda fs: fs.exists(self.url))

    def file_sizes(self) -> dict[str, int]:
        """Return the size of every file under this folder, by relative path. A missing folder has no files."""
        if self.local:
            return _local_file_sizes(self.local)
        files = self._request(lambda fs: fs.find(self.url, detail=True))
        _, root = self._resolve_url()
        return {path[len(f"{root}/") :]: details["size"] for path, details in files.items()}

    def read_bytes(self) -> bytes:
        return self.local.read_bytes() if self.local else self._request(lambda fs: fs.cat_file(self.url))

    def read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        """Read byte ranges of the files in this folder. An object store is sent all of the requests concurrently."""
        if self.local:
            return [_read_local_range(f"{self.url}/{name}", offset, size) for name, offset, size in ranges]
        if not ranges:
            return []
        url_ranges = [(f"{self.url.rstrip('/')}/{name}", offset, size) for name, offset, size in ranges]
        return self._request(lambda fs: _read_remote_ranges(fs, url_ranges))

    def read_into(self, ranges: Sequence[tuple[str, int, memoryview]]) -> None:
        """Fill buffers from the files in this folder. Each range is a file's name, an offset and a buffer.

        If a file ends before its buffer is full, the rest of the buffer is left unchanged.
        """
        if self.local:
            file_name = itemgetter(0)
            for name, file_ranges in groupby(sorted(ranges, key=file_name), key=file_name):
                with open(f"{self.url}/{name}", "rb", buffering=0) as file:
                    for _, offset, buffer in file_ranges:
                        os.preadv(file.fileno(), [buffer], offset)
        else:
            contents = self.read_ranges([(name, offset, len(buffer)) for name, offset, buffer in ranges])
            for (_, _, buffer), content in zip(ranges, contents, strict=True):
                buffer[: len(content)] = content

    @contextmanager
    def atomic_write(self) -> Iterator[Path]:
        """Yield a temporary local path to write to. If the block succeeds, the file appears here atomically."""
        if self.local:
            self.local.parent.mkdir(parents=True, exist_ok=True)
            with atomic_replace(self.local) as temporary_path:
                yield temporary_path
        else:
            with tempfile.NamedTemporaryFile() as file:
                yield Path(file.name)
                self._request(lambda fs: fs.put_file(file.name, self.url))

    def write_bytes(self, content: bytes) -> None:
        with self.atomic_write() as path:
            path.write_bytes(content)

    def move_to(self, destination: "Location") -> None:
        if self.local and destination.local:
            destination.local.parent.mkdir(exist_ok=True)
            try:
                self.local.replace(destination.local)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                # A symlinked folder is on another file system, so the file must be copied.
                with destination.atomic_write() as path:
                    shutil.copyfile(self.local, path)
                self.unlink()
        else:
            self._request(lambda fs: fs.cp_file(self.url, destination.url))
            self.unlink()

    def unlink(self) -> None:
        """Delete this file if it exists."""
        with suppress(FileNotFoundError):
            if self.local:
                self.local.unlink()
            else:
                self._request(lambda fs: fs.rm_file(self.url))

    def _resolve_url(self) -> tuple[FileSystem, str]:
        """Return the file system that serves this URL, and the URL's path within that file system."""
        import fsspec

        options = S3_OPTIONS if self.url.startswith("s3") else {}
        return fsspec.url_to_fs(self.url, use_listings_cache=False, **options)

    def _request(self, operation: Callable[[FileSystem], T]) -> T:
        """Run an operation on this URL's file system, and retry it during an outage.

        Only a store that has been reached before is retried. Otherwise the address is probably wrong.
        """
        deadline = time.monotonic() + _MAX_OUTAGE_SECONDS
        fs = None
        has_warned = False
        while True:
            try:
                fs, _ = self._resolve_url()
                result = operation(fs)
            except (FileNotFoundError, PermissionError) as error:
                raise type(error)(f"{self.url}: {first_line(error)}") from error
            except Exception as error:  # each store's client has different exception types
                if fs not in _reached_file_systems or time.monotonic() > deadline:
                    raise SemdecError(
                        f"cannot reach {self.url}: {first_line(error)}.",
                        "Check the address, the credentials and the network, then run the same command again.",
                    ) from error
                if not has_warned:
                    log.warning(f"cannot reach {self.url} ({first_line(error)}). Trying for {_MAX_OUTAGE_SECONDS} s.")
                    has_warned = True
                time.sleep(1)
            else:
                _reached_file_systems.add(fs)
                return result


PathOrUrl = str | Path | Location


def _local_file_sizes(folder: Path) -> dict[str, int]:
    # `rglob` does not follow symlinks, and a subfolder such as `train` may be one.
    linked_folders = [path for path in folder.glob("*") if path.is_symlink() and path.is_dir()]
    sizes = {}
    for root in (folder, *linked_folders):
        for path in root.rglob("*"):
            with suppress(FileNotFoundError):  # another worker may have just renamed the file
                status = path.stat()
                if S_ISREG(status.st_mode):
                    sizes[path.relative_to(folder).as_posix()] = status.st_size
    return sizes


def _read_local_range(path: str, offset: int, size: int) -> bytes:
    with open(path, "rb", buffering=0) as file:
        # A damaged index can ask for any size and offset, so both are clamped before `pread` allocates memory.
        file_size = os.fstat(file.fileno()).st_size
        return os.pread(file.fileno(), min(size, file_size), min(offset, file_size))


def _read_remote_ranges(fs: FileSystem, ranges: Sequence[ByteRange]) -> list[bytes]:
    """Read byte ranges from an object store. On S3, try the faster presigned URLs first.

    Any range that fails there is read again through fsspec, which retries and reports the cause of an error.
    """
    if "s3" not in fs.protocol or _signing_failures[fs] >= _MAX_SIGNING_FAILURES:
        return _read_with_fsspec(fs, ranges)

    contents = read_signed(fs, ranges)
    failed = [byte_range for byte_range, content in zip(ranges, contents, strict=True) if content is None]
    retried = iter(_read_with_fsspec(fs, failed) if failed else [])

    # Signed reads can fail for good: behind a proxy, or if s3fs only learns the bucket's region from a redirect.
    if len(failed) == len(ranges):
        _signing_failures[fs] += 1
    else:
        _signing_failures[fs] = 0
    if _signing_failures[fs] == _MAX_SIGNING_FAILURES:
        log.warning("signed reads fail on this store, so reading is slower. Check AWS_DEFAULT_REGION and any proxy.")
    return [next(retried) if content is None else content for content in contents]


def _read_with_fsspec(fs: FileSystem, ranges: Sequence[ByteRange]) -> list[bytes]:
    urls = [url for url, _, _ in ranges]
    starts = [offset for _, offset, _ in ranges]
    ends = [offset + size for _, offset, size in ranges]
    results = fs.cat_ranges(urls, starts, ends, on_error="return")
    for url, result in zip(urls, results, strict=True):
        if isinstance(result, FileNotFoundError):
            raise FileNotFoundError(f"{url} is missing")
        if isinstance(result, Exception):
            raise result
    return results
