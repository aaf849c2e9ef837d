"""The playground spends the user's AWS credentials, so it answers its own page and no other."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 41_000_000  # A 30 MB picture in base64, and a question.
# Any port, since an SSH tunnel may change it. Any other name is a site that has pointed its DNS at this machine.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob:; media-src blob:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class OwnPageOnly:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        if scope["type"] == "lifespan" or not (refusal := _refusal(scope)):
            await self._app(scope, receive, send_with_headers)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await refusal(scope, receive, send_with_headers)


def _refusal(scope: Scope) -> JSONResponse | None:
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    # Browsers name the origin of every POST and WebSocket, which are the only requests that reach an endpoint.
    if not _LOOPBACK_HOST.fullmatch(host) or headers.get("origin") not in (None, f"http://{host}"):
        return JSONResponse({"error": "The playground answers only its own page, on 127.0.0.1 or localhost."}, 403)
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return JSONResponse({"error": f"A request must state its length, of at most {MAX_BODY_BYTES:,} bytes."}, 413)
    return None
