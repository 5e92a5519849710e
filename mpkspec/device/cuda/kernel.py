"""A kernel on the device, and one launch of it."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpkspec.emit.kernel import Kernel
from mpkspec.emit.tables import fetch_table, task_table
from mpkspec.ir import records
from mpkspec.ir.layout import TILE_BYTES, ceil_div
from mpkspec.ir.program import Plan
from mpkspec.ir.values import Array
from mpkspec.device.backend import describe_kernel
from mpkspec.device.cuda.faults import DeadlineError
from mpkspec.device.cuda.trace_buffer import TraceBuffer
from mpkspec.device.cuda.ranks import Ranks
from mpkspec.schema.tuning import Tuning
from mpkspec.trace.record import Recorder

_POLL_S = 20e-6
_WATCHDOG_S, _SLOWEST_BYTES_A_SECOND = 0.4, 10e9  # the second is for one SM
_POINTERS = [f.name for f in records.LAUNCH.fields if f.c_type.endswith("*") and not f.count]


class LoadedKernel:
    def __init__(self, cuda: Ranks, kernel: Kernel) -> None:
        self.kernel, self.program, source = kernel, kernel.program, kernel.source
        self.rows, self.rows_are = self.program.kind.rows, self.program.kind.rows_are
        image = kernel.cubin.image
        self.function = cuda.load(image, source.name, source.threads, source.shared_bytes)
        counters = len(self.program.events.count) + len(self.program.plan.ops)
        self.event_words = counters * records.EVENT_WORDS
        self.arguments = {
            "tasks": cuda.upload(task_table(self.program, source)),
            "fetches": cuda.upload(fetch_table(self.program)),
            "queue_start": cuda.upload(self.program.tasks.queue_start.astype(np.uint32)),
            "events": (events := cuda.allocate(4 * self.event_words)),
            "claims": events + 4 * len(self.program.events.count) * records.EVENT_WORDS,
            "copy_bytes": self.program.plan.row_bytes * self.program.kind.polls,
            "sms": self.program.kind.sms,
            "op_count": len(self.program.plan.ops),
            "task_count": len(self.program.tasks),
        }

    def unload(self, cuda: Ranks) -> None:
        for table in ("tasks", "fetches", "queue_start", "events"):
            cuda.free(self.arguments[table])
        cuda.unload(self.function)

    def inject_delay(self, task: int, delay_ns: int) -> None:
        """Holds one task up in every step, to test what traces and the simulator make of it."""
        index = int(self.program.tasks.index_in_queue[task])
        self.arguments |= {"delayed_index": index, "delay_ns": delay_ns}


@dataclass
class Run:
    """A request or a batch on the device, as the last launch left its Sequence record."""

    arguments: dict[str, Any]
    position: int
    pending: int

    def rows_a_step(self, kernel: LoadedKernel) -> int:
        return self.pending if kernel.rows_are == "batch" else kernel.rows


class Launcher:
    def __init__(
        self, cuda: Ranks, plan: Plan, sms: int, deadline_s: float, tuning: Tuning
    ) -> None:
        self.cuda, self.deadline_s = cuda, deadline_s
        self.tuning = tuning  # its loaders' settings take effect at the next launch
        self._cancel = cuda.allocate_on_host(1, np.uint32)
        self._exits = cuda.allocate_on_host(len(cuda) * sms, records.EXIT.dtype).reshape(-1, sms)
        self.arguments = {"cancel": self._cancel.ctypes.data, "exits": self._exits.ctypes.data}
        self.steps_per_launch: int | None = None
        if cuda.has_watchdog:
            step_s = plan.weight_bytes / (sms * _SLOWEST_BYTES_A_SECOND) + 10e-6 * len(plan.ops)
            self.steps_per_launch = max(1, int(_WATCHDOG_S / step_s))

    def _record(self, values: dict[str, Any], in_flight: int) -> Array:
        """Rank 0's."""
        prefetch_bytes = self.tuning.prefetch_tiles * TILE_BYTES
        values = (
            self.arguments
            | values
            | {
                "deadline_ns": int(self.deadline_s * 1e9),
                "tiles_in_flight": in_flight,
                "prefetch_bytes": min(prefetch_bytes, self.cuda.most_prefetch_bytes),
                "prefetch_gap_cycles": self.tuning.prefetch_gap_cycles,
            }
        )
        launch = np.zeros((), records.LAUNCH.dtype)
        for name, value in values.items():
            launch[name] = value
        return launch

    def _for_each_rank(self, launch: Array) -> Array:
        launches, ranks = np.repeat(launch, len(self.cuda)), range(len(self.cuda))
        for name in _POINTERS:
            launches[name] = [self.cuda.on_rank(int(launch[name]), rank) for rank in ranks]
        for name in ("activations", "events"):
            launches[f"rank_{name}"][:, : len(ranks)] = launches[name]
        launches["rank"], launches["exits"] = ranks, [own.ctypes.data for own in self._exits]
        return launches

    def _launch(self, kernel: LoadedKernel, values: dict[str, Any], steps: int) -> None:
        source, is_wide = kernel.kernel.source, kernel.rows_are == "wide"
        if self.steps_per_launch:
            steps = min(steps, 1 if is_wide else self.steps_per_launch)
        values = kernel.arguments | values | {"max_steps": steps}
        in_flight = kernel.program.kind.tiles_in_flight(
            self.tuning.tiles_in_flight, source.ring_slots
        )
        launch = self._record(values, in_flight)
        self._cancel[0], self._exits[:] = 0, 0
        self.cuda.fill(values["events"], 4 * kernel.event_words, 0)
        self.cuda.fill(self.arguments["activations"], values["copy_bytes"], 0xFF)
        try:
            self.cuda.launch(kernel.function, kernel.program.kind.sms, self._for_each_rank(launch))
        except BaseException:  # any ranks that did start miss a deadline, which is not the cause
            self.cuda.synchronize()
            self._exits[:] = 0
            raise

    def _finish(self, kernel: LoadedKernel, run: Run) -> int:
        """Waits for a launch to end, and returns the steps that it took."""
        self.cuda.synchronize()
        if self._exits["fault"].any():
            read, shape = self.cuda.read_all, (2, kernel.arguments["copy_bytes"])
            words = read(kernel.arguments["events"], [kernel.event_words], np.uint32)
            counters = words[:, :: records.EVENT_WORDS][:, : len(kernel.program.events.count)]
            copies = read(self.arguments["activations"], shape, np.uint8)
            deadline_ns = int(self.deadline_s * 1e9)
            raise DeadlineError(kernel.program, self._exits, counters, copies, deadline_ns)
        before, rows = run.position, run.rows_a_step(kernel)
        head = self.cuda.read(run.arguments["sequence"], np.empty(2, np.uint32))
        run.position, run.pending = head.tolist()
        return ceil_div(run.position - before, rows)

    @contextmanager
    def running(
        self, kernel: LoadedKernel, run: Run, steps: int, trace: TraceBuffer | None = None
    ) -> Iterator[None]:
        """Leaving ends a kernel that is still running, after its step."""
        try:
            self._launch(kernel, run.arguments | (trace.arguments() if trace else {}), steps)
            yield
        finally:
            self.cuda.activate()  # a generator may be closed on another thread
            self._cancel[0] = 1
            taken = self._finish(kernel, run)
            if trace:
                trace.steps_run += taken

    def wait(self) -> None:
        """For the running kernel to end. Unlike the driver's wait, Ctrl-C breaks it."""
        while self.cuda.is_busy():
            time.sleep(_POLL_S)

    def listen(self, tokens: Array) -> Iterator[list[int]]:
        """Each row of `tokens` once the running kernel has written it, until the kernel ends."""
        heard = 0
        while True:
            self.cuda.activate()  # or resumed on one
            busy = self.cuda.is_busy()
            while heard < len(tokens):
                if records.TOKEN_UNWRITTEN in (step := tokens[heard].tolist()):
                    break
                heard += 1
                yield step
            if not busy:
                return
            time.sleep(_POLL_S)


@contextmanager
def tracing(
    recorder: Recorder | None, cuda: Ranks, run: Run, steps: Mapping[LoadedKernel, int]
) -> Iterator[dict[LoadedKernel, TraceBuffer]]:
    """Buffers for so many steps of each kernel. What ran is recorded, however the run ends."""
    if recorder is None:
        yield {}
        return
    with ExitStack() as stack:
        traces = {k: stack.enter_context(TraceBuffer(cuda, k.program, n)) for k, n in steps.items()}
        hang = None
        try:
            yield traces
        except DeadlineError as error:
            hang = error
            raise
        finally:
            for kernel, trace in traces.items():
                name = kernel.program.kind.name
                if not recorder.includes(kernel.program):
                    recorder.include(describe_kernel(kernel.program, kernel.kernel.source))
                hung = hang if hang and hang.hang.kind == name else None
                trace.steps_run += hung.step if hung else 0
                recorder.add(name, trace.read())
                if hung:
                    done = hung.step * (rows := run.rows_a_step(kernel))
                    live = rows if kernel.rows_are == "batch" else max(1, run.pending - done)
                    recorder.add(
                        name, trace.read_hung_step(hung, run.position + done, min(live, rows))
                    )
                    recorder.hang = hung.hang
