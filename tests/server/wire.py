"""A client that is light enough to run by the hundred in one event loop."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

from tests.server.process import HOST


def encoded(path, body):
    """A POST, after which the server closes the connection."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data


@asynccontextmanager
async def sent(port, request):
    """Gives the reader of the reply, and hangs up at the end."""
    reader, writer = await asyncio.open_connection(HOST, port, limit=1 << 24)
    try:
        writer.write(request)
        await writer.drain()
        yield reader
    finally:
        writer.transport.abort()


async def read_status(reader):
    return int((await reader.readuntil(b"\r\n\r\n")).split()[1])


async def read_events(reader):
    """The data of each server-sent event, and when it came. None is split over HTTP's chunks."""
    while size := int(await reader.readline(), 16):
        chunk, now_s = await reader.readexactly(size + 2), time.perf_counter()
        for line in chunk.splitlines():
            if line.startswith(b"data: "):
                yield line.removeprefix(b"data: "), now_s
