"""The routes, the check of the API key, and what becomes of errors."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from mpkspec.server.body import parse, read_body
from mpkspec.server.errors import ApiError
from mpkspec.server.fields import Json, ModelFields
from mpkspec.server.reply import Reply, Writer
from mpkspec.server.routes import chat, completions, responses, tokens
from mpkspec.server.routes.response_fields import ResponseFields
from mpkspec.server.service import Service
from mpkspec.trace import remote

F = TypeVar("F", bound=ModelFields)

_OPEN_PATH = "/health"


def _refuse(service: Service, error: ApiError) -> Response:
    service.metrics.refused.labels(error.status).inc()
    return error.response()


class _RequireKey:
    def __init__(self, app: ASGIApp, service: Service, key: str) -> None:
        self._app, self._service, self._key = app, service, key.encode()

    def _is_allowed(self, scope: Scope) -> bool:
        if scope["path"].removeprefix(scope.get("root_path", "")) == _OPEN_PATH:
            return True
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(key.strip(), self._key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and not self._is_allowed(scope):
            message = "this server needs its API key, as `Authorization: Bearer KEY`"
            app = _refuse(self._service, ApiError(message, status=401, code="invalid_api_key"))
        await app(scope, receive, send)


def _post(
    service: Service, fields: type[F], begin: Callable[[Service, F], Writer | Json]
) -> Callable[[Request], Awaitable[Response]]:
    """Parsing, templates, tokenising and grammars all run off the event loop."""

    def answer(body: bytes, arrived_s: float) -> Response:
        service.check_name((given := parse(fields, body)).model)
        if isinstance(begun := begin(service, given), Writer):
            begun.call.arrived_s = arrived_s
            return Reply(service.calls, begun)
        return JSONResponse(begun)

    async def route(request: Request) -> Response:
        arrived_s = time.perf_counter()
        service.calls.require_room(1)
        body = await read_body(request)
        with service.calls.preparing():
            try:
                return await asyncio.to_thread(answer, body, arrived_s)
            except Exception as error:
                raise ApiError.of(error) from None

    return route


def build_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    card = {
        "id": service.settings.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "mpkspec",
        "max_model_len": service.max_context,
    }

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return _refuse(service, error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"there is no route {request.method} {request.url.path}"
        response = _refuse(service, ApiError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response

    @app.api_route(_OPEN_PATH, methods=["GET", "HEAD"])
    async def health() -> Response:
        if not service.calls.driver.is_healthy:
            raise ApiError("the model can no longer run; restart the server", status=503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_name(name)
        return JSONResponse(card)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return JSONResponse(tokens.tokenizer_info(service))

    for path, route in {
        "/v1/chat/completions": _post(service, chat.ChatFields, chat.begin),
        "/v1/completions": _post(service, completions.CompletionFields, completions.begin),
        "/v1/responses": _post(service, ResponseFields, responses.begin),
        "/tokenize": _post(service, tokens.TokenizeFields, tokens.tokenize),
        "/detokenize": _post(service, tokens.DetokenizeFields, tokens.detokenize),
    }.items():
        app.add_route(path, route, methods=["POST"])
    if service.settings.allow_tracing:
        app.add_route(remote.LOAD_PATH, service.tracing.load, methods=["GET"])
        app.add_route(remote.TRACE_PATH, service.tracing.capture, methods=["POST"])
    if key := service.settings.api_key:
        app.add_middleware(_RequireKey, service, key)
    return app
