"""Runs megakernels. A kernel takes commands as long as they are for its bucket, then returns."""

import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from mpkspec.checkpoint.weights import Weights
from mpkspec.device.backend import Backend, chunks_of
from mpkspec.device.commands import Command, StepResult
from mpkspec.device.cuda.driver import OutOfMemoryError
from mpkspec.device.cuda.faults import DeadlineError
from mpkspec.device.cuda.kernel import LoadedKernel, memory_bytes
from mpkspec.device.cuda.launcher import Launcher
from mpkspec.device.cuda.page_pool import DevicePages
from mpkspec.device.cuda.ranks import Ranks
from mpkspec.device.cuda.support import Support
from mpkspec.device.cuda.trace_buffer import TraceBuffer
from mpkspec.device.describe import describe_kernel
from mpkspec.device.progress import await_compiles
from mpkspec.emit.kernel import Kernel, StartedKernel, start_kernel
from mpkspec.errors import InputError, RunError, format_bytes
from mpkspec.ir import step_tables
from mpkspec.ir.bucket import DECODE, MOST_ROWS
from mpkspec.ir.cost import floor_bytes
from mpkspec.ir.drafting import HISTORY_TOKENS, history_ring
from mpkspec.ir.layout import MAX_SEQUENCES, PAGE_TOKENS, round_up
from mpkspec.ir.penalties import penalties_record
from mpkspec.ir.records import OPTION_MEMORY
from mpkspec.ir.step_tables import COMMANDS_AHEAD, HAS_MASK, HAS_PENALTIES
from mpkspec.ir.values import Array
from mpkspec.lower.pipeline import Lowered
from mpkspec.schema.tuning import Tuning
from mpkspec.trace.record import Clock, Recorder

_SPARE_BYTES = 300_000_000  # for staging weights, tables and traces
_POLL_S = 20e-6
_SM_BYTES_A_SECOND, _SM_FLOPS = 24e9, 4.55e12  # of an H100 that is held to its power limit
_WATCHDOG_S, _SLOWEST_SM_BYTES_A_SECOND = 0.4, 10e9
_ENDLESS_STEPS = 1 << 30


class CudaBackend(Backend):
    device = "cuda"

    def __init__(
        self,
        lowered: Lowered,
        cuda: Ranks,
        sms: int,
        deadline_s: float,
        cache_bytes: int | None = None,
    ) -> None:
        """Starts to compile, and refuses a model that cannot fit, before any weights are needed."""
        cuda.activate()
        super().__init__(lowered, sms, cache_bytes, cuda.allocate_on_host)
        self.cuda, self.device_name, plan = cuda, cuda.gpu.name, lowered.whole
        self.rates, self.page_bytes = (sms * _SM_BYTES_A_SECOND, sms * _SM_FLOPS), plan.page_bytes
        needed = plan.weight_bytes + _SPARE_BYTES
        needed += (len(plan.page_windows) + plan.fixed_pages) * plan.page_bytes
        self.require_memory("the model", needed, cuda.free_bytes())
        self.launcher = Launcher(cuda, sms, deadline_s, lowered.tuning)
        self.pages = DevicePages(cuda, plan.page_bytes, plan.page_groups)
        self.kernels: dict[str, LoadedKernel] = {}
        self._started: dict[str, StartedKernel] = {}
        self.arguments: dict[str, Any] = {
            "sequences": cuda.upload(np.zeros(MAX_SEQUENCES, step_tables.SEQUENCE.dtype)),
            "cursor": cuda.allocate(step_tables.CURSOR.dtype.itemsize),
            "option_memory": cuda.allocate(OPTION_MEMORY.dtype.itemsize),
            "commands": self.rings.commands.ctypes.data,
            "commands_written": self.rings.written.ctypes.data,
            "results": self.rings.results.ctypes.data,
        }
        if lowered.drafter and not lowered.has_draft_model:
            self.arguments["histories"] = cuda.allocate(MAX_SEQUENCES * 4 * HISTORY_TOKENS)
        self._option_memory: dict[str, int] = {}  # the addresses for that record
        self._options_written = 0  # how many of them it has
        self._error: RunError | None = None  # of a launch, until the steps before it have been read
        self._clock: Clock | None = None
        self.reset()
        usual = range(self.bucket_for(1).rows, MOST_ROWS)
        self._usual = [b.name for b in self.buckets.values() if b.rows in usual and not b.long_from]
        self.anticipate(*reversed(self._usual))  # the slowest first
        self._supports = [Support(device) for _, device in cuda.each()]

    def activate(self) -> None:
        self.cuda.activate()

    def load(self, weights: Weights, of_drafter: Weights | None = None) -> None:
        self.cuda.activate()
        plan = self.lowered.whole
        own = [
            self._supports[r].load_weights(plan, weights, r, of_drafter)
            for r, _ in self.cuda.each()
        ]
        self.arguments["weights"] = self.cuda.adopt(own, plan.weight_bytes)
        self.prepare(*self._usual)

    def close(self) -> None:
        self.rings.abandon()
        self.rings.masks = self.rings.logprobs = None  # their memory is about to go
        with suppress(RunError):
            self.cuda.synchronize()
        self.cuda.close()

    # ---- Between launches

    def _pause(self) -> None:
        """Waits for the running kernel. The next launch takes up any commands that it leaves."""
        try:
            self.launcher.finish()
        except RunError as error:
            self._error = error

    def _has_room_for(self, bucket: str) -> bool:
        return sum(memory_bytes(self.program(bucket))) + _SPARE_BYTES // 2 < self.cuda.free_bytes()

    def anticipate(self, *buckets: str) -> None:
        for name in buckets:
            if name not in self.kernels and name not in self._started:
                self._started[name] = start_kernel(self.program(name), self.cuda.gpu)

    def _compile_and_install(self, buckets: list[str]) -> None:
        self.anticipate(*buckets)
        await_compiles([self._started[name].cubin for name in buckets])
        self.install(self._started.pop(name).finish() for name in buckets)

    def prepare(self, *buckets: str, logits: bool = False) -> None:
        new = [name for name in dict.fromkeys(buckets) if name not in self.kernels]
        for name in [
            n for n in new if self.buckets[n].rows == MOST_ROWS and not self._has_room_for(n)
        ]:
            del self.buckets[name]  # prompts then go in smaller pieces
            new.remove(name)
        if new:
            self._compile_and_install(new)
        if logits and "logits" not in self.arguments:
            size_bytes = COMMANDS_AHEAD * MAX_SEQUENCES * 4 * self.vocabulary
            self.arguments["logits"] = self._allocate_on_device("the logits", size_bytes)

    def _allocate_on_device(self, what: str, size_bytes: int) -> int:
        self._pause()
        self.require_memory(what, size_bytes, self.cuda.free_bytes())
        try:
            return self.cuda.allocate(size_bytes)
        except OutOfMemoryError:
            size = format_bytes(size_bytes)
            raise InputError(f"{what} would take {size}, but {self.device_name} is full") from None

    def prepare_options(self, options: int) -> None:
        super().prepare_options(options)
        memory, row_bytes = self._option_memory, 4 * round_up(self.vocabulary, 4)
        for name, ring in ("masks", self.rings.masks), ("logprobs", self.rings.logprobs):
            if ring and name not in memory:
                memory[name] = ring.entries.ctypes.data
        if options & (HAS_MASK | HAS_PENALTIES) and "adjusted" not in memory:
            what = "the masked or penalised logits"
            memory["adjusted"] = self._allocate_on_device(what, MAX_SEQUENCES * row_bytes)
        if options & HAS_PENALTIES and "penalties" not in memory:
            size_bytes = MAX_SEQUENCES * penalties_record(self.vocabulary).dtype.itemsize
            memory["penalties"] = self._allocate_on_device("the penalties", size_bytes)
        if len(memory) > self._options_written:
            self._write_option_memory()

    def _write_option_memory(self) -> None:
        self._pause()
        cuda, memory, dtype = self.cuda, self._option_memory, OPTION_MEMORY.dtype
        for rank, device in cuda.each():
            addresses = (cuda.on_rank(memory.get(f.name, 0), rank) for f in OPTION_MEMORY.fields)
            record = np.array(tuple(addresses), dtype)
            device.write(cuda.on_rank(self.arguments["option_memory"], rank), record)
        self._options_written = len(memory)

    def install(self, kernels: Iterable[Kernel]) -> None:
        """Each takes the place of its bucket's kernel."""
        for kernel in kernels:
            self._pause()
            name, needed = kernel.program.bucket.name, sum(memory_bytes(kernel.program))
            if name in self.kernels:
                self.kernels.pop(name).unload()
            self.require_memory("the activations", needed, self.cuda.free_bytes())
            self.kernels[name], self._programs[name] = (
                LoadedKernel(self.cuda, kernel),
                kernel.program,
            )

    def reschedule(self, tuning: Tuning, built: Iterable[Kernel] = ()) -> None:
        """Steps of one row follow `tuning` from now on, with the same weights and pages.

        `built` are kernels of such steps. Any other is compiled when it is next needed. No
        command may be unfinished.
        """
        self._pause()
        given = {kernel.program.bucket.name: kernel for kernel in built}
        for name in [name for name, bucket in self.buckets.items() if bucket.rows == 1]:
            if name not in self.kernels or self.kernels[name].kernel is not given.get(name):
                self._programs.pop(name, None)
                self._started.pop(name, None)
                if name in self.kernels:
                    self.kernels.pop(name).unload()
        self.lowered = self.lowered.tuned(tuning)
        self.launcher.tuning = self.lowered.tuning
        one_row = {b.name: b for b in self.lowered.buckets(self.buckets[DECODE].sms) if b.rows == 1}
        self.buckets = one_row | {name: b for name, b in self.buckets.items() if b.rows > 1}
        self.install(kernel for name, kernel in given.items() if name not in self.kernels)

    def _pages_that_fit(self) -> int:
        if not self.page_bytes:
            return sys.maxsize
        free_bytes = max(0, self.cuda.free_bytes() - _SPARE_BYTES) * self.pages.can_grow
        return len(self.pages) + free_bytes // self.page_bytes

    def reserve(self, pages: int, tokens: int) -> int:
        if not self.pages.holds(tokens):
            self._pause()
            self.pages.widen_tables(tokens)
        if pages > len(self.pages):
            self._pause()
            self.pages.grow(pages, self.most_pages())
        return len(self.pages)

    def copy_pages(self, targets: list[int], sources: list[int]) -> None:
        self._pause()
        self.pages.copy(targets, sources)

    def write_history(self, slot: int, tokens: list[int]) -> None:
        self._pause()
        address = self.arguments["histories"] + slot * 4 * HISTORY_TOKENS
        self.cuda.write(address, history_ring(tokens))

    def force_tokens(self, count: int) -> None:
        self._pause()
        self.arguments["forced_tokens"] = count

    # ---- Steps

    def _steps_a_launch(self, command: Command) -> int:
        """A card that drives a display stops a kernel that runs for long."""
        if not self.cuda.has_watchdog:
            return _ENDLESS_STEPS
        if self.buckets[command.bucket].rows > 1:  # later commands may hold far more work
            return command.steps
        plan, context = self.lowered.plan, self.pages.table_pages * PAGE_TOKENS
        rate = self.buckets[command.bucket].sms * _SLOWEST_SM_BYTES_A_SECOND
        step_s = floor_bytes(plan.graph.source, context) / rate + 10e-6 * len(plan.ops)
        return max(1, int(_WATCHDOG_S / step_s))

    def launch_values(self, command: Command) -> dict[str, Any]:
        return self.arguments | {
            "page_tables": self.pages.tables_address,
            "table_pages": self.pages.table_pages,
            "extents": self.pages.extents,
            "commands_at_launch": int(self.rings.written[0]),
            "max_steps": self._steps_a_launch(command),
        }

    def _keep_running(self) -> None:
        if self.launcher.is_busy():
            return
        self._pause()
        if self._error or not (command := self.rings.first_to_run()):
            return
        kernel, values = self.kernels[command.bucket], self.launch_values(command)
        if not kernel.trace and (self.recorder or "logits" in self.arguments):
            kernel.trace = TraceBuffer(
                self.cuda, kernel.program, bool(self.recorder), kernel.steps_run
            )
        self.launcher.launch(
            kernel, values | (kernel.trace.arguments(kernel.steps_run) if kernel.trace else {})
        )

    def submit(self, command: Command) -> None:
        if command.bucket not in self.kernels:
            self._compile_and_install([command.bucket])
        for slot, _, _, _, table in command.admissions:
            if table is not None:
                self._pause()
                self.cuda.write(self._option_memory["penalties"] + slot * table.nbytes, table)
        self.rings.write(command, self.pages.entries)
        self._keep_running()

    def _make_progress(self) -> None:
        if self._error:
            if isinstance(self._error, DeadlineError) and self.recorder:
                self._record_hang(self.recorder, self._error)
            raise self._error
        self._keep_running()
        time.sleep(_POLL_S)

    def _returned(self, result: StepResult, rows: int, outputs: int) -> tuple[Array, Array]:
        logits = np.empty((outputs, self.lowered.graph.logits.size), np.float32)
        first = result.command % COMMANDS_AHEAD * MAX_SEQUENCES + result.step * outputs
        self.cuda.read(self.arguments["logits"] + first * logits[0].nbytes, logits)
        kernel = self.kernels[result.bucket]
        assert kernel.trace
        return logits, kernel.trace.experts(kernel.steps_read)[:rows]

    def _count_step(self, bucket: str) -> None:
        self.kernels[bucket].steps_read += 1

    def reset(self) -> None:
        self.rings.abandon()
        self._pause()
        self._error = None
        if self.recorder:
            self._collect(self.recorder)
        for kernel in self.kernels.values():
            kernel.steps_read = kernel.steps_run
        cursor = np.array((self.rings.written[0], 0, 0), step_tables.CURSOR.dtype)
        with suppress(
            RunError
        ):  # after a fault of the context every call fails, and so does the next step
            self.cuda.write(self.arguments["cursor"], cursor)

    # ---- Traces

    def start_trace(self) -> Recorder:
        self.prepare(DECODE)
        self._pause()
        if self._clock is None:
            support = self._supports[0]
            measured = support.tick_ns(), support.bandwidth(self.cuda.free_bytes() // 2)
            self._clock = Clock("gpu", self.device_name, *measured, self.cuda.on_a_card > 1)
        for kernel in self.kernels.values():
            kernel.drop_trace()
        decode = self.kernels[DECODE].kernel
        self.recorder = Recorder(
            self.lowered.with_drafters_sources,
            [describe_kernel(decode.program, decode.source)],
            self._clock,
        )
        return self.recorder

    def _add_steps(self, recorder: Recorder, bucket: str) -> TraceBuffer:
        kernel = self.kernels[bucket]
        assert kernel.trace
        if not recorder.includes(bucket):
            recorder.include(describe_kernel(kernel.program, kernel.kernel.source))
        recorder.add(bucket, *kernel.trace.read(kernel.steps_read, kernel.steps_run))
        return kernel.trace

    def _collect(self, recorder: Recorder) -> None:
        for bucket, kernel in self.kernels.items():
            if kernel.trace:
                self._add_steps(recorder, bucket)
                kernel.drop_trace()

    def _record_hang(self, recorder: Recorder, error: DeadlineError) -> None:
        bucket, (_, command) = error.hang.kind, self.rings.unfinished[0]
        hung = self._add_steps(recorder, bucket).read_hung_step(
            error, self.kernels[bucket].steps_run
        )
        self.kernels[bucket].drop_trace()
        recorder.count_step(bucket, chunks_of(command.orders, self.rings.next_step))
        recorder.add(bucket, *hung)
        recorder.hang = error.hang
        self.stop_trace()  # the hang is then the last step of its bucket

    def stop_trace(self) -> None:
        self._pause()
        if recorder := self.recorder:
            self.recorder = None
            self._collect(recorder)
