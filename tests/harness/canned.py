"""A server on loopback that answers 200 with given streams, as a broken relay or a proxy might."""

import asyncio
import contextlib

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n"


@contextlib.asynccontextmanager
async def canned(*streams):
    """Gives its URL. A stream is a list of bytes to send and seconds to stay quiet. The last one repeats."""
    left = list(streams)

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            await reader.readuntil(b"\r\n\r\n")
            for part in [HEAD, *(left.pop(0) if left[1:] else left[0])]:
                if isinstance(part, bytes):
                    writer.write(part)
                else:
                    await asyncio.sleep(part)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
