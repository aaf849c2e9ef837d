"""InvokeEndpointWithBidirectionalStream: an HTTP/2 event stream on one side, the container's WebSocket on the other."""

import asyncio
import re
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidHandshake

from sagestream.local.runtime import eventstream
from sagestream.local.runtime.eventstream import MalformedStream, Part
from sagestream.local.runtime.http2 import Exchange
from sagestream.local.runtime.service import Endpoint, ServiceError

_ROUTE = re.compile(r"/endpoints/([^/]+)/invocations-bidirectional-stream")
_PATH = re.compile(r"[\w.-]+(/[\w.-]+)*", re.ASCII)
_QUERY_PAIR = re.compile(r"[\w-]+=([\w.~-]|%[0-9A-Fa-f]{2})+", re.ASCII)
_INVALID = "InputValidationError"
_UNANSWERED_PINGS = 5


async def serve(endpoint: Endpoint, exchange: Exchange) -> None:
    try:
        socket = await _connect(endpoint, _container_path(endpoint, exchange))
    except ServiceError as error:
        exchange.respond(error.status, error.headers)
        await exchange.write(error.body)
        return
    try:
        headers = {"x-amzn-invoked-production-variant": endpoint.variant_name, "x-amzn-requestid": str(uuid.uuid4())}
        exchange.respond(200, headers | {"content-type": eventstream.CONTENT_TYPE})
        await exchange.write(await _relay(endpoint, exchange, socket))
    finally:
        await _hang_up(socket)


def _container_path(endpoint: Endpoint, exchange: Exchange) -> str:
    route = _ROUTE.fullmatch(exchange.headers.get(":path", "").partition("?")[0])
    if not route or exchange.headers[":method"] != "POST":
        raise ServiceError(404, "UnknownOperationException", "This port serves only bidirectional streams.")
    endpoint.admit(route[1], exchange.headers, invalid=_INVALID)
    path = exchange.headers.get("x-amzn-sagemaker-model-invocation-path", "invocations-bidirectional-stream")
    if not _PATH.fullmatch(path):
        raise ServiceError(400, _INVALID, f"ModelInvocationPath {path!r} must be a path with no leading slash.")
    query = exchange.headers.get("x-amzn-sagemaker-model-query-string")
    if query and not all(_QUERY_PAIR.fullmatch(pair) for pair in query.split("&")):
        raise ServiceError(400, _INVALID, f"ModelQueryString {query!r} needs non-empty, percent-encoded values.")
    return f"/{path}?{query}" if query else f"/{path}"


async def _connect(endpoint: Endpoint, path: str) -> ClientConnection:
    limits = endpoint.limits
    try:
        return await connect(
            endpoint.container_url.replace("http", "ws", 1) + path,
            proxy=None,
            compression=None,
            max_size=limits.body_bytes,
            open_timeout=limits.invoke_seconds,
            close_timeout=2,
            ping_interval=limits.ping_seconds,
            ping_timeout=_UNANSWERED_PINGS * limits.ping_seconds,
        )
    except ConnectionRefusedError:
        raise ServiceError(503, "ServiceUnavailableError", "No instance of the endpoint is running.") from None
    except (InvalidHandshake, OSError):
        # The service passes on neither the status nor the body of a refused handshake.
        raise ServiceError(424, "ModelError", "Failed to establish a WebSocket connection to the model.") from None


async def _relay(endpoint: Endpoint, exchange: Exchange, socket: ClientConnection) -> bytes:
    """Runs until either side stops, as there is no half-close, and returns the event that ends the response."""
    tasks = [
        asyncio.create_task(_to_container(exchange, socket)),
        asyncio.create_task(_to_caller(socket, exchange, endpoint.limits.frame_bytes)),
    ]
    try:
        seconds = endpoint.limits.connection_seconds
        done, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    if not done:
        return eventstream.model_stream_error("ModelInvocationTimeExceeded", f"A connection may last {seconds:g} s.")
    return done.pop().result()


async def _to_container(exchange: Exchange, socket: ClientConnection) -> bytes:
    parts = eventstream.request_parts(exchange.body())
    try:
        async for part in parts:
            # Why the socket closed is for the other direction to report, after the frames that came before.
            with suppress(ConnectionClosed):
                await socket.send(_fragments(part, parts) if part.is_partial else part.data, text=part.is_text)
    except MalformedStream as error:
        return eventstream.message(
            {":message-type": "error", ":error-code": _INVALID, ":error-message": str(error)[:1024]}, b""
        )
    return b""


async def _fragments(first: Part, rest: AsyncIterator[Part]) -> AsyncIterator[bytes]:
    yield first.data
    async for part in rest:
        yield part.data
        if not part.is_partial:
            return
    raise MalformedStream("The input ended after a PARTIAL part.")


async def _to_caller(socket: ClientConnection, exchange: Exchange, frame_bytes: int) -> bytes:
    try:
        while True:
            await exchange.write(_as_parts([frame async for frame in socket.recv_streaming()], frame_bytes))
    except ConnectionClosed as closed:
        if closed.rcvd is None:
            return eventstream.model_stream_error("StreamBroken", "The connection to the model was reset or closed.")
        return eventstream.model_stream_error(str(closed.rcvd.code), closed.rcvd.reason)


def _as_parts(frames: list[str | bytes], frame_bytes: int) -> bytes:
    """One WebSocket message as events: a part for each frame, all but the last of them PARTIAL."""
    data_type = "UTF8" if isinstance(frames[0], str) else "BINARY"
    encoded = [frame.encode() if isinstance(frame, str) else frame for frame in frames]
    *partial, last = [
        frame[start : start + frame_bytes] for frame in encoded for start in range(0, len(frame), frame_bytes)
    ] or [b""]
    events = [eventstream.payload_part(data, DataType=data_type, CompletionState="PARTIAL") for data in partial]
    return b"".join([*events, eventstream.payload_part(last, DataType=data_type, CompletionState="COMPLETE")])


async def _hang_up(socket: ClientConnection) -> None:
    # A container that is applying back-pressure reads nothing, so even sending the Close may not finish.
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(socket.close(), socket.close_timeout)
    finally:
        socket.transport.abort()
