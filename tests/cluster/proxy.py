"""A far and unreliable way to a server on loopback, for requests that have no body."""

import asyncio
import multiprocessing
import random
from contextlib import contextmanager, suppress

from tests.ranks import free_port

_BODY = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
_SLOW_DOWN = b"HTTP/1.1 503 Slow Down\r\nContent-Length: %d\r\n\r\n%s" % (len(_BODY), _BODY)


@contextmanager
def proxy(port, latency, faults):
    """Yields its URL. Of the reads, a share of `faults` is throttled, and as many lose their connection midway."""
    context, own = multiprocessing.get_context("spawn"), free_port()
    ready = context.Event()
    process = context.Process(target=_serve, args=(own, port, latency, faults, ready))
    process.start()
    try:
        assert ready.wait(60)
        yield f"http://127.0.0.1:{own}"
    finally:
        process.kill()
        process.join()


def _serve(own, port, latency, faults, ready):
    rng = random.Random(0)

    async def connection(requests, client):
        responses, server = await asyncio.open_connection("127.0.0.1", port)
        luck = 1

        async def answer():
            while part := await responses.read(1 << 20):
                client.write(part[: len(part) // 2] if luck < faults else part)
                if luck < faults:
                    break
            client.close()

        answering = asyncio.create_task(answer())
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while request := await requests.readuntil(b"\r\n\r\n"):
                await asyncio.sleep(latency)
                luck = rng.random() if request.startswith(b"GET") else 1
                client.write(_SLOW_DOWN) if luck > 1 - faults and luck < 1 else server.write(request)
        answering.cancel()
        server.close()

    async def main():
        server = await asyncio.start_server(connection, "127.0.0.1", own, backlog=1024)
        ready.set()
        await server.serve_forever()

    asyncio.run(main())
