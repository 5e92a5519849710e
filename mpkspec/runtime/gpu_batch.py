"""A batch on a GPU. A launch runs until a sequence ends, and the host then refills the rows."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np

from mpkspec.ir import records
from mpkspec.ir.layout import PAGE_TOKENS
from mpkspec.ir.values import Array
from mpkspec.runtime.batch import Batch, Running
from mpkspec.runtime.gpu_kernel import Run, tracing
from mpkspec.runtime.request import Request
from mpkspec.trace.record import Recorder

if TYPE_CHECKING:
    from mpkspec.runtime.gpu import GpuExecutor

_MOST_STEPS = 1024  # of a launch
_UNEVEN_TOKENS = 256
_SPARE_BYTES = 100_000_000  # for tables, logits and traces


class GpuBatch(Batch):
    def __init__(
        self,
        executor: "GpuExecutor",
        requests: Sequence[Request],
        rows: int,
        recorder: Recorder | None,
    ) -> None:
        cuda, pool, kind = executor.cuda, executor.pages, executor.batch_kind(rows)
        self.executor, self.recorder, self._stack = executor, recorder, ExitStack()
        prompts = (replace(request, new_tokens=1) for request in requests)
        executor.prepare(kind, *(name for prompt in prompts for name in executor.kinds_for(prompt)))
        free_bytes = cuda.free_bytes() + pool.count * pool.page_bytes - _SPARE_BYTES
        super().__init__(requests, rows, pool.page_bytes, free_bytes)
        self.kernel, executor.in_cache = executor.kernels[kind], executor.in_cache[:0]
        pool.reserve(self.pages * PAGE_TOKENS)
        self._free_tables, self._table_of = list(range(rows)), dict[Running, int]()
        self._sequence = records.sequence_record(self.kernel.program.kind.rows).dtype
        self._new_tokens = cuda.allocate_on_host(_MOST_STEPS * self.kernel.rows, np.uint32)
        self._stack.callback(cuda.free, self._new_tokens.ctypes.data)
        stop_tokens = np.array([*requests[0].stop_tokens], np.uint32)
        self._arguments = asdict(requests[0].sampling) | {
            "kv": pool.address,
            "page_table": self._allocate(4 * rows * self.most_pages),
            "sequence": self._allocate(self._sequence.itemsize),
            "stop_tokens": self._allocate(stop_tokens.nbytes),
            "stop_count": len(stop_tokens),
            "new_tokens": self._new_tokens.ctypes.data,
        }
        cuda.write(self._arguments["stop_tokens"], stop_tokens)

    def _allocate(self, size_bytes: int) -> int:
        self._stack.callback(self.executor.cuda.free, at := self.executor.cuda.allocate(size_bytes))
        return at

    def _table_address(self, running: Running) -> int:
        return int(self._arguments["page_table"]) + 4 * self._table_of[running] * self.most_pages

    def admit(self, number: int, request: Request) -> Running:
        self._table_of[running := super().admit(number, request)] = self._free_tables.pop()
        self.executor.cuda.write(self._table_address(running), np.array(running.pages, np.uint32))
        return running

    def release(self, running: Running) -> None:
        super().release(running)
        self._free_tables.append(self._table_of.pop(running))

    def prefill(self, running: Running) -> int:
        request, table = replace(running.request, new_tokens=1), self._table_address(running)
        with closing(self.executor.generate(request, self.recorder, table)) as tokens:
            (token,) = tokens
        return token

    @staticmethod
    def claims_jobs(contexts: list[int]) -> int:
        """Claims for attention pay only where some rows have far more to attend to."""
        is_uneven = max(contexts) - sum(contexts) / len(contexts) > _UNEVEN_TOKENS
        return records.CLAIMS_EXPERTS | records.CLAIMS_ATTENTION * is_uneven

    def _start(self, rows: Sequence[Running]) -> Run:
        sequence, cached = np.zeros((), self._sequence), sum(row.position for row in rows)
        sequence["position"], sequence["pending"] = cached, len(rows)
        for name, values in {
            "token": [row.tokens[-1] for row in rows],
            "positions": [row.position for row in rows],
            "tables": [self._table_of[row] * self.most_pages for row in rows],
            "max_lengths": [row.request.max_length for row in rows],
            "seeds": np.array([row.request.sampling.seed for row in rows], np.uint64),
        }.items():
            sequence[name][: len(rows)] = values
        self.executor.cuda.write(self._arguments["sequence"], sequence)
        self._new_tokens[:] = records.TOKEN_UNWRITTEN
        claims = self.claims_jobs([row.position for row in rows])
        return Run(self._arguments | {"claims_jobs": claims}, cached, len(rows))

    def decode(self, rows: Sequence[Running]) -> Generator[list[int | None], None, None]:
        run, launcher = self._start(rows), self.executor.launcher
        steps = min(_MOST_STEPS, *(row.request.new_tokens - len(row.tokens) for row in rows))
        tokens = self._new_tokens.reshape(_MOST_STEPS, -1)[:, : len(rows)]
        with (
            tracing(self.recorder, launcher.cuda, run, {self.kernel: steps}) as traces,
            launcher.running(self.kernel, run, steps, traces.get(self.kernel)),
        ):
            for step in launcher.listen(tokens):
                yield [None if token == records.TOKEN_NAN else token for token in step]

    def look(self, rows: Sequence[Running]) -> tuple[Array, Array]:
        logits, experts = self.executor.look(self.kernel, self._start(rows), 1)
        return logits[: len(rows)], experts[: len(rows)]

    def close(self) -> None:
        self.executor.cuda.activate()
        self._stack.close()
        self.executor.pages.release()  # it may have taken all the memory
