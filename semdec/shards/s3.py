"""This module makes many small reads from S3 through presigned URLs, which avoids most of s3fs's overhead per request.

With 50 ms of latency, one rank read 1,280 samples/s this way, against 420 with s3fs's `cat_ranges`, and used a quarter
of the CPU time.
"""

import asyncio
import atexit
import time
from collections.abc import Sequence
from functools import cache, lru_cache
from http import HTTPStatus
from typing import Any

_MAX_CONNECTIONS = 256
S3_OPTIONS = {"config_kwargs": {"max_pool_connections": _MAX_CONNECTIONS, "signature_version": "s3v4"}}

_URL_REUSE_SECONDS = 600
_SOCKET_TIMEOUT_SECONDS = 5


def read_signed(fs: Any, ranges: Sequence[tuple[str, int, int]]) -> list[bytes | None]:
    """Read byte ranges concurrently from an `S3FileSystem`. Each range is a URL, an offset and a size.

    Each range gets one attempt. Its result is None if that attempt fails or returns too few bytes.
    """
    from yarl import URL

    async def read(url: str, offset: int, size: int) -> bytes | None:
        headers = {"Range": f"bytes={offset}-{offset + size - 1}"}
        period = int(time.time()) // _URL_REUSE_SECONDS
        try:
            signed_url = URL(await _presign(fs, url, period), encoded=True)
            async with _http_session(fs.loop).get(signed_url, headers=headers, allow_redirects=False) as response:
                content = await response.read()
        except Exception:  # signing or the connection failed, and the caller will retry through s3fs
            return None
        is_complete = response.status == HTTPStatus.PARTIAL_CONTENT and len(content) == size
        return content if is_complete else None

    async def read_all() -> list[bytes | None]:
        return await asyncio.gather(*(read(url, offset, size) for url, offset, size in ranges))

    return asyncio.run_coroutine_threadsafe(read_all(), fs.loop).result()


@lru_cache(maxsize=1 << 14)
def _presign(fs: Any, url: str, period: int) -> asyncio.Future[str]:
    """Start to presign a URL. `period` is only a cache key, which makes each URL be signed again before it expires."""
    # `_url` is the coroutine behind the public `fs.sign`, which cannot be called from the event loop. Calling `sign`
    # from another thread takes about 1.7 times as long, and a large split has a new URL for almost every sample.
    return asyncio.ensure_future(fs._url(url, expires=2 * _URL_REUSE_SECONDS))


@cache
def _http_session(loop: asyncio.AbstractEventLoop) -> Any:
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=_SOCKET_TIMEOUT_SECONDS, sock_read=_SOCKET_TIMEOUT_SECONDS)
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=_MAX_CONNECTIONS), timeout=timeout)
    atexit.register(lambda: asyncio.run_coroutine_threadsafe(session.close(), loop).result())
    return session
