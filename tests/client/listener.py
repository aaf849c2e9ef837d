"""A user's program: raw audio on standard input, one event a line on standard output.

It is a process so that it can run under the interpreter that has AWS's bidirectional SDK.
"""

import asyncio
import dataclasses
import json
import sys

from sagestream import AsyncVoiceClient, RetryPolicy, SagestreamError, VoiceClient

ready_file, transport, style, language = sys.argv[1:]
settings = {"transport": transport, "retry": RetryPolicy(500, first_delay_seconds=0.02, max_delay_seconds=0.2)}
chunks = iter(lambda: sys.stdin.buffer.raw.read(32_001), b"")


def show(event):
    print(json.dumps({"type": type(event).__name__, **dataclasses.asdict(event)}), flush=True)


async def listen():
    async for event in client.stream(chunks, language=language):
        show(event)


try:
    if style == "async":
        client = AsyncVoiceClient(ready_file, **settings)
        asyncio.run(listen())
    else:
        client = VoiceClient(ready_file, **settings)
        for event in client.stream(chunks, language=language):
            show(event)
    print(json.dumps({"type": "End", "transport": client.transport}))
except SagestreamError as error:
    print(json.dumps({"type": type(error).__name__, "code": error.code, "message": str(error)}))
