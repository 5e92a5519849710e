"""Sampling, in two stages. The device side is cuda/sample/sample.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mpkspec.ir.cores.base import Access, Core, DeviceBody
from mpkspec.ir.expr_cuda import Line, TaskPrinter
from mpkspec.ir.expr_numpy import Memory
from mpkspec.ir.layout import LISTED, SEGMENT, WARPS, ceil_div
from mpkspec.ir.records import CANDIDATE_COLUMNS
from mpkspec.ir.sampling import Sampling
from mpkspec.ir.step_tables import RETURNS_LOGITS
from mpkspec.ir.values import OUTPUT_ROWS, Array, RowSet, Value

_HEADERS = ("sample/sample.cuh",)


@dataclass(frozen=True, eq=False)
class Shortlist(Core):
    """Finds the best (logit, token) in each segment of the vocabulary, and returns logits."""

    name, row_unit = "shortlist", "segment"

    logits: Value
    candidates: Value

    @property
    def row_units(self) -> int:
        return ceil_div(self.logits.size, SEGMENT)

    @property
    def rows(self) -> RowSet:
        return OUTPUT_ROWS

    def most_workers(self, capacity: int) -> int:
        return ceil_div(capacity * self.row_units, WARPS // 2)

    def list_accesses(self) -> Iterator[Access]:
        yield Access("read", self.logits, SEGMENT)
        yield Access("write", self.candidates, CANDIDATE_COLUMNS)

    def run(self, memory: Memory, first: int, last: int) -> None:
        logits = memory.read(self.logits, first * SEGMENT, min(last * SEGMENT, self.logits.size))
        memory.return_logits(first * SEGMENT, logits)
        padding = (last - first) * SEGMENT - logits.shape[1]
        segments = np.pad(logits, ((0, 0), (0, padding)), constant_values=-np.inf)
        segments = segments.reshape(len(logits), -1, SEGMENT)
        found = np.zeros((len(logits), last - first, CANDIDATE_COLUMNS), np.float32)
        found[..., 0] = segments.max(axis=2)
        found[..., 1] = segments.argmax(axis=2) + np.arange(first, last) * SEGMENT
        memory.write(self.candidates, CANDIDATE_COLUMNS * first, found.reshape(len(logits), -1))

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        buffers = printer.activations(self.logits, self.candidates)
        shape = {"workers": self.workers}
        return DeviceBody(shape, [Line(f"shortlist<Shape>(worker, {buffers});")], _HEADERS)


@dataclass(frozen=True, eq=False)
class Sample(Core):
    """Writes each output's token, or -1 where its logits hold a NaN."""

    name, row_unit = "sample", "output"

    logits: Value
    candidates: Value
    tokens: Value

    @property
    def rows(self) -> RowSet:
        return OUTPUT_ROWS

    def most_workers(self, capacity: int) -> int:
        return capacity

    @property
    def inputs(self) -> tuple[Value, Value]:
        return self.logits, self.candidates

    def list_accesses(self) -> Iterator[Access]:
        yield from (Access("read", value) for value in self.inputs)
        yield Access("write", self.tokens)

    def _logits(self, memory: Memory, row: int) -> Array:
        return np.asarray(memory.part(np.array([row])).read(self.logits, 0, self.logits.size)[0])

    def choose(self, memory: Memory) -> list[int | None]:
        outputs = memory.tables["output"][memory.rows]
        found = memory.read(self.candidates, 0, self.candidates.size)
        chosen: list[int | None] = []
        for row, output, own in zip(memory.rows, outputs, found, strict=True):
            logits, tokens = own.reshape(-1, CANDIDATE_COLUMNS).T[:2]
            how = Sampling.of(output["sampling"])
            if int(output["options"]) & ~RETURNS_LOGITS:
                chosen.append(memory.choose_with_options(int(row), self._logits(memory, row)))
            elif np.isnan(logits).any():
                chosen.append(None)
            elif not how.temperature:
                chosen.append(int(tokens[logits.argmax()]))
            else:
                chosen.append(how.draw(self._logits(memory, row), int(output["position"])))
        return chosen

    def run(self, memory: Memory, first: int, last: int) -> None:
        tokens = [[-1 if token is None else token] for token in self.choose(memory)]
        memory.write(self.tokens, 0, np.array(tokens, np.float32))

    def scratch_bytes(self, rows: int) -> int:
        return 8 * LISTED + (7 << 10)  # and the bins

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        call = Line(f"sample<Shape>(worker, {printer.activations(*self.inputs, self.tokens)});")
        return DeviceBody({"workers": self.workers}, [call], _HEADERS)
