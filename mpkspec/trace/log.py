"""What a run's steps held and what became of its requests. It covers far more than is timed."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mpkspec.ir.values import Array

REQUEST, POSITION, ROWS, OUTPUTS = range(4)  # the columns of a chunk
REQUEST_EVENTS = (
    *("queued", "admitted", "first_token", "preempted"),
    *("finished", "cancelled", "failed"),
    *("no_slot", "no_pages"),  # why the first in the queue was not admitted
)


def empty() -> Array:
    """Stands for an array that a trace lacks."""
    return np.zeros(0, np.int64)


def _counted(number: float) -> str:
    return f"{number:,.{1 if number < 10 and number % 1 else 0}f}"


class Contents(NamedTuple):
    """Of a step, or the mean of several."""

    prompts: float  # that have a piece in it
    prompt_rows: float
    decoding: float  # sequences, with a row each

    @property
    def is_mixed(self) -> bool:
        return bool(self.prompts and self.decoding)

    def __str__(self) -> str:
        prompts, rows = _counted(self.prompts), _counted(self.prompt_rows)
        pieces = f"{prompts} prompt{'s' * (prompts != '1')}, {rows} row{'s' * (rows != '1')}"
        decoding = f"{_counted(self.decoding)} decoding"
        return f"{pieces}; {decoding}" if self.is_mixed else pieces if self.prompts else decoding


@dataclass(frozen=True, eq=False)
class Log:
    """The latest steps of one bucket, with times or without."""

    number: Array = field(default_factory=empty)  # [steps], counted from 0 over all buckets
    chunk_count: Array = field(default_factory=empty)  # [steps]
    chunks: Array = field(default_factory=empty)  # [chunks, 4], step after step
    floor_bytes: Array = field(default_factory=empty)  # [steps], that one GPU must read
    op_bytes: Array = field(default_factory=empty)  # [steps, ops], that leave one rank's memory
    op_flops: Array = field(default_factory=empty)  # [steps, ops], of one rank
    host_ns: Array = field(default_factory=empty)  # [steps], when the host read its results

    def __len__(self) -> int:
        return len(self.number)

    @cached_property
    def _first_chunk(self) -> Array:
        return np.asarray(np.cumsum(self.chunk_count) - self.chunk_count)

    def chunks_of(self, entry: int) -> Array:
        first = int(self._first_chunk[entry])
        return self.chunks[first : first + int(self.chunk_count[entry])]

    def sum_by_step(self, of_chunks: Array) -> Array:
        return np.asarray(np.add.reduceat(of_chunks, self._first_chunk))

    @cached_property
    def contents(self) -> list[Contents]:
        """A chunk decodes if it is a single row whose logits are wanted."""
        if not len(self):
            return []
        rows = self.chunks[:, ROWS]
        decodes = (rows == 1) & (self.chunks[:, OUTPUTS] == 1)
        sums = self.sum_by_step(np.column_stack([~decodes, rows * ~decodes, decodes]))
        return [Contents(*own) for own in sums.tolist()]


@dataclass(frozen=True, eq=False)
class Requests:
    """Their events, in the order that they happened."""

    request: Array = field(default_factory=empty)
    event: Array = field(default_factory=empty)  # in REQUEST_EVENTS
    steps_before: Array = field(default_factory=empty)  # how many steps had ended
    host_ns: Array = field(default_factory=empty)  # on the same clock as the log's
