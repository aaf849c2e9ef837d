"""The page's files, and the three calls that it makes."""

import asyncio
import json
import mimetypes
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, WebSocket, WebSocketDisconnect
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from pydantic import Base64Bytes, BaseModel

from sagestream.client import BadRequest, SagestreamError, Similarity
from sagestream.playground.endpoints import Endpoints
from sagestream.playground.guard import OwnPageOnly
from sagestream.resources import SAMPLE

_QUEUED_CHUNKS = 600  # A minute of audio. Beyond it the browser is made to wait.

# Windows may call these text/plain, and a browser refuses to run a module of that type.
mimetypes.add_type("text/javascript", ".js")


class Pair(BaseModel):
    text_a: str
    text_b: str


class Question(BaseModel):
    image: Base64Bytes
    question: str


def make_app(endpoints: Endpoints) -> FastAPI:
    # FastAPI's documentation pages load their scripts from the internet.
    app = FastAPI(openapi_url=None)
    app.add_middleware(OwnPageOnly)

    @app.exception_handler(SagestreamError)
    def explain_failure(request: Request, error: SagestreamError) -> JSONResponse:
        return JSONResponse({"error": str(error)}, 400 if isinstance(error, BadRequest) else 502)

    @app.exception_handler(RequestValidationError)
    def explain_mistake(request: Request, error: RequestValidationError) -> JSONResponse:
        return JSONResponse({"error": "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors())}, 400)

    @app.get("/api/endpoints")
    def describe() -> dict[str, str]:
        return endpoints.describe()

    @app.get("/sample.flac")
    def sample() -> FileResponse:
        return FileResponse(SAMPLE)

    @app.post("/api/similarity")
    async def similarity(pair: Pair) -> Similarity:
        return await endpoints.triton().similarity(pair.text_a, pair.text_b)

    @app.post("/api/ask")
    async def ask(asked: Question) -> StreamingResponse:
        events = endpoints.triton().ask_stream(asked.image, asked.question)
        return StreamingResponse(_as_lines(events), media_type="application/jsonlines")

    @app.websocket("/api/listen")
    async def listen(socket: WebSocket, sample_rate: int, language: str = "") -> None:
        """Takes PCM16 in binary frames until a text frame ends the audio."""
        await socket.accept()
        chunks: asyncio.Queue[bytes | None] = asyncio.Queue(_QUEUED_CHUNKS)
        async with asyncio.TaskGroup() as tasks:
            captioning = tasks.create_task(_caption(socket, endpoints, chunks, sample_rate, language))
            receiving = tasks.create_task(_receive(socket, chunks))
            await asyncio.wait([captioning, receiving], return_when=asyncio.FIRST_COMPLETED)
            captioning.cancel()
            receiving.cancel()

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app


async def _receive(socket: WebSocket, chunks: asyncio.Queue[bytes | None]) -> None:
    while (message := await socket.receive())["type"] != "websocket.disconnect":
        await chunks.put(message.get("bytes"))


async def _caption(
    socket: WebSocket, endpoints: Endpoints, chunks: asyncio.Queue[bytes | None], sample_rate: int, language: str
) -> None:
    async def audio() -> AsyncIterator[bytes]:
        while (chunk := await chunks.get()) is not None:
            yield chunk

    async def events() -> AsyncGenerator[Any, None]:
        async with aclosing(endpoints.voice().stream(audio(), sample_rate=sample_rate, language=language)) as stream:
            async for event in stream:
                yield event

    with suppress(WebSocketDisconnect):
        async with aclosing(_as_lines(events())) as lines:
            async for line in lines:
                await socket.send_text(line)
        await socket.close()


async def _as_lines(events: AsyncGenerator[Any, None]) -> AsyncGenerator[str, None]:
    """The client's events as JSON, each with its class's name as `type`. A failure is the last of them."""
    try:
        async with aclosing(events):
            async for event in events:
                yield json.dumps({"type": type(event).__name__.lower(), **asdict(event)}) + "\n"
    except SagestreamError as error:
        yield json.dumps({"type": "error", "error": str(error)}) + "\n"
