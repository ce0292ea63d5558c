"""A loopback TCP proxy that delays requests, counts response bytes, and can simulate downtime."""

import asyncio
import multiprocessing
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class DelayingProxy:
    """Runs in a separate process, so that it does not share the GIL with the code that is measured."""

    def __init__(self, port: int, delay: float) -> None:
        self._port, self._delay = port, delay
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.received_bytes, self._downtime_end = (multiprocessing.RawValue("d") for _ in range(2))

    def start_downtime(self, seconds: float) -> None:
        self._downtime_end.value = time.time() + seconds

    @contextmanager
    def run_in_subprocess(self) -> Iterator["DelayingProxy"]:
        process = multiprocessing.get_context("fork").Process(
            target=lambda: asyncio.run(self._serve_connections()), daemon=True
        )
        process.start()
        try:
            yield self
        finally:
            process.terminate()

    async def _serve_connections(self) -> None:
        await (await asyncio.start_server(self._handle_connection, sock=self._listener)).serve_forever()

    async def _handle_connection(
        self, client_reader: asyncio.StreamReader, client_writer: asyncio.StreamWriter
    ) -> None:
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._port, limit=1 << 20)
        await asyncio.gather(
            self._copy_stream(client_reader, server_writer, True),
            self._copy_stream(server_reader, client_writer, False),
        )

    async def _copy_stream(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, is_request: bool) -> None:
        with suppress(OSError):
            while (payload := await reader.read(1 << 20)) and time.time() > self._downtime_end.value:
                if is_request:
                    await asyncio.sleep(self._delay)
                else:
                    self.received_bytes.value += len(payload)
                writer.write(payload)
                await writer.drain()
        writer.close()
