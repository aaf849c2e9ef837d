"""A small HTTP/2 server for duplex streams.

Hypercorn would be the usual choice, but it drops a whole connection when data arrives for a stream that has been
answered, and stalls all of a connection's streams behind a slow one. AWS's SDK shares one connection between streams.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import suppress

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes

MAX_STREAMS = 1024
# Wide enough for every stream's own 64 KiB window, so that only the stream's window ever holds a sender back.
_CONNECTION_WINDOW_BYTES = 2 * MAX_STREAMS * 65_535


class Exchange:
    """One request and its response, which may both be in progress."""

    def __init__(self, connection: "Connection", stream_id: int, headers: Mapping[str, str]) -> None:
        self.headers = headers
        self.inbox: asyncio.Queue[events.DataReceived | None] = asyncio.Queue()  # Bounded by flow control.
        self._connection = connection
        self._h2 = connection.h2
        self._id = stream_id
        self._unsent = b""

    async def body(self) -> AsyncIterator[bytes]:
        while event := await self.inbox.get():
            self._h2.acknowledge_received_data(event.flow_controlled_length, self._id)
            self._connection.flush()
            yield event.data

    def respond(self, status: int, headers: Mapping[str, str]) -> None:
        self._h2.send_headers(self._id, [(":status", str(status)), *headers.items()])
        self._connection.flush()

    async def write(self, data: bytes) -> None:
        # What a cancelled write leaves goes out before the next one, so that no message is torn.
        self._unsent += data
        while self._unsent:
            room = min(self._h2.local_flow_control_window(self._id), self._h2.max_outbound_frame_size)
            if room <= 0:
                await self._connection.window_opened()
                continue
            self._h2.send_data(self._id, self._unsent[:room])
            self._unsent = self._unsent[room:]
            self._connection.flush()

    def finish(self) -> None:
        with suppress(ProtocolError):
            self._h2.end_stream(self._id)
            # RFC 9113, 8.1: a reset without an error tells a caller who is still sending that the reply is whole.
            self._h2.reset_stream(self._id)
        while not self.inbox.empty():
            if event := self.inbox.get_nowait():
                self._h2.acknowledge_received_data(event.flow_controlled_length, self._id)
        self._connection.flush()


class Connection(asyncio.Protocol):
    def __init__(self, handle: Callable[[Exchange], Coroutine], open_connections: set["Connection"]) -> None:
        self.h2 = H2Connection(H2Configuration(client_side=False, header_encoding="latin-1"))
        self._handle = handle
        self._open_connections = open_connections
        self._streams: dict[int, tuple[Exchange, asyncio.Task]] = {}
        self._window = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport = transport
        self._open_connections.add(self)
        self.h2.initiate_connection()
        self.h2.update_settings({SettingCodes.MAX_CONCURRENT_STREAMS: MAX_STREAMS})
        self.h2.increment_flow_control_window(_CONNECTION_WINDOW_BYTES)
        self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.discard(self)
        for _, task in self._streams.values():
            task.cancel()

    def data_received(self, data: bytes) -> None:
        try:
            for event in self.h2.receive_data(data):
                self._dispatch(event)
        except ProtocolError:
            self.flush()
            self.transport.close()
        self.flush()

    def flush(self) -> None:
        if (data := self.h2.data_to_send()) and not self.transport.is_closing():
            self.transport.write(data)

    async def window_opened(self) -> None:
        self._window.clear()
        await self._window.wait()

    def _dispatch(self, event: events.Event) -> None:
        match event:
            case events.RequestReceived():
                exchange = Exchange(self, event.stream_id, {str(name): str(value) for name, value in event.headers})
                self._streams[event.stream_id] = exchange, asyncio.create_task(self._serve(event.stream_id, exchange))
            case events.DataReceived() if event.stream_id in self._streams:
                self._streams[event.stream_id][0].inbox.put_nowait(event)
            case events.StreamEnded() if event.stream_id in self._streams:
                self._streams[event.stream_id][0].inbox.put_nowait(None)
            case events.StreamReset() if event.stream_id in self._streams:
                self._streams[event.stream_id][1].cancel()
            case events.WindowUpdated() | events.RemoteSettingsChanged():
                self._window.set()
            case events.ConnectionTerminated():
                self.transport.close()

    async def _serve(self, stream_id: int, exchange: Exchange) -> None:
        try:
            with suppress(ProtocolError):  # The caller closed the stream under us.
                await self._handle(exchange)
        finally:
            del self._streams[stream_id]
            exchange.finish()
