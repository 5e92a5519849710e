"""A batch on the NumPy executor. Pages are only counted, since its caches are not paged."""

import sys
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

from mpkspec.ir.layout import PAGE_TOKENS
from mpkspec.ir.values import Array
from mpkspec.runtime.batch import Batch, Running
from mpkspec.runtime.cpu_memory import Kv
from mpkspec.runtime.host_memory import free_host_bytes
from mpkspec.runtime.request import Request
from mpkspec.trace.record import Recorder

if TYPE_CHECKING:
    from mpkspec.runtime.cpu import CpuExecutor


class CpuBatch(Batch):
    def __init__(
        self,
        executor: "CpuExecutor",
        requests: Sequence[Request],
        rows: int,
        recorder: Recorder | None,
    ) -> None:
        free_bytes = free_host_bytes() or sys.maxsize
        super().__init__(requests, rows, executor.token_bytes * PAGE_TOKENS, free_bytes)
        self.executor, self.recorder, self.kind = executor, recorder, executor.batch_kind(rows)
        self._memory, self._kvs = executor.memory(self.kind), dict[Running, Kv]()

    def admit(self, number: int, request: Request) -> Running:
        running = super().admit(number, request)
        self._kvs[running] = self.executor.new_kv(request.max_length)
        return running

    def release(self, running: Running) -> None:
        super().release(running)
        del self._kvs[running]

    def prefill(self, running: Running) -> int:
        tokens = self.executor.extend(running.request, self._kvs[running], self.recorder)
        with closing(tokens):
            return next(tokens)

    def _step(self, rows: Sequence[Running]) -> None:
        tokens, positions = np.array([(row.tokens[-1], row.position) for row in rows]).T
        kvs = [self._kvs[row] for row in rows]
        self._memory.begin(tokens, positions, kvs, [row.request.sampling for row in rows])
        self.executor.step(self.kind, self._memory, self.recorder)

    def decode(self, rows: Sequence[Running]) -> Generator[list[int | None], None, None]:
        self._step(rows)
        yield self._memory.chosen

    def look(self, rows: Sequence[Running]) -> tuple[Array, Array]:
        self._step(rows)
        logits, memory = self.executor.lowered.graph.logits, self._memory
        return memory.columns(logits, 0, logits.size), memory.experts[: len(rows)]

    def close(self) -> None:
        self._kvs.clear()
