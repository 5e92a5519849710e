"""Greedy sampling in two stages, the second of which ends the step. See cuda/sample.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mpkspec.ir.cores.base import Access, Core, DeviceBody
from mpkspec.ir.expr_cuda import Line, TaskPrinter
from mpkspec.ir.expr_numpy import Memory
from mpkspec.ir.layout import ceil_div
from mpkspec.ir.values import Value

SEGMENT = 1024  # logits that one warp searches


@dataclass(frozen=True, eq=False)
class Shortlist(Core):
    """Finds the best (logit, token) in each segment of the vocabulary."""

    name, unit = "shortlist", "segment"

    logits: Value
    candidates: Value

    @property
    def units(self) -> int:
        return ceil_div(self.logits.size, SEGMENT)

    def list_accesses(self) -> Iterator[Access]:
        yield Access("read", self.logits, SEGMENT)
        yield Access("write", self.candidates, 2)

    def run(self, memory: Memory, first: int, last: int) -> None:
        logits = memory.read(self.logits, first * SEGMENT, min(last * SEGMENT, self.logits.size))
        padding = (last - first) * SEGMENT - logits.shape[1]
        segments = np.pad(logits, ((0, 0), (0, padding)), constant_values=-np.inf)
        segments = segments.reshape(len(logits), -1, SEGMENT)
        tokens = segments.argmax(axis=2) + np.arange(first, last) * SEGMENT
        pairs = np.stack([segments.max(axis=2), tokens], axis=2, dtype=np.float32, casting="unsafe")
        memory.write(self.candidates, 2 * first, pairs.reshape(len(logits), -1))

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        buffers = f"{printer.activation(self.logits)}, {printer.activation(self.candidates)}"
        shape = {"columns": self.logits.size, "segment": SEGMENT}
        return DeviceBody(shape, [Line(f"shortlist<Shape>(worker, {buffers});")])


@dataclass(frozen=True, eq=False)
class Advance(Core):
    """Picks among the last row's candidates, and moves the sequence on."""

    name, unit = "advance", "step"

    candidates: Value

    @property
    def units(self) -> int:
        return 1

    def list_accesses(self) -> Iterator[Access]:
        yield Access("read", self.candidates)

    def run(self, memory: Memory, first: int, last: int) -> None:
        logits, tokens = memory.read(self.candidates, 0, self.candidates.size)[-1].reshape(-1, 2).T
        memory.choose(None if np.isnan(logits).any() else int(tokens[logits.argmax()]))

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        call = f"advance<Shape>(worker, {printer.activation(self.candidates)});"
        return DeviceBody({"segments": self.candidates.size // 2}, [Line(call)])
