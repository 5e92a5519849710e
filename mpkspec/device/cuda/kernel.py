"""One bucket's kernel on the device, with the memory that is its own."""

import numpy as np

from mpkspec.device.cuda.ranks import Ranks
from mpkspec.device.cuda.trace_buffer import TraceBuffer
from mpkspec.emit.kernel import Kernel
from mpkspec.emit.source import first_arrivals
from mpkspec.emit.tables import fetch_table, task_table
from mpkspec.ir.bucket import BUCKET_NAMES
from mpkspec.ir.layout import BLOCK_ROWS, WARPS, WORKERS
from mpkspec.ir.program import Program
from mpkspec.ir.records import EVENT_WORDS
from mpkspec.ir.step_tables import step_record

_MOST_TILE_ROWS = 256


def memory_bytes(program: Program) -> tuple[int, int]:
    """Of the activations, with both copies where they are polled, and of the partial sums."""
    bucket = program.bucket
    slot_bytes = min(bucket.rows, _MOST_TILE_ROWS) * WARPS * BLOCK_ROWS * 4
    sums_bytes = bucket.sms * slot_bytes * (bucket.rows > 1)
    return program.plan.activation_bytes * (1 + bucket.polls), sums_bytes


class LoadedKernel:
    def __init__(self, cuda: Ranks, kernel: Kernel) -> None:
        self.cuda, self.kernel, self.program = cuda, kernel, kernel.program
        program, source, bucket = kernel.program, kernel.source, kernel.program.bucket
        shape = source.resources.threads, source.resources.shared_bytes, source.resources.cluster
        self.function = cuda.load(kernel.cubin.image, source.name, *shape)
        self.first_step = cuda.beside(self.function, "plan_first_step", WORKERS)
        event_bytes = 4 * EVENT_WORDS * len(program.events.count)
        self.counter_bytes = event_bytes + 4 * first_arrivals(program.plan)[1]
        step_bytes = step_record(bucket.rows, program.plan.decode_parts).dtype.itemsize
        activation_bytes, self.sums_bytes = memory_bytes(program)
        self._owned = {
            "tasks": cuda.upload(task_table(program, source)),
            "fetches": cuda.upload(fetch_table(program, source)),
            "queue_start": cuda.upload(program.tasks.queue_start.astype(np.uint32)),
            "events": (events := cuda.allocate(self.counter_bytes)),
            "steps": cuda.upload(np.zeros(2 * step_bytes, np.uint8)),
            "activations": cuda.allocate(activation_bytes),
            "partial_sums": cuda.allocate(self.sums_bytes),
        }
        self.arguments = self._owned | {
            "arrivals": events + event_bytes,
            "copy_bytes": program.plan.activation_bytes * bucket.polls,
            "bucket": BUCKET_NAMES.index(bucket.name),
            "sms": bucket.sms,
            "op_count": len(program.plan.ops),
            "task_count": len(program.tasks),
        }
        self.steps_run = 0  # in launches that have ended
        self.steps_read = 0  # whose results the host has had
        self.trace: TraceBuffer | None = None

    def clear(self) -> None:
        """Before each launch."""
        self.cuda.fill(self.arguments["events"], self.counter_bytes, 0)
        self.cuda.fill(self.arguments["activations"], self.arguments["copy_bytes"], 0xFF)
        # A split-K tag from the last launch could match one of this launch.
        self.cuda.fill(self.arguments["partial_sums"], self.sums_bytes, 0)

    def drop_trace(self) -> None:
        if self.trace:
            self.trace.free()
            self.trace = None

    def unload(self) -> None:
        self.drop_trace()
        for address in self._owned.values():
            self.cuda.free(address)
        self.cuda.unload(self.function)
