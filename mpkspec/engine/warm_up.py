"""Does at the start all that an engine otherwise does when some request first needs it."""

import bisect

import numpy as np

from mpkspec.device.backend import Backend
from mpkspec.engine.engine import Engine
from mpkspec.engine.request import Request
from mpkspec.errors import InputError, format_bytes
from mpkspec.ir import step_tables
from mpkspec.ir.layout import MAX_SEQUENCES

_GPU_SHARE = 0.9  # of its free memory
_CPU_SHARE, _CPU_BYTES = 0.5, 2 << 30
_ALL_OPTIONS = step_tables.HAS_MASK | step_tables.HAS_PENALTIES | step_tables.RETURNS_LOGPROBS
_LEAST_CONTEXT = 2


def _pages_allowed(backend: Backend) -> int:
    if backend.cache_bytes is not None or not backend.page_bytes:
        return backend.most_pages()
    if backend.device == "cuda":
        return int(_GPU_SHARE * backend.most_pages())
    return min(int(_CPU_SHARE * backend.most_pages()), _CPU_BYTES // backend.page_bytes)


def warm_up(engine: Engine, max_context: int) -> int:
    """Compiles every kernel and allocates the whole KV cache. Gives the context that it holds."""
    pool = engine.scheduler.pool
    with engine.exclusive() as backend:
        backend.prepare(*backend.buckets_within(max_context))
        backend.prepare_options(_ALL_OPTIONS)
        pages = min(_pages_allowed(backend), MAX_SEQUENCES * pool.most_needed(max_context))
        context = bisect.bisect_right(range(1, max_context + 1), pages, key=pool.most_needed)
        if context < min(_LEAST_CONTEXT, max_context):
            needed = format_bytes(pool.most_needed(1) * backend.page_bytes)
            room_bytes = backend.cache_bytes or pages * backend.page_bytes
            room = backend.describe_room(format_bytes(room_bytes))
            raise InputError(f"the smallest KV cache would take {needed}, but {room}")
        backend.cache_bytes = max(pages, pool.size) * backend.page_bytes
        pool.grow_to(backend.reserve(pages, context))
    engine.finish(engine.submit([Request(np.zeros(1, np.int64), 1)]))
    with engine.exclusive():
        engine.scheduler.residents.retire_ended()
    return context
