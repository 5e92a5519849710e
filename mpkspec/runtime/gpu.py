"""Runs megakernels. The host launches one for each kind of step in turn, and only listens."""

import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass

import numpy as np

from mpkspec.checkpoint.weights import Weights
from mpkspec.emit.kernel import Kernel, build_kernels
from mpkspec.emit.source import THREADS
from mpkspec.emit.tables import fetch_table, task_table
from mpkspec.ir import records
from mpkspec.ir.gpu import Pacing
from mpkspec.ir.layout import MAX_ROWS, TILE_BYTES, ceil_div
from mpkspec.ir.program import LONG
from mpkspec.ir.values import Array
from mpkspec.lower.pipeline import Lowered
from mpkspec.runtime.driver import Device
from mpkspec.runtime.executor import Executor, Request, describe_kernel, nan_logits
from mpkspec.runtime.faults import DeadlineError
from mpkspec.runtime.gpu_trace import TraceBuffer
from mpkspec.runtime.kv_pages import KvPages
from mpkspec.runtime.support import Support
from mpkspec.trace.record import Clock, Recorder

_SPARE_BYTES = 200_000_000  # for staging weights, tables, logits and traces
_LOGITS_BYTES = 64_000_000  # copied back at once
_POLL_S = 20e-6
_WATCHDOG_S, _SLOWEST_BYTES_A_SECOND = 0.4, 10e9  # the second is for one SM


class _LoadedKernel:
    def __init__(self, device: Device, kernel: Kernel) -> None:
        self.kernel, self.program, source = kernel, kernel.program, kernel.source
        module = device.load_module(kernel.cubin.image)
        self.function = device.function(module, source.name, source.shared_bytes)
        self.event_words = len(self.program.events.count) * records.EVENT_WORDS
        self.arguments = {
            "tasks": device.upload(task_table(self.program, source)),
            "fetches": device.upload(fetch_table(self.program)),
            "queue_start": device.upload(self.program.tasks.queue_start.astype(np.uint32)),
            "events": device.allocate(4 * self.event_words),
            "task_count": len(self.program.tasks),
        }

    def inject_delay(self, task: int, delay_ns: int) -> None:
        """Holds one task up in every step, to test what traces and the simulator make of it."""
        index = int(self.program.tasks.index_in_queue[task])
        self.arguments |= {"delayed_index": index, "delay_ns": delay_ns}


@dataclass
class _Run:
    """One request on the device."""

    arguments: dict[str, int]
    new_tokens: Array
    position: int
    pending: int


def _record(recorder: Recorder, traces: dict[str, TraceBuffer]) -> None:
    for name, trace in traces.items():
        recorder.add(name, trace.read())


def _record_hang(
    recorder: Recorder, traces: dict[str, TraceBuffer], run: _Run, error: DeadlineError
) -> None:
    trace = traces[error.hang.kind]
    trace.steps_run += error.step
    _record(recorder, traces)
    rows = trace.program.kind.rows
    position, live = run.position + error.step * rows, max(1, run.pending - error.step * rows)
    recorder.add(error.hang.kind, trace.read_hung_step(error, position, min(live, rows)))
    recorder.hang = error.hang


class GpuExecutor(Executor):
    device = "cuda"

    def __init__(self, lowered: Lowered, cuda: Device, sms: int, deadline_s: float) -> None:
        """Compiles, and refuses a model that cannot fit, before any weights are needed."""
        self.lowered, self.cuda, self.device_name = lowered, cuda, cuda.gpu.name
        self.deadline_s, self.pacing = deadline_s, Pacing.suited_to(lowered.plan.weight_bytes)
        plan = lowered.plan
        needed = plan.weight_bytes + MAX_ROWS * plan.row_bytes + plan.page_bytes + _SPARE_BYTES
        self.require_memory("the model", needed, cuda.free_bytes())
        self.programs = {kind.name: lowered.program(kind) for kind in lowered.kinds(sms)}
        self.activation_bytes = max(p.kind.rows * p.plan.row_bytes for p in self.programs.values())
        self.kernels: dict[str, _LoadedKernel] = {}
        self._compile("decode", "prefill")
        self.support, self.pages = Support(cuda), KvPages(cuda, plan.page_bytes)
        self._cancel = cuda.allocate_on_host(1, np.uint32)
        self._exits = cuda.allocate_on_host(sms, records.EXIT.dtype)
        self.arguments = {
            "activations": cuda.allocate(self.activation_bytes),
            "sequence": cuda.allocate(records.SEQUENCE.dtype.itemsize),
            "cancel": self._cancel.ctypes.data,
            "exits": self._exits.ctypes.data,
        }
        self._clock: Clock | None = None
        self.steps_per_launch: int | None = None
        if cuda.has_watchdog:
            step_s = plan.weight_bytes / (sms * _SLOWEST_BYTES_A_SECOND) + 10e-6 * len(plan.ops)
            self.steps_per_launch = max(1, int(_WATCHDOG_S / step_s))

    def _compile(self, *kinds: str) -> None:
        """That for long contexts waits until a request needs it."""
        programs = [self.programs[kind] for kind in kinds if kind not in self.kernels]
        for kernel in build_kernels(programs, self.cuda.gpu):
            self.cuda.activate()
            self.kernels[kernel.program.kind.name] = _LoadedKernel(self.cuda, kernel)

    def load(self, weights: Weights) -> None:
        self.cuda.activate()
        self.arguments["weights"] = self.support.load_weights(self.lowered.plan, weights)

    @contextmanager
    def _start(self, request: Request) -> Iterator[tuple[_Run, ExitStack]]:
        cuda, prompt = self.cuda, request.prompt.astype(np.uint32)
        cuda.activate()
        if more_bytes := self.pages.bytes_to_grow(request.max_length, request.cached):
            what = f"a KV cache of {request.max_length:,} tokens"
            held = self.pages.count * self.pages.page_bytes
            self.require_memory(what, held + more_bytes, held + cuda.free_bytes())
        self.in_cache, pending = request.prompt[:0], prompt[request.cached :]
        self.pages.reserve(request.max_length, request.cached)
        sequence = np.zeros((), records.SEQUENCE.dtype)
        sequence["position"], sequence["pending"] = request.cached, len(pending)
        sequence["token"][: len(pending)] = pending[:MAX_ROWS]
        cuda.write(self.arguments["sequence"], sequence)
        with ExitStack() as stack:
            inputs = cuda.upload(np.array([*prompt, *request.stop_tokens], np.uint32))
            stack.callback(cuda.free, inputs)
            new_tokens = cuda.allocate_on_host(request.new_tokens + 1, np.uint32)
            stack.callback(cuda.free, new_tokens.ctypes.data)
            new_tokens[:] = records.TOKEN_UNWRITTEN
            self._cancel[0], self._exits[:] = 0, 0
            arguments = asdict(request.sampling) | {
                "kv": self.pages.address,
                "page_table": self.pages.table,
                "prompt": inputs,
                "prompt_length": len(prompt),
                "stop_tokens": inputs + prompt.nbytes,
                "stop_count": len(request.stop_tokens),
                "new_tokens": new_tokens.ctypes.data,
                "max_length": request.max_length,
            }
            try:
                yield _Run(arguments, new_tokens, request.cached, len(pending)), stack
            finally:
                self._cancel[0] = 1  # a kernel that is still running ends with its step
                cuda.synchronize()
                if not self._exits["fault"].any():
                    cuda.read(self.arguments["sequence"], sequence)
                    self.in_cache = np.concatenate([prompt, new_tokens])[: sequence["position"]]

    def _launch(self, kernel: _LoadedKernel, run: _Run, steps: int, **more: int) -> None:
        values = self.arguments | kernel.arguments | run.arguments | more
        values |= {
            "max_steps": min(steps, self.steps_per_launch or steps),
            "deadline_ns": int(self.deadline_s * 1e9),
            "tiles_in_flight": min(self.pacing.tiles_in_flight, kernel.kernel.source.ring_slots),
            "prefetch_bytes": self.pacing.prefetch_tiles * TILE_BYTES,
            "prefetch_gap_cycles": self.pacing.prefetch_gap_cycles,
        }
        launch = np.zeros((), records.LAUNCH.dtype)
        for name, value in values.items():
            launch[name] = value
        self.cuda.fill(values["events"], 4 * kernel.event_words, 0)
        sms, shared_bytes = kernel.program.kind.sms, kernel.kernel.source.shared_bytes
        self.cuda.launch(kernel.function, sms, THREADS, [launch], shared_bytes, cooperative=True)

    def _finish(self, kernel: _LoadedKernel, run: _Run) -> int:
        """Waits for a launch to end, and returns the steps that it took."""
        self.cuda.synchronize()
        if self._exits["fault"].any():
            words = self.cuda.read(
                kernel.arguments["events"], np.empty(kernel.event_words, np.uint32)
            )
            counters = words[:: records.EVENT_WORDS]
            raise DeadlineError(kernel.program, self._exits, counters, int(self.deadline_s * 1e9))
        sequence = self.cuda.read(self.arguments["sequence"], np.empty((), records.SEQUENCE.dtype))
        before, run.position, run.pending = run.position, *map(int, sequence.item()[:2])
        return ceil_div(run.position - before, kernel.program.kind.rows)

    def _listen(self, run: _Run, heard: int) -> Generator[int, None, int]:
        """Yields the tokens of the running launch. Returns how many the request has had."""
        while True:
            self.cuda.activate()  # a generator may be resumed on another thread
            busy = self.cuda.is_busy()
            while (token := int(run.new_tokens[heard])) != records.TOKEN_UNWRITTEN:
                if token == records.TOKEN_NAN:
                    raise nan_logits(run.arguments["prompt_length"] + heard)
                heard += 1
                yield token
            if not busy:
                return heard
            time.sleep(_POLL_S)

    def _run_to_the_end(
        self, run: _Run, most_steps: int, traces: dict[str, TraceBuffer]
    ) -> Generator[int, None, None]:
        heard = 0
        while run.pending:
            name = self.program_for(run.position, run.pending).kind.name
            kernel, trace = self.kernels[name], traces.get(name)
            limit = {
                "prefill": ceil_div(run.pending, MAX_ROWS),
                "decode": min(most_steps, self.long_from - run.position),
                LONG: most_steps,
            }[name]
            self._launch(kernel, run, limit, **(trace.arguments() if trace else {}))
            try:
                heard = yield from self._listen(run, heard)
            finally:
                self.cuda.activate()  # a generator may be closed on another thread
                self._cancel[0] = self.cuda.is_busy()  # so only when the listener has left early
                taken = self._finish(kernel, run)
                if trace:
                    trace.steps_run += taken

    def generate(self, request: Request, recorder: Recorder | None) -> Generator[int, None, None]:
        self._compile(*self.kinds_for(request))
        with self._start(request) as (run, stack):
            traces: dict[str, TraceBuffer] = {}
            for name in self.kinds_for(request):
                program, source = self.programs[name], self.kernels[name].kernel.source
                steps = ceil_div(run.pending, MAX_ROWS) if name == "prefill" else request.new_tokens
                if recorder:
                    traces[name] = stack.enter_context(TraceBuffer(self.cuda, program, steps))
                    if not recorder.includes(program):
                        recorder.include(describe_kernel(program, source))
            hang = None
            try:
                yield from self._run_to_the_end(run, request.new_tokens + 1, traces)
            except DeadlineError as error:
                hang = error
                raise
            finally:  # also after a cancel
                if recorder and hang:
                    _record_hang(recorder, traces, run, hang)
                elif recorder:
                    _record(recorder, traces)

    def teacher_force(self, tokens: Array, kind: str) -> tuple[Array, Array]:
        self._compile(kind)
        kernel, columns = self.kernels[kind], self.lowered.graph.logits.size
        rows, choices = kernel.program.kind.rows, self.lowered.plan.choices
        steps = max(1, _LOGITS_BYTES // (rows * (columns + choices) * 4))
        logits = np.empty((len(tokens), columns), np.float32)
        experts = np.empty((len(tokens), choices), np.uint32)
        with self._start(Request(tokens, 1)) as (run, stack):
            buffer = self.cuda.allocate(steps * rows * (columns + choices) * 4)
            stack.callback(self.cuda.free, buffer)
            chosen = buffer + steps * rows * columns * 4
            while run.pending:
                before = run.position
                self._launch(kernel, run, steps, logits=buffer, choices=chosen, choice_steps=steps)
                self._finish(kernel, run)
                self.cuda.read(buffer, logits[before : run.position])
                if choices:
                    self.cuda.read(chosen, experts[before : run.position])
        return logits, experts.astype(np.int64)

    def recorder(self) -> Recorder:
        self.cuda.activate()
        if self._clock is None:
            measured = self.support.tick_ns(), self.support.bandwidth(self.cuda.free_bytes() // 2)
            self._clock = Clock("gpu", self.device_name, *measured)
        always = (self.kernels[name] for name in ("decode", "prefill"))
        kernels = [describe_kernel(k.program, k.kernel.source) for k in always]
        return Recorder(self.lowered.spec, kernels, self._clock)

    def close(self) -> None:
        self.cuda.close()
