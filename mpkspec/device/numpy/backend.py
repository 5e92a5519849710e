"""Runs the task graph with NumPy in float32: the default without a GPU, and the tests' oracle."""

import functools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mpkspec.checkpoint.weights import Weights, chunks
from mpkspec.emit.source import emit_source
from mpkspec.ir.cores.base import Core
from mpkspec.ir.gpu import H100
from mpkspec.ir.program import WIDE, Program
from mpkspec.ir.spread import spread
from mpkspec.ir.values import Array, Shard, Stack, Tensor, Value
from mpkspec.lower.pipeline import Lowered
from mpkspec.engine.scheduler import Batch
from mpkspec.runtime.cpu_batch import CpuBatch
from mpkspec.device.numpy.memory import Kv, Regions, StepMemory
from mpkspec.device.backend import Executor, describe_kernel
from mpkspec.device.host_memory import free_host_bytes
from mpkspec.device.progress import loading
from mpkspec.engine.request import NanError, Request
from mpkspec.trace.format import Steps
from mpkspec.trace.record import Clock, RecordedKernel, Recorder

_PREFILL_ROWS = 64


@dataclass(frozen=True)
class _Task:
    core: Core
    first: int
    last: int
    rank: int
    regions: Regions = field(default_factory=lambda: defaultdict(list))


def _list_tasks(program: Program) -> list[_Task]:
    tasks, ops = program.tasks, program.plan.ops
    fields = np.stack([tasks.op, tasks.first, tasks.last, tasks.rank], axis=1).tolist()
    listed = [_Task(ops[op].core, first, last, rank) for op, first, last, rank in fields]
    for op, fused in enumerate(ops):
        for access in fused.core.accesses:
            starts, ends = (side.tolist() for side in tasks.regions(op, access))
            for task, start, end in zip(listed[tasks.of_op(op)], starts, ends, strict=True):
                task.regions[access.mode, access.target].append((start, end))
    return listed


def _holders(tensor: Tensor, ranks: int) -> int:
    """Ranks share one array of a tensor that they all hold whole."""
    return ranks if isinstance(tensor.copies[0], Shard) else 1


def _read(weights: Weights, tensor: Tensor, rank: int) -> Array:
    data = np.empty((len(tensor.copies), *tensor.shape), np.float32)
    for copy, into in zip(tensor.copies, data, strict=True):
        for first, last in chunks(copy):
            into[first:last] = weights.read(copy.of_rank(rank), first, last)
    return data if isinstance(tensor, Stack) else data[0]


class CpuExecutor(Executor):
    device, device_name = "cpu", "the CPU"

    def __init__(self, lowered: Lowered, sms: int) -> None:
        """Tasks run one at a time, so the fastest graph is that for a single SM."""
        tensors = {tensor for pack in lowered.plan.weight_offsets for tensor in pack.tensors}
        self.ranks = lowered.plan.ranks
        needed = 4 * sum(t.elements * len(t.copies) * _holders(t, self.ranks) for t in tensors)
        super().__init__(lowered, lowered.kinds(sms, _PREFILL_ROWS))
        self.require_memory("the weights in float32", needed, free_host_bytes())
        self.weights: dict[Tensor, list[Array]] = {}  # by rank
        self.order: Callable[[Program], Iterable[int]] = lambda program: range(len(program.tasks))
        self._steps_of: dict[str, tuple[Program, list[_Task]]] = {}
        self._last: Kv | None = None
        for kind in ("decode", "prefill"):  # so that no timing includes their lowering
            self._all_tasks(kind)

    def _all_tasks(self, kind: str) -> tuple[Program, list[_Task]]:
        if kind not in self._steps_of:
            self._steps_of[kind] = (program := spread(self.program(kind))), _list_tasks(program)
        return self._steps_of[kind]

    def load(self, weights: Weights) -> None:
        for pack in loading(self.lowered.plan.weight_offsets):
            for tensor in (t for t in pack.tensors if t not in self.weights):
                own = [_read(weights, tensor, rank) for rank in range(_holders(tensor, self.ranks))]
                self.weights[tensor] = own * (self.ranks // len(own))

    @property
    def token_bytes(self) -> int:
        return self.ranks * sum(2 * cache.size * 4 for cache in self.lowered.plan.cache_offsets)

    def new_kv(self, length: int) -> Kv:
        what = f"a KV cache of {length:,} tokens"
        self.require_memory(what, self.token_bytes * length, free_host_bytes())
        return {
            cache: np.empty((self.ranks, 2, cache.heads, length, cache.head_dim), np.float32)
            for cache in self.lowered.plan.cache_offsets
        }

    def memory(self, kind: str) -> StepMemory:
        return StepMemory(self._all_tasks(kind)[0], self.weights)

    def step(self, kind: str, memory: StepMemory, recorder: Recorder | None) -> None:
        program, tasks = self._all_tasks(kind)
        stamps = np.zeros((len(tasks), 2), np.int64)
        with np.errstate(all="ignore"):
            for number in self.order(program):
                task, began = tasks[number], time.perf_counter_ns()
                memory.regions, memory.rank = task.regions, task.rank
                task.core.run(memory, task.first, task.last)
                if recorder:
                    stamps[number] = began, time.perf_counter_ns()
        if recorder:
            if not recorder.includes(program):
                recorder.include(_described(self.program(kind)))
            recorder.add(kind, _as_steps(program, stamps, memory))

    def _steps(
        self, kind: str, memory: StepMemory, request: Request, kv: Kv, recorder: Recorder | None
    ) -> Iterator[None]:
        """Over the part of a prompt that is not yet cached, pausing after each."""
        rows = self.kinds[kind].rows
        for at in range(request.cached, len(request.prompt), rows):
            tokens = request.prompt[at : at + rows]
            count = len(tokens)
            memory.begin(tokens, at + np.arange(count), [kv] * count, [request.sampling] * count)
            self.step(kind, memory, recorder)
            yield

    def extend(
        self, request: Request, kv: Kv, recorder: Recorder | None
    ) -> Generator[int, None, None]:
        memory_for = functools.cache(self.memory)
        for position in range(len(request.prompt), request.max_length):
            memory = memory_for(kind := self.kind_at(position - 1, position - request.cached))
            deque(self._steps(kind, memory, request, kv, recorder), maxlen=0)
            if (token := memory.chosen[0]) is None:
                raise NanError(position)
            if kv is self._last:
                self.in_cache = request.prompt
            yield token
            if token in request.stop_tokens:
                return
            request = replace(request, prompt=np.append(request.prompt, token), cached=position)

    def generate(self, request: Request, recorder: Recorder | None) -> Generator[int, None, None]:
        earlier, self._last = self._last if request.cached else None, None
        self.in_cache, kv = request.prompt[:0], self.new_kv(request.max_length)
        for cache, data in (earlier or {}).items():
            kv[cache][..., : request.cached, :] = data[..., : request.cached, :]
        del earlier
        self._last, self.in_cache = kv, request.prompt[: request.cached]
        yield from self.extend(request, kv, recorder)

    def open_batch(
        self, requests: Sequence[Request], rows: int, recorder: Recorder | None
    ) -> Batch:
        return CpuBatch(self, requests, rows, recorder)

    def _force(
        self, tokens: Array, kind: str, kept: Iterable[Value], after: int = 0
    ) -> tuple[dict[Value, Array], Array]:
        kv, memory = self.new_kv(len(tokens)), self.memory(kind)
        if after:
            deque(self._steps(WIDE, self.memory(WIDE), Request(tokens[:after], 0), kv, None), 0)
        memory.kept = {value: np.empty((len(tokens), value.size), np.float32) for value in kept}
        steps = self._steps(kind, memory, Request(tokens, 0, cached=after), kv, None)
        experts = [memory.experts[: len(memory.tokens)].copy() for _ in steps]
        return memory.kept, np.concatenate(experts)

    def force_sequence(self, tokens: Array, kind: str, after: int) -> tuple[Array, Array]:
        logits = self.lowered.graph.logits
        kept, experts = self._force(tokens, kind, [logits], after)
        return kept[logits][after:], experts

    def values(self, tokens: Array) -> dict[Value, Array]:
        """[tokens, size] for each of the spec's values that reaches memory."""
        buffers = self.lowered.plan.buffers
        stored = [value for value in self.lowered.graph.definitions if value in buffers]
        needed = 4 * len(tokens) * sum(value.size for value in stored)
        self.require_memory(f"every value of {len(tokens):,} tokens", needed, free_host_bytes())
        return self._force(np.asarray(tokens), "prefill", stored)[0]

    def recorder(self) -> Recorder:
        kernels = [_described(self.program(kind)) for kind in ("decode", "prefill")]
        tick_ns = max(1, round(time.get_clock_info("perf_counter").resolution * 1e9))
        return Recorder(self.lowered.spec, kernels, Clock("cpu", self.device_name, tick_ns))

    def close(self) -> None:
        self.weights.clear()
        self._last = None


def _described(program: Program) -> RecordedKernel:
    return describe_kernel(program, emit_source(program, H100))


def _as_steps(program: Program, stamps: Array, memory: StepMemory) -> Steps:
    """A task waits from the end of the one before it on its SM, until its turn on the CPU comes."""
    tasks, (ready, ended) = program.tasks, stamps.T
    began = np.where(tasks.turn > 0, ended[tasks.before], ready.min())
    times = np.stack([began, ready, np.zeros_like(ready), ended], axis=1)
    cached = memory.positions.sum() if program.kind.rows_are == "batch" else memory.positions[0]
    position, rows = np.array([cached]), np.array([len(memory.tokens)])
    return Steps(position, rows, times[None], memory.experts[None].copy())
