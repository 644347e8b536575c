"""The files of a shard set, on a disk or in an object store, through fsspec."""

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
from operator import add, itemgetter
from pathlib import Path
from stat import S_ISREG
from typing import Any, TypeVar

from semdec.errors import SemdecError, summary
from semdec.files import replacing
from semdec.shards.s3 import S3_OPTIONS, read_signed

log = logging.getLogger("semdec")
T = TypeVar("T")

OUTAGE_SECONDS = 120
_MOST_SIGNING_FAILURES = 8  # in a row, where the store's own client did get the bytes
_has_answered: set[Any] = set()
_signing_failures = Counter[Any]()


class Location:
    """A path, or a URL such as `s3://bucket/shards`."""

    def __init__(self, where: "PathOrUrl") -> None:
        self.url = str(where).removeprefix("file://")
        self.local = None if "://" in self.url else Path(self.url)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return Location(self.local / name if self.local else f"{self.url.rstrip('/')}/{name}")

    def is_file(self) -> bool:
        return self.local.is_file() if self.local else self._remote(lambda fs: fs.exists(self.url))

    def sizes(self) -> dict[str, int]:
        """Each file below this folder by its relative name, if the folder exists."""
        if self.local:
            sizes, links = {}, (path for path in self.local.glob("*") if path.is_symlink() and path.is_dir())
            for path in (path for top in (self.local, *links) for path in top.rglob("*")):
                with suppress(FileNotFoundError):  # another worker has just renamed it
                    if S_ISREG((status := path.stat()).st_mode):
                        sizes[path.relative_to(self.local).as_posix()] = status.st_size
            return sizes
        start, found = self._remote(lambda fs: (len(fs._strip_protocol(self.url)) + 1, fs.find(self.url, detail=True)))
        return {name[start:]: info["size"] for name, info in found.items()}

    def read_bytes(self) -> bytes:
        return self.local.read_bytes() if self.local else self._remote(lambda fs: fs.cat_file(self.url))

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """Parts of the files in this folder, each as (name, offset, size). A store gets all the requests at once."""
        if self.local:
            return [_read_range(f"{self.url}/{name}", offset, size) for name, offset, size in ranges]
        wanted = [(f"{self.url.rstrip('/')}/{name}", offset, size) for name, offset, size in ranges]
        return self._remote(lambda fs: _read_remote_ranges(fs, wanted)) if ranges else []

    def read_into(self, ranges: Sequence[tuple[str, int, memoryview]]) -> None:
        """The same into buffers, each as (name, offset, buffer). What lies past a file's end is left as it was."""
        if not self.local:
            contents = self.read_ranges([(name, offset, len(buffer)) for name, offset, buffer in ranges])
            for (*_, buffer), content in zip(ranges, contents, strict=True):
                buffer[: len(content)] = content
            return
        for name, its in groupby(sorted(ranges, key=itemgetter(0)), itemgetter(0)):
            with open(f"{self.url}/{name}", "rb", buffering=0) as file:
                for _, offset, buffer in its:
                    os.preadv(file.fileno(), [buffer], offset)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """A local file to write, which appears here whole when the block ends well."""
        if self.local:
            self.local.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.local) as partial:
                yield partial
            return
        with tempfile.NamedTemporaryFile() as file:
            yield Path(file.name)
            self._remote(lambda fs: fs.put_file(file.name, self.url))

    def write_bytes(self, content: bytes) -> None:
        with self.writing() as path:
            path.write_bytes(content)

    def move_to(self, target: "Location") -> None:
        if self.local and target.local:
            target.local.parent.mkdir(exist_ok=True)
            try:
                self.local.replace(target.local)
            except OSError as error:
                if error.errno != errno.EXDEV:  # a folder links to another file system
                    raise
                with target.writing() as copy:
                    shutil.copyfile(self.local, copy)
                self.unlink()
        else:
            self._remote(lambda fs: fs.cp_file(self.url, target.url))
            self.unlink()

    def unlink(self) -> None:
        with suppress(FileNotFoundError):
            self.local.unlink() if self.local else self._remote(lambda fs: fs.rm_file(self.url))

    def _remote(self, request: Callable[[Any], T]) -> T:
        """A store that has answered before is given time to come back. One that never has is likely misnamed."""
        import fsspec

        options = S3_OPTIONS if self.url.startswith("s3") else {}
        remedy = "Check the address, the credentials and the network, then run the same command again."
        fs, started, warned = None, time.monotonic(), False
        while True:
            try:
                fs = fsspec.url_to_fs(self.url, use_listings_cache=False, **options)[0]
                result = request(fs)
            except (FileNotFoundError, PermissionError) as error:
                raise type(error)(f"{self.url}: {summary(error)}") from error
            except Exception as error:  # each store's client raises its own
                if fs not in _has_answered or time.monotonic() - started > OUTAGE_SECONDS:
                    raise SemdecError(f"cannot reach {self.url}: {summary(error)}.", remedy) from error
                if not warned:
                    log.warning(f"cannot reach {self.url} ({summary(error)}). Trying for {OUTAGE_SECONDS} s.")
                warned = True
                time.sleep(1)
            else:
                _has_answered.add(fs)
                return result


PathOrUrl = str | Path | Location


def _read_remote_ranges(fs: Any, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
    """The store's own client takes whatever signed reads leave, because it retries and names the cause."""
    signs = "s3" in fs.protocol and _signing_failures[fs] < _MOST_SIGNING_FAILURES
    parts: list[Any] = read_signed(fs, ranges) if signs else [None] * len(ranges)
    if left := [at for at, part in enumerate(parts) if part is None]:
        urls, starts, sizes = zip(*(ranges[at] for at in left), strict=True)
        again = fs.cat_ranges(list(urls), list(starts), list(map(add, starts, sizes)), on_error="return")
        for at, url, part in zip(left, urls, again, strict=True):
            if isinstance(part, Exception):
                raise FileNotFoundError(f"{url} is missing") if isinstance(part, FileNotFoundError) else part
            parts[at] = part
    if signs:  # a proxy, or a region that s3fs learns by redirect, can fail them all
        _signing_failures[fs] = _signing_failures[fs] + 1 if len(left) == len(ranges) else 0
        if _signing_failures[fs] == _MOST_SIGNING_FAILURES:
            log.warning(
                "signed reads fail on this store, so reading is slower. Check AWS_DEFAULT_REGION and any proxy."
            )
    return parts


def _read_range(path: str, offset: int, size: int) -> bytes:
    """It is cut at the file's end first, because a damaged index can ask for anything."""
    with open(path, "rb", buffering=0) as file:
        end = os.fstat(file.fileno()).st_size
        return os.pread(file.fileno(), min(size, end), min(offset, end))
