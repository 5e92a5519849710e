"""Runs megakernels. The host launches one for each kind of step in turn, and only listens."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace

import numpy as np

from mpkspec.checkpoint.weights import Weights
from mpkspec.emit.kernel import Kernel, build_kernels
from mpkspec.ir import records
from mpkspec.ir.layout import MAX_ROWS, ceil_div
from mpkspec.ir.program import LONG, WIDE
from mpkspec.ir.values import Array
from mpkspec.lower.pipeline import Lowered
from mpkspec.engine.scheduler import Batch
from mpkspec.device.backend import Executor, describe_kernel
from mpkspec.device.cuda.faults import DeadlineError
from mpkspec.runtime.gpu_batch import GpuBatch
from mpkspec.device.cuda.kernel import Launcher, LoadedKernel, Run, tracing
from mpkspec.device.cuda.trace_buffer import TraceBuffer
from mpkspec.device.cuda.page_pool import KvPages
from mpkspec.device.cuda.ranks import Ranks
from mpkspec.engine.request import NanError, Request
from mpkspec.device.cuda.support import Support
from mpkspec.schema.tuning import Tuning
from mpkspec.trace.record import Clock, Recorder

_SPARE_BYTES = 200_000_000  # for staging weights, tables, logits and traces
_LOGITS_BYTES = 64_000_000  # copied back at once
WIDE_FROM = 64  # tokens; a shorter prompt would gain too little to be worth another compile


class GpuExecutor(Executor):
    device = "cuda"

    def __init__(self, lowered: Lowered, cuda: Ranks, sms: int, deadline_s: float) -> None:
        """Compiles, and refuses a model that cannot fit, before any weights are needed."""
        super().__init__(lowered, lowered.kinds(sms))
        self.cuda, self.device_name, plan = cuda, cuda.gpu.name, lowered.plan
        cuda.activate()
        needed = plan.weight_bytes + MAX_ROWS * plan.row_bytes + plan.page_bytes + _SPARE_BYTES
        self.require_memory("the model", needed, cuda.free_bytes())
        self.launcher = Launcher(cuda, plan, sms, deadline_s, lowered.tuning)
        self.kernels: dict[str, LoadedKernel] = {}
        self.activation_bytes = 0
        self.prepare("decode", "prefill")
        self._supports = [Support(device) for _, device in cuda.each()]
        self.pages = KvPages(cuda, plan.page_bytes)
        self._sequence = cuda.allocate(records.SEQUENCE.dtype.itemsize)
        self._clock: Clock | None = None

    def _activation_bytes(self, kind: str) -> int:
        return (self.kinds[kind].rows + self.kinds[kind].polls) * self.program(kind).plan.row_bytes

    def _grow_activations(self, kinds: Iterable[str]) -> None:
        if (needed := max(map(self._activation_bytes, kinds), default=0)) > self.activation_bytes:
            self.require_memory("the activations", needed, self.cuda.free_bytes())
            old = self.launcher.arguments.get("activations")
            self.launcher.arguments["activations"] = self.cuda.allocate(needed)
            self.activation_bytes = needed
            if old:
                self.cuda.free(old)

    def prepare(self, *kinds: str) -> None:
        """A kind of step is compiled, and given its activations, when first needed."""
        self.cuda.activate()
        new = [kind for kind in dict.fromkeys(kinds) if kind not in self.kernels]
        self._grow_activations(new)
        for kernel in build_kernels(map(self.program, new), self.cuda.gpu):
            self.kernels[kernel.program.kind.name] = LoadedKernel(self.cuda, kernel)

    def reschedule(self, tuning: Tuning, built: Iterable[Kernel] = ()) -> None:
        """Steps of one row follow `tuning` from now on, with the same weights and KV cache.

        `built` are kernels of such steps. Any other is compiled when it is next needed.
        """
        self.cuda.activate()
        given = {kernel.program.kind.name: kernel for kernel in built}
        for name in [name for name, kind in self.kinds.items() if kind.rows == 1]:
            self._programs.pop(name, None)
            if name in self.kernels and self.kernels[name].kernel is not given.get(name):
                self.kernels.pop(name).unload(self.cuda)
        self.lowered = self.lowered.tuned(tuning)
        self.launcher.tuning = self.lowered.tuning
        kinds = self.lowered.kinds(self.kinds["decode"].sms)
        self.kinds = {k.name: k if k.rows == 1 else self.kinds[k.name] for k in kinds}
        self._programs |= {name: kernel.program for name, kernel in given.items()}
        self._grow_activations(given)
        for name in given.keys() - self.kernels.keys():
            self.kernels[name] = LoadedKernel(self.cuda, given[name])

    def load(self, weights: Weights) -> None:
        self.cuda.activate()
        plan = self.lowered.plan
        own = [self._supports[r].load_weights(plan, weights, r) for r, _ in self.cuda.each()]
        self.launcher.arguments["weights"] = self.cuda.adopt(own, plan.weight_bytes)

    def kinds_for(self, request: Request) -> list[str]:
        """Those that it may need. The last new token takes no step."""
        kinds = [*["decode"] * (len(request.prompt) - 1 < self.long_from), "prefill"]
        kinds += [LONG] * (request.max_length - 2 >= self.long_from or "decode" not in kinds)
        if WIDE not in self.kinds or len(request.prompt) - request.cached <= WIDE_FROM:
            return kinds
        self.cuda.activate()
        room = self.cuda.free_bytes() - self.pages.bytes_to_grow(request.max_length, request.cached)
        fits = WIDE in self.kernels or self._activation_bytes(WIDE) + _SPARE_BYTES < room
        return kinds + [WIDE] * fits

    def prepare_for(self, request: Request) -> Request:
        self.cuda.activate()
        if self.pages.bytes_to_grow(request.max_length, request.cached) > self.cuda.free_bytes():
            request = replace(request, cached=0)  # there is no room to copy what was to be kept
        self._require_pages(request)
        self.prepare(*self.kinds_for(request))
        return request

    def _resume(self, run: Run, tokens: Array) -> None:
        """With `tokens` as the next, from the run's position."""
        sequence, run.pending = np.zeros((), records.SEQUENCE.dtype), len(tokens)
        sequence["position"], sequence["pending"] = run.position, run.pending
        sequence["token"][: len(tokens)] = tokens[:MAX_ROWS]
        self.cuda.write(self._sequence, sequence)

    def _require_pages(self, request: Request) -> None:
        if more_bytes := self.pages.bytes_to_grow(request.max_length, request.cached):
            what = f"a KV cache of {request.max_length:,} tokens"
            held = self.pages.count * self.pages.page_bytes
            self.require_memory(what, held + more_bytes, held + self.cuda.free_bytes())

    def _reserve(self, request: Request) -> int:
        """The address of a page table."""
        self._require_pages(request)
        self.in_cache = request.prompt[:0]
        self.pages.reserve(request.max_length, request.cached)
        return self.pages.table

    @contextmanager
    def _start(self, request: Request, table: int | None = None) -> Iterator[tuple[Run, Array]]:
        cuda, prompt = self.cuda, request.prompt.astype(np.uint32)
        pages = table or self._reserve(request)
        with ExitStack() as stack:
            inputs = cuda.upload(np.array([*prompt, *request.stop_tokens], np.uint32))
            stack.callback(cuda.free, inputs)
            new_tokens = cuda.allocate_on_host(request.new_tokens, np.uint32)
            stack.callback(cuda.free, new_tokens.ctypes.data)
            new_tokens[:] = records.TOKEN_UNWRITTEN
            arguments = asdict(request.sampling) | {
                "sequence": self._sequence,
                "kv": self.pages.address,
                "page_table": pages,
                "prompt": inputs,
                "prompt_length": len(prompt),
                "stop_tokens": inputs + prompt.nbytes,
                "stop_count": len(request.stop_tokens),
                "new_tokens": new_tokens.ctypes.data,
                "max_length": request.max_length,
            }
            self._resume(run := Run(arguments, request.cached, 0), prompt[request.cached :])
            try:
                yield run, new_tokens
            except (DeadlineError, NanError):
                run.position = 0
                raise
            finally:
                self.in_cache = np.concatenate([prompt, new_tokens])[: 0 if table else run.position]

    def _take_in(self, run: Run, prompt: Array, end: int, trace: TraceBuffer | None) -> None:
        """Runs wide steps up to the position `end`."""
        kernel = self.kernels[WIDE]
        self._resume(run, prompt[run.position : end])
        while run.pending:
            with self.launcher.running(kernel, run, ceil_div(run.pending, kernel.rows), trace):
                self.launcher.wait()
        self._resume(run, prompt[end:])

    def generate(
        self, request: Request, recorder: Recorder | None, table: int | None = None
    ) -> Generator[int, None, None]:
        """`table` is the address of the request's pages, where a batch has given it some."""
        self.prepare(*(kinds := self.kinds_for(request)))
        prompt, kernels = request.prompt, [self.kernels[kind] for kind in kinds]
        steps = {
            k: request.new_tokens if k.rows == 1 else ceil_div(len(prompt), k.rows) for k in kernels
        }
        with (
            self._start(request, table) as (run, new_tokens),
            tracing(recorder, self.cuda, run, steps) as traces,
        ):
            if WIDE in kinds:  # the last token takes a decode step, for its logits
                self._take_in(run, prompt, len(prompt) - 1, traces.get(self.kernels[WIDE]))
            while run.pending:
                kernel = self.kernels[kind := self.kind_at(run.position, run.pending)]
                limit = ceil_div(run.pending, kernel.rows) if kind == "prefill" else steps[kernel]
                limit = min(limit, self.long_from - run.position) if kind == "decode" else limit
                heard = max(0, run.position + 1 - len(prompt))
                with self.launcher.running(kernel, run, limit, traces.get(kernel)):
                    for at, (token,) in enumerate(self.launcher.listen(new_tokens[heard:, None])):
                        if token == records.TOKEN_NAN:
                            raise NanError(len(prompt) + heard + at)
                        yield token

    def open_batch(
        self, requests: Sequence[Request], rows: int, recorder: Recorder | None
    ) -> Batch:
        return GpuBatch(self, requests, rows, recorder)

    def look(self, kernel: LoadedKernel, run: Run, steps: int) -> tuple[Array, Array]:
        """Launches, and gives the logits and the chosen experts of every row of `steps` steps."""
        logits = np.empty((steps * kernel.rows, self.lowered.graph.logits.size), np.float32)
        experts = np.empty((len(logits), self.lowered.plan.choices), np.uint32)
        at = self.cuda.allocate(logits.nbytes + experts.nbytes)
        more = {"logits": at, "choices": at + logits.nbytes, "choice_steps": steps}
        own = replace(run, arguments=run.arguments | more)
        try:
            with self.launcher.running(kernel, own, steps):
                self.launcher.wait()
            self.cuda.read(at, logits)
            if experts.size:
                self.cuda.read(at + logits.nbytes, experts)
        finally:
            self.cuda.free(at)
        run.position, run.pending = own.position, own.pending
        return logits, experts.astype(np.int64)

    def force_sequence(self, tokens: Array, kind: str, after: int) -> tuple[Array, Array]:
        self.prepare(kind, *[WIDE] * bool(after))
        kernel, parts = self.kernels[kind], []
        row_bytes = 4 * (self.lowered.graph.logits.size + self.lowered.plan.choices)
        most_steps = max(1, _LOGITS_BYTES // (kernel.rows * row_bytes))
        with self._start(Request(tokens, 1)) as (run, _):
            if after:
                self._take_in(run, tokens, after, None)
            while run.pending:
                before, steps = run.position, min(most_steps, ceil_div(run.pending, kernel.rows))
                parts.append([x[: run.position - before] for x in self.look(kernel, run, steps)])
        logits, experts = map(np.concatenate, zip(*parts, strict=True))
        return logits, experts

    def recorder(self) -> Recorder:
        self.prepare("decode", "prefill")
        if self._clock is None:
            support = self._supports[0]
            measured = support.tick_ns(), support.bandwidth(self.cuda.free_bytes() // 2)
            self._clock = Clock("gpu", self.device_name, *measured, self.cuda.on_a_card > 1)
        always = (self.kernels[name] for name in ("decode", "prefill"))
        kernels = [describe_kernel(k.program, k.kernel.source) for k in always]
        return Recorder(self.lowered.spec, kernels, self._clock)

    def close(self) -> None:
        self.cuda.close()
