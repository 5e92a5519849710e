"""The routes of `--allow-tracing`: the load now, and a trace of the next steps."""

import asyncio
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from mpkspec.engine.driver import Driver
from mpkspec.engine.engine import Engine
from mpkspec.server.errors import ApiError
from mpkspec.server.metrics import Metrics
from mpkspec.trace import remote
from mpkspec.trace.file import save_trace
from mpkspec.trace.log import empty
from mpkspec.trace.record import Recorder

T = TypeVar("T")

_POLL_S = 0.01


def _seconds(request: Request) -> float:
    if unknown := request.query_params.keys() - {"seconds"}:
        raise ApiError("this route takes only `seconds`", min(unknown), code="unknown_parameter")
    try:
        seconds = float(request.query_params.get("seconds", remote.DEFAULT_S))
    except ValueError:
        seconds = 0
    if not 0 < seconds <= remote.MOST_S:
        message = f"`seconds` must be a number above 0 and at most {remote.MOST_S}"
        raise ApiError(message, "seconds", code="invalid_value")
    return seconds


def trace_file(recorder: Recorder) -> bytes:
    """Without the experts that each row chose, from which its token could be guessed."""
    trace = recorder.finish()
    timelines = (replace(t, steps=replace(t.steps, experts=empty())) for t in trace.timelines)
    with tempfile.TemporaryDirectory() as folder:
        save_trace(replace(trace, timelines=tuple(timelines)), path := Path(folder, "trace"))
        return path.read_bytes()


class Tracing:
    def __init__(self, name: str, engine: Engine, driver: Driver, metrics: Metrics) -> None:
        self._name, self._engine, self._driver, self._metrics = name, engine, driver, metrics
        self._is_capturing = False

    async def load(self, request: Request) -> Response:
        scheduler, sample = self._engine.scheduler, self._metrics.sample
        load = remote.Load(
            model=self._name,
            device=self._engine.backend.device_name,
            clock_s=time.perf_counter(),
            running=len(scheduler.residents.running),
            waiting=len(scheduler.residents.waiting),
            kv_pages=scheduler.pool.size,
            kv_pages_used=scheduler.pool.size - scheduler.pool.free,
            steps=scheduler.steps,
            prompt_tokens=int(sample("prompt_tokens_total")),
            cached_tokens=int(sample("prefix_cache_hit_tokens_total")),
            new_tokens=int(sample("generated_tokens_total")),
            first_tokens=int(sample("time_to_first_token_seconds_count")),
            first_tokens_s=sample("time_to_first_token_seconds_sum"),
        )
        return JSONResponse(load.model_dump())

    async def _between_steps(self, action: Callable[[], T]) -> T:
        """It runs even if this task is cancelled."""
        return await asyncio.shield(asyncio.wrap_future(self._driver.between_steps(action)))

    async def _wait(self, request: Request, seconds: float, until: Callable[[], bool]) -> None:
        """No longer than the client does."""
        deadline_s = time.monotonic() + seconds
        while time.monotonic() < deadline_s and not (until() or await request.is_disconnected()):
            await asyncio.sleep(_POLL_S)

    async def _record(self, request: Request, seconds: float) -> Recorder:
        engine, stack = self._engine, ExitStack()

        def begin() -> tuple[Recorder, int]:
            return stack.enter_context(engine.tracing()), engine.scheduler.steps

        try:
            recorder, steps = await self._between_steps(begin)
            await self._wait(request, remote.FIRST_STEP_S, lambda: engine.scheduler.steps > steps)
            if engine.scheduler.steps > steps:
                await self._wait(request, seconds, lambda: recorder.hang is not None)
        finally:
            await self._between_steps(stack.close)
        return recorder

    async def capture(self, request: Request) -> Response:
        seconds = _seconds(request)
        if self._is_capturing:
            raise ApiError("another capture is under way", status=409, code="capture_in_progress")
        self._is_capturing = True
        try:
            recorder = await self._record(request, seconds)
            if not recorder.has_steps:
                message = f"the server ran no step in {remote.FIRST_STEP_S} s"
                raise ApiError(message, status=409, code="no_steps")
            content = await asyncio.to_thread(trace_file, recorder)
        except Exception as error:
            raise ApiError.of(error) from None
        finally:
            self._is_capturing = False
        return Response(content, media_type="application/zip")
