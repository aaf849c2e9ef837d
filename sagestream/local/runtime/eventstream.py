"""AWS's event-stream framing. botocore reads the format but cannot write it."""

import json
import struct
import zlib
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from dataclasses import dataclass

from botocore.eventstream import EventStreamBuffer, ParserError

CONTENT_TYPE = "application/vnd.amazon.eventstream"
_STRING_HEADER = 7


class MalformedStream(Exception):
    pass


@dataclass(frozen=True)
class Part:
    data: bytes
    is_text: bool
    is_partial: bool


def message(headers: Mapping[str, str], payload: bytes) -> bytes:
    block = b""
    for name, value in headers.items():
        key, text = name.encode(), value.encode()
        block += bytes([len(key)]) + key + struct.pack("!BH", _STRING_HEADER, len(text)) + text
    # The total counts two lengths and two checksums, of four bytes each.
    prelude = struct.pack("!II", 16 + len(block) + len(payload), len(block))
    return _with_checksum(_with_checksum(prelude) + block + payload)


def payload_part(data: bytes, **headers: str) -> bytes:
    kind = {":message-type": "event", ":event-type": "PayloadPart", ":content-type": "application/octet-stream"}
    return message(kind | headers, data)


def model_stream_error(code: str, text: str) -> bytes:
    kind = {":message-type": "exception", ":exception-type": "ModelStreamError", ":content-type": "application/json"}
    return message(kind, json.dumps({"ErrorCode": code, "Message": text}).encode())


async def request_parts(body: AsyncIterable[bytes]) -> AsyncIterator[Part]:
    """The parts of a bidirectional request. Each lies in a signed envelope, and an empty envelope ends the input."""
    envelopes = EventStreamBuffer()
    try:
        async for chunk in body:
            envelopes.add_data(chunk)
            for envelope in envelopes:
                if ":chunk-signature" not in envelope.headers:
                    raise MalformedStream("An event has no signature.")
                if not envelope.payload:
                    return
                yield _open(envelope.payload)
    except (ParserError, struct.error, KeyError, UnicodeDecodeError) as error:
        raise MalformedStream(f"The request is not an event stream: {error}") from error


def _open(contents: bytes) -> Part:
    buffer = EventStreamBuffer()
    buffer.add_data(contents)
    event = next(buffer, None)
    if event is None or event.headers.get(":event-type") != "PayloadPart":
        raise MalformedStream("Each event must be one PayloadPart.")
    data_type = event.headers.get("DataType", "BINARY")
    state = event.headers.get("CompletionState", "COMPLETE")
    if data_type not in ("UTF8", "BINARY"):
        raise MalformedStream(f"DataType is {data_type!r}; it must be UTF8 or BINARY.")
    if state not in ("PARTIAL", "COMPLETE"):
        raise MalformedStream(f"CompletionState is {state!r}; it must be PARTIAL or COMPLETE.")
    return Part(bytes(event.payload), is_text=data_type == "UTF8", is_partial=state == "PARTIAL")


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack("!I", zlib.crc32(data))
