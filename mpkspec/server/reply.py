"""Sends a call's reply, whole or as server-sent events, and cancels it if the client leaves."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from itertools import starmap

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from mpkspec.api.results import Delta
from mpkspec.server.calls import Call, Calls, Choice
from mpkspec.server.errors import ApiError
from mpkspec.server.fields import Json

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold tokens back
]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % to_json(data)


class Writer(ABC):
    """A route's way of writing a call's results."""

    def __init__(self, call: Call, model: str) -> None:
        self.call, self.model, self.created = call, model, int(time.time())

    @abstractmethod
    def whole(self) -> Json:
        """The reply that is not streamed, once the call has ended."""

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, choice: Choice, delta: Delta) -> bytes: ...

    @abstractmethod
    def closing(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """Ends a stream whose status has been sent."""


class Reply(Response):
    def __init__(self, calls: Calls, writer: Writer) -> None:
        super().__init__()
        self._calls, self._call, self._writer = calls, writer.call, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """An ApiError that is raised here still gets its status, as nothing has been sent."""
        call = self._call
        with self._calls.running(call):
            watcher = asyncio.create_task(self._watch(receive))
            try:
                while not (call.error or (call.choices and (call.streams or not call.unfinished))):
                    await call.next_change()
                if call.error:
                    raise call.error
                if call.streams:
                    await self._stream(send)
                else:
                    body = await asyncio.to_thread(lambda: to_json(self._writer.whole()))
                    await Response(body, media_type="application/json")(scope, receive, send)
            finally:
                watcher.cancel()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._call.fail(ApiError("the client has closed its connection", status=499))

    async def _stream(self, send: Send) -> None:
        call, writer = self._call, self._writer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        body = writer.opening()
        while True:
            news, call.news = call.news, []
            body += b"".join(starmap(writer.events, news))
            if call.error or not call.unfinished:
                break
            if body:
                await send({"type": "http.response.body", "body": body, "more_body": True})
                body = b""
            if not (call.news or call.error):  # which may have come while `send` was waiting
                await call.next_change()
        body += writer.failure(call.error) if call.error else writer.closing()
        await send({"type": "http.response.body", "body": body})
