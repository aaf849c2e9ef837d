"""The HTTP surface: SageMaker's /ping and /invocations, /metrics, and enough of KServe v2 for perf_analyzer."""

import asyncio
import contextlib
import logging
from dataclasses import asdict

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from triton_front import bodies, kserve, repository
from triton_front.ensembles import Answer, Similarity
from triton_front.errors import ApiError
from triton_front.service import Service
from triton_front.streaming import AnswerStream, ending, to_json

log = logging.getLogger(__name__)

_UPLOAD_SECONDS = 60


def make_app(service: Service) -> web.Application:
    routes = _Routes(service)
    app = web.Application(client_max_size=bodies.MAX_BODY_BYTES + 1, middlewares=[routes.errors_as_json])
    app.add_routes(
        [
            web.get("/ping", routes.ping),
            web.post("/ping", routes.ping),
            web.post("/invocations", routes.invoke),
            web.get("/metrics", routes.metrics),
            web.get("/v2", routes.describe_server),
            web.get("/v2/models/{model}", routes.describe_model),
            web.get("/v2/models/{model}/{part:config}", routes.describe_model),
            web.post("/v2/models/{model}/infer", routes.invoke),
        ]
    )
    return app


class _Routes:
    def __init__(self, service: Service) -> None:
        self._service = service

    @web.middleware
    async def errors_as_json(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
            error = ApiError("not_found", f"There is no {request.method} {request.path[:80]}. Use POST /invocations.")
        except ConnectionError:
            error = ApiError("bad_request", "The connection closed before the call had ended.")
        except Exception as cause:
            error = self._counted(cause)
        return _json(error.body(), error.status)

    def _counted(self, cause: Exception) -> ApiError:
        if not isinstance(cause, ApiError):
            log.error("A request failed", exc_info=cause)
            cause = ApiError("internal_error", "The server failed. Its log has the cause.")
        if cause.code == "busy":
            self._service.metrics.add("Refusals")
        elif cause.code in ("internal_error", "timeout"):
            self._service.metrics.add("Errors")
        return cause

    async def ping(self, request: web.Request) -> web.Response:
        if not await self._service.is_healthy():
            raise ApiError("not_ready", "The models are not ready.")
        return _json({"status": "ready"})

    async def metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._service.metrics), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def describe_server(self, request: web.Request) -> web.Response:
        return _json({"name": "sagestream", "version": "1", "extensions": ["binary_tensor_data"]})

    async def describe_model(self, request: web.Request) -> web.Response:
        name = request.match_info["model"]
        if name not in (repository.SIMILARITY, repository.VLM):
            raise ApiError("not_found", f"The models are {repository.SIMILARITY} and {repository.VLM}.")
        return _json(kserve.describe(name, request.match_info.get("part")))

    async def invoke(self, request: web.Request) -> web.StreamResponse:
        header, binary = kserve.split_body(request.headers, await _read(request))
        document = bodies.load_json(header)
        if "inputs" in document:
            return await self._invoke_kserve(kserve.Call(document, binary))
        body = bodies.parse(document)
        if isinstance(body, bodies.Pair):
            (result,) = await self._service.score([(body.text_a, body.text_b)])
            return _json(asdict(result))
        if isinstance(body, bodies.Pairs):
            return _json({"results": [asdict(result) for result in await self._service.score(body.pairs)]})
        if body.stream:
            return await self._stream(request, body)
        answer = await self._service.ask(body)
        return _json(ending(answer) | answer.stages)

    async def _invoke_kserve(self, call: kserve.Call) -> web.Response:
        result: Answer | list[Similarity]
        if isinstance(call.request, bodies.Question):
            result = await self._service.ask(call.request)
        else:
            result = await self._service.score(call.request.pairs)
        body, headers = call.reply(result)
        return web.Response(body=body, headers=headers)

    async def _stream(self, request: web.Request, question: bodies.Question) -> web.StreamResponse:
        stream = AnswerStream(request)
        keep_alive = asyncio.create_task(stream.keep_alive())
        try:
            answer = await self._service.ask(question, stream.advance)
            last = {"stage": "done", "text": "", **ending(answer)}
        except Exception as cause:
            if not stream.response.prepared or isinstance(cause, ConnectionError):
                raise
            last = self._counted(cause).body()
        finally:
            keep_alive.cancel()
        with contextlib.suppress(ConnectionError):
            await stream.write(last)
        return stream.response


async def _read(request: web.Request) -> bytes:
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise ApiError("too_large", "The body is over 6 MiB. Scale the image down, or send fewer pairs.") from None
    except TimeoutError:
        raise ApiError("bad_request", f"The body did not arrive within {_UPLOAD_SECONDS} s.") from None


def _json(document: object, status: int = 200) -> web.Response:
    return web.Response(body=to_json(document), status=status, content_type="application/json")
