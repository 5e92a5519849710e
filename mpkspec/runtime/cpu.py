"""Runs the task graph with NumPy in float32: the default without a GPU, and the tests' oracle."""

import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field

import numpy as np

from mpkspec.checkpoint.weights import Weights, chunks
from mpkspec.emit.source import emit_source
from mpkspec.errors import RunError
from mpkspec.ir.cores.base import Core
from mpkspec.ir.gpu import H100
from mpkspec.ir.program import Plan, Program
from mpkspec.ir.sampling import Sampling
from mpkspec.ir.values import Array, Cache, Stack, Tensor, Value
from mpkspec.lower.pipeline import Lowered
from mpkspec.runtime.executor import Executor, Request, describe_kernel, nan_logits
from mpkspec.runtime.host_memory import free_host_bytes
from mpkspec.runtime.progress import loading
from mpkspec.trace.format import Steps
from mpkspec.trace.record import Clock, RecordedKernel, Recorder

_PREFILL_ROWS = 64

Regions = dict[tuple[str, Value | Cache], list[tuple[int, int]]]


@dataclass(frozen=True)
class _Task:
    core: Core
    first: int
    last: int
    regions: Regions = field(default_factory=lambda: defaultdict(list))


def _list_tasks(program: Program) -> list[_Task]:
    tasks, ops = program.tasks, program.plan.ops
    units = zip(tasks.op.tolist(), tasks.first.tolist(), tasks.last.tolist(), strict=True)
    listed = [_Task(ops[op].core, first, last) for op, first, last in units]
    for op, fused in enumerate(ops):
        for access in fused.core.accesses:
            starts, ends = (side.tolist() for side in tasks.regions(op, access))
            for task, start, end in zip(listed[tasks.of_op(op)], starts, ends, strict=True):
                task.regions[access.mode, access.target].append((start, end))
    return listed


class _Memory:
    """One sequence's state, as the running task may see it. Values share buffers as on a GPU."""

    def __init__(self, executor: "CpuExecutor", length: int) -> None:
        plan = executor.programs["decode"].plan
        kv_bytes = sum(2 * cache.size * length * 4 for cache in plan.cache_offsets)
        executor.require_memory(f"a KV cache of {length:,} tokens", kv_bytes, free_host_bytes())
        self.weight = executor.weights.__getitem__
        self._caches = {
            c: np.empty((2, c.heads, length, c.head_dim), np.float32) for c in plan.cache_offsets
        }
        self._plan_buffers: dict[int, dict[Value, Array]] = {}
        self.use(plan)
        self.position, self.tokens = 0, np.empty(0, np.int64)
        self.sampling = Sampling()
        self.chosen: int | None = None
        self.regions: Regions = {}
        self._choice_starts = plan.choice_starts
        self.experts = np.zeros((_PREFILL_ROWS, plan.choices), np.int64)
        self.kept: dict[Value, Array] = {}  # [length, size], for values that outlast their step

    def use(self, plan: Plan) -> None:
        if id(plan) not in self._plan_buffers:
            shared = {
                b: np.full((_PREFILL_ROWS, b.stride), np.nan, np.float32)
                for b in set(plan.buffers.values())
            }
            self._plan_buffers[id(plan)] = {v: shared[b] for v, b in plan.buffers.items()}
        self._buffers = self._plan_buffers[id(plan)]

    def carry_on_from(self, earlier: "_Memory", tokens: int) -> None:
        self.position = tokens
        for cache, data in self._caches.items():
            data[:, :, :tokens] = earlier._caches[cache][:, :, :tokens]

    def _admit(self, mode: str, target: Value | Cache, first: int, last: int) -> None:
        for start, end in self.regions.get((mode, target), ()):
            if start <= first and last <= end:
                return
        raise RunError(f"a task did not declare its {mode} of `{target.name}`[{first}:{last}]")

    def columns(self, value: Value, first: int, last: int) -> Array:
        return self._buffers[value][: len(self.tokens), first:last]

    def read(self, value: Value, first: int, last: int) -> Array:
        self._admit("read", value, first, last)
        return self.columns(value, first, last)

    def write(self, value: Value, first: int, data: Array) -> None:
        self._admit("write", value, first, first + data.shape[1])
        self.columns(value, first, first + data.shape[1])[:] = data
        if value in self.kept:
            rows = slice(self.position, self.position + len(self.tokens))
            self.kept[value][rows, first : first + data.shape[1]] = data

    def history(self, cache: Cache, first: int, last: int) -> Array:
        self._admit("history", cache, first, last)
        return self._caches[cache][
            :, first // cache.head_dim : last // cache.head_dim, : self.position
        ]

    def append(self, cache: Cache, first: int, data: Array) -> None:
        _, heads, rows, head_dim = data.shape
        self._admit("append", cache, first, first + heads * head_dim)
        head = first // head_dim
        self._caches[cache][:, head : head + heads, self.position : self.position + rows] = data

    def note_experts(self, route: Value, experts: Array) -> None:
        start = self._choice_starts[route]
        self.experts[: len(experts), start : start + experts.shape[1]] = experts

    def choose(self, token: int | None) -> None:
        self.chosen = token


class CpuExecutor(Executor):
    device, device_name = "cpu", "the CPU"

    def __init__(self, lowered: Lowered, sms: int) -> None:
        """Tasks run one at a time, so the fastest graph is that for a single SM."""
        tensors = {tensor for pack in lowered.plan.weight_offsets for tensor in pack.tensors}
        needed = 4 * sum(tensor.elements * len(tensor.copies) for tensor in tensors)
        self.require_memory("the weights in float32", needed, free_host_bytes())
        self.lowered = lowered
        self.programs = {k.name: lowered.program(k) for k in lowered.kinds(sms, _PREFILL_ROWS)}
        self._tasks = {name: _list_tasks(program) for name, program in self.programs.items()}
        self.weights: dict[Tensor, Array] = {}
        self._last: _Memory | None = None
        self.order: Callable[[Program], Iterable[int]] = lambda program: range(len(program.tasks))

    def load(self, weights: Weights) -> None:
        for pack in loading(self.lowered.plan.weight_offsets):
            for tensor in (t for t in pack.tensors if t not in self.weights):
                data = np.empty((len(tensor.copies), *tensor.shape), np.float32)
                for copy, into in zip(tensor.copies, data, strict=True):
                    for first, last in chunks(copy):
                        into[first:last] = weights.read(copy, first, last)
                self.weights[tensor] = data if isinstance(tensor, Stack) else data[0]

    def _step(
        self, program: Program, memory: _Memory, tokens: Array, recorder: Recorder | None
    ) -> None:
        memory.position += len(memory.tokens)
        memory.tokens = tokens
        memory.use(program.plan)
        tasks = self._tasks[program.kind.name]
        stamps = np.zeros((len(tasks), 2), np.int64)
        with np.errstate(all="ignore"):
            for number in self.order(program):
                task, began = tasks[number], time.perf_counter_ns()
                memory.regions = task.regions
                task.core.run(memory, task.first, task.last)
                if recorder:
                    stamps[number] = began, time.perf_counter_ns()
        if recorder:
            recorder.add(program.kind.name, _as_steps(program, stamps, memory))

    def generate(self, request: Request, recorder: Recorder | None) -> Generator[int, None, None]:
        earlier, self._last = self._last if request.cached else None, None
        self.in_cache = request.prompt[:0]
        memory, pending = _Memory(self, request.max_length), request.prompt[request.cached :]
        if earlier:
            memory.carry_on_from(earlier, request.cached)
        del earlier
        self._last, memory.sampling = memory, request.sampling
        self.in_cache = request.prompt[: request.cached]
        for position in range(len(request.prompt), request.max_length):
            program = self.program_for(position - 1, len(pending))
            if recorder and program.kind.long_from and not recorder.includes(program):
                recorder.include(_described(program))
            for at in range(0, len(pending), program.kind.rows):
                self._step(program, memory, pending[at : at + program.kind.rows], recorder)
            if memory.chosen is None:
                raise nan_logits(position)
            self.in_cache = np.concatenate([self.in_cache, pending])
            yield memory.chosen
            if memory.chosen in request.stop_tokens:
                return
            pending = np.array([memory.chosen])

    def _force(
        self, tokens: Array, kind: str, kept: Iterable[Value]
    ) -> tuple[dict[Value, Array], Array]:
        program, memory = self.programs[kind], _Memory(self, len(tokens))
        memory.kept = {value: np.empty((len(tokens), value.size), np.float32) for value in kept}
        experts, rows = np.empty((len(tokens), program.plan.choices), np.int64), program.kind.rows
        for at in range(0, len(tokens), rows):
            self._step(program, memory, tokens[at : at + rows], None)
            experts[at : at + rows] = memory.experts[: len(memory.tokens)]
        return memory.kept, experts

    def teacher_force(self, tokens: Array, kind: str) -> tuple[Array, Array]:
        logits = self.lowered.graph.logits
        kept, experts = self._force(tokens, kind, [logits])
        return kept[logits], experts

    def values(self, tokens: Array) -> dict[Value, Array]:
        """[tokens, size] for each of the spec's values that reaches memory."""
        buffers = self.lowered.plan.buffers
        stored = [value for value in self.lowered.graph.definitions if value in buffers]
        needed = 4 * len(tokens) * sum(value.size for value in stored)
        self.require_memory(f"every value of {len(tokens):,} tokens", needed, free_host_bytes())
        return self._force(np.asarray(tokens), "prefill", stored)[0]

    def recorder(self) -> Recorder:
        kernels = [_described(p) for p in self.programs.values() if not p.kind.long_from]
        tick_ns = max(1, round(time.get_clock_info("perf_counter").resolution * 1e9))
        return Recorder(self.lowered.spec, kernels, Clock("cpu", self.device_name, tick_ns))

    def close(self) -> None:
        self.weights.clear()
        self._last = None


def _described(program: Program) -> RecordedKernel:
    return describe_kernel(program, emit_source(program, H100))


def _as_steps(program: Program, stamps: Array, memory: _Memory) -> Steps:
    """A task waits from the end of the one before it on its SM, until its turn on the CPU comes."""
    tasks, (ready, ended) = program.tasks, stamps.T
    began = np.where(tasks.rank > 0, ended[tasks.before], ready.min())
    times = np.stack([began, ready, np.zeros_like(ready), ended], axis=1)
    position, rows = np.array([memory.position]), np.array([len(memory.tokens)])
    return Steps(position, rows, times[None], memory.experts[None, : program.kind.rows].copy())
