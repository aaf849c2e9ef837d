"""Writes an answer as JSON Lines, stage by stage."""

import asyncio
import json
from typing import Any

from aiohttp import web

from triton_front.ensembles import Answer
from triton_steps.stages import STAGES, Deltas

KEEPALIVE_SECONDS = 15.0
"""boto3 gives up after 60 s without a byte, and a question can wait longer than that for its turn."""


def ending(answer: Answer) -> dict[str, Any]:
    usage = {"prompt_tokens": answer.prompt_tokens, "completion_tokens": answer.completion_tokens}
    return {"answer": answer.answer, "finish_reason": answer.finish_reason, "usage": usage}


class AnswerStream:
    """The status goes out with the first line, so whatever fails before that is an ordinary error reply."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers={"Content-Type": "application/jsonlines"})
        self._request = request
        self._deltas = Deltas()
        self._stage = STAGES[0]
        self._quiet = True

    async def write(self, line: dict[str, Any]) -> None:
        self._quiet = False
        await self.response.prepare(self._request)
        await self.response.write(to_json(line) + b"\n")

    async def advance(self, answer: Answer) -> None:
        for stage, text in self._deltas.advance(answer.stages):
            self._stage = stage
            await self.write({"stage": stage, "text": text})

    async def keep_alive(self) -> None:
        while True:
            self._quiet = True
            await asyncio.sleep(KEEPALIVE_SECONDS)
            if self._quiet:
                await self.write({"stage": self._stage, "text": ""})


def to_json(document: object) -> bytes:
    # An error may quote half a surrogate pair from the request.
    return json.dumps(document, ensure_ascii=False).encode(errors="replace")
