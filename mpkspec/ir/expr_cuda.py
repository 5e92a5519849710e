"""Prints expressions as CUDA, over the Span of cuda/kernel/columns.cuh."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import get_args

import numpy as np

from mpkspec.ir import expr
from mpkspec.ir.layout import Buffer, Pack
from mpkspec.ir.state import FixedState, KvCache, StatePlace, Tail
from mpkspec.ir.values import Origin, Shard, Tensor, Value


@dataclass(frozen=True)
class Number:
    """A whole number in a task's descriptor, so that ops which differ in it share their code."""

    number: int
    purpose: str


Operand = Value | Pack | KvCache | Number

_LONGEST_INLINE = 60  # characters; a longer part of an expression gets a line of its own


@dataclass(frozen=True)
class Line:
    text: str
    origin: Origin | None = None


def identifier(name: str) -> str:
    """Letters, digits and single underscores, starting with a letter."""
    return "_".join(re.findall(r"[A-Za-z0-9]+", name)).lstrip("0123456789_") or "value"


def float_literal(number: float) -> str:
    return f"{np.float32(number)!s}f"


class _Phase(IntEnum):
    """The earliest that a node can be evaluated."""

    AT_ONCE = 0
    AFTER_WAIT = 1
    AFTER_CORE = 2


def _phases(nodes: list[expr.Expr]) -> dict[expr.Expr, _Phase]:
    own: dict[type, _Phase] = dict.fromkeys(get_args(expr.Activation), _Phase.AFTER_WAIT)
    own |= {expr.Slice: _Phase.AFTER_WAIT, expr.Result: _Phase.AFTER_CORE}
    phases: dict[expr.Expr, _Phase] = {}
    for node in nodes:
        earliest = own.get(type(node), _Phase.AT_ONCE)
        phases[node] = max([earliest, *(phases.get(arg, earliest) for arg in node.args)])
    return phases


def _stem(node: expr.Expr) -> str:
    if isinstance(node, expr.Activation | expr.Named):
        return node.value.name
    if isinstance(node, expr.Vector | expr.Lookup):
        return node.tensor.name.removesuffix(".weight").rpartition(".")[2]
    if isinstance(node, expr.Unary):
        return node.function
    return "part" if isinstance(node, expr.Binary) else type(node).__name__.lower()


def _bare(text: str) -> str:
    """Without the brackets that an infix operator's text comes in."""
    return text[1:-1] if text.startswith("(") else text


def _in_order(
    nodes: list[expr.Expr],
    lines: dict[_Phase, list[Line]],
    polled: dict[str, str],
    core: str | None,
) -> list[Line]:
    """Puts the wait and the core between the phases. `polled` has each input's load."""
    at_once, after_wait, after_core = (lines[phase] for phase in _Phase)
    work = [Line(f"  {core}")] * bool(core)
    if not polled:
        core_waits = expr.Score() in nodes or (core and not after_wait)
        wait = [] if core_waits else [Line("  worker.wait();")]
        return [*at_once, *wait, *after_wait, *work, *after_core]
    loads = [Line(f"  auto {name} = {text};") for name, text in polled.items()]
    again = ", ".join(f"{name} = {text}" for name, text in polled.items())
    poll = Line(f"  while (worker.lacks(span, {', '.join(polled)})) {again};")
    if any(isinstance(node, expr.Vector) and node.expert for node in nodes):  # which to load
        return [*at_once, *loads, poll, *after_wait, *work, *after_core]
    return [*at_once, *loads, *work, poll, *after_wait, *after_core]


@dataclass(kw_only=True)
class TaskPrinter:
    """Prints one op's task. Its operands get slots in the descriptor as they are met."""

    rows: int
    buffers: Mapping[Value, Buffer]
    choice_starts: Mapping[Value, int]
    state_places: Mapping[KvCache, StatePlace]
    first_blocks: Mapping[FixedState, int]
    first_arrivals: Mapping[Value, int]  # of each attention, among the counters of split contexts
    kv_tile_bytes: int
    polls: bool  # activations are loaded until they have been written
    register_tiles: int  # the most that may wait in registers
    registers: int  # that a thread has
    most_units: int  # of any of the op's tasks
    operands: dict[Operand, int] = field(default_factory=dict)

    def slot(self, operand: Operand) -> int:
        return self.operands.setdefault(operand, len(self.operands))

    def activation(self, value: Value) -> str:
        buffer = self.buffers[value]
        if value.ranks > 1:
            return f"worker.exchanged<{buffer.stride}>({self.slot(value)})"
        if self.rows > 1 and buffer.dtype == "bf16":
            return f"worker.operands<{value.size}, {buffer.rows}>({self.slot(value)})"
        return f"worker.activation<{buffer.dtype}, {buffer.stride}>({self.slot(value)})"

    def activations(self, *values: Value) -> str:
        return ", ".join(map(self.activation, values))

    def number(self, number: int, purpose: str) -> str:
        return f"worker.operand({self.slot(Number(number, purpose))})"

    def cache(self, cache: KvCache) -> str:
        group = self.number(self.state_places[cache].page_group, "page group")
        return f"CachePlace{{worker.operand_bytes({self.slot(cache)}), {group}}}"

    def fixed_state(self, state: FixedState) -> str:
        first = self.number(self.first_blocks[state], "first block")
        if isinstance(state, Tail):
            return f"TailPlace<{state.width}, {state.block_columns}>{{{first}}}"
        return f"FixedPlace<{state.block_bytes}>{{{first}}}"

    def live_rows(self, value: Value) -> str:
        if value.rows.table:
            return f"int({self.activation(value.rows.table)}[0][PAIR_COUNT])"
        return "live_outputs()" if value.rows.kind == "outputs" else "live_rows()"

    def vector(self, tensor: Tensor) -> str:
        return f"worker.weight<float>({self.slot(Pack((tensor,)))})"

    def column(self, node: expr.Column) -> str:
        """The arguments of Span::column."""
        purpose = f"a column of operand {self.slot(node.value)}"  # so no two nodes share a number
        return f"{self.activation(node.value)}, {self.number(node.index, purpose)}"

    def function(
        self,
        head: str,
        roots: Sequence[expr.Expr],
        finish: Callable[[list[str]], str],
        core: str | None = None,
        origin: Origin | None = None,
    ) -> list[Line]:
        """A lambda that evaluates `roots`, each part as early as it can be.

        `core` is the statement that gives the Result nodes their `result`, and `origin` is the
        step that the last line completes.
        """
        nodes = expr.walk(*roots, stop=lambda node: isinstance(node, expr.Combine))
        phases = _phases(nodes)
        uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
        used = ((arg, node) for node in nodes for arg in node.args if arg in phases)
        early = {arg for arg, node in used if phases[arg] < phases[node]}
        lines: dict[_Phase, list[Line]] = {phase: [] for phase in _Phase}
        texts: dict[expr.Expr, str] = {}
        taken: Counter[str] = Counter()
        polled: dict[str, str] = {}
        for node in nodes:
            text = texts[node] = self._text(node, [texts.get(arg, "") for arg in node.args])
            if isinstance(node, expr.Constant | expr.Position | expr.Score | expr.Result):
                continue
            is_arithmetic = isinstance(node, expr.Unary | expr.Binary)
            is_used_in_place = uses[node] == 1 and node not in early
            if is_arithmetic and is_used_in_place and len(text) <= _LONGEST_INLINE:
                continue
            # The number also keeps a user's name from being a keyword or a macro.
            stem = identifier(_stem(node))
            texts[node], taken[stem] = f"{stem}_{taken[stem]}", taken[stem] + 1
            if self.polls and isinstance(node, expr.Activation):
                polled[texts[node]] = text
                continue
            step = node.value.origin if isinstance(node, expr.Named) else None
            lines[phases[node]].append(Line(f"  const auto {texts[node]} = {_bare(text)};", step))
        body = _in_order(nodes, lines, polled, core)
        last = finish([_bare(texts[root]) for root in roots])
        return [Line(f"{head} INLINED {{"), *body, Line(f"  {last}", origin), Line("};")]

    def _text(self, node: expr.Expr, args: list[str]) -> str:
        match node:
            case expr.Constant(number):
                return float_literal(number) if number >= 0 else f"({float_literal(number)})"
            case expr.Position():
                return "position_of(worker, span)"
            case expr.MaskedToken(mask):
                return f"masked_token(worker, span.row, {mask})"
            case expr.OutputRow():
                return "worker.tables().output[span.row].row"
            case expr.Gather(value):
                return f"span.gather({self.activation(value)}, {args[0]})"
            case expr.Combine(value, places):
                buffers = self.activations(value, places.value)
                return f"span.template combine<{value.rows.top}>({buffers})"
            case expr.Read(value):
                return f"span.read({self.activation(value)})"
            case expr.Slice(value, start, run, period):
                first = self.number(start, f"the start of a slice of operand {self.slot(value)}")
                rows = f"Rows<float, {self.buffers[value].stride}>"
                shifted = f"{rows}{{{self.activation(value)}.data + {first}}}"
                return f"span.template pick<0, {run}, {period}>({shifted})"
            case expr.Pick(value, start, run, period):
                return f"span.template pick<{start}, {run}, {period}>({self.activation(value)})"
            case expr.Column():
                return f"span.column({self.column(node)})"
            case expr.Total(value):
                return f"span.total({self.activation(value)})"
            case expr.Joined(value):
                return f"span.template joined<{value.size}>({self.activation(value)})"
            case expr.Recall(tail, distance):
                return f"{self.fixed_state(tail)}.recall(worker, span, {distance})"
            case expr.Keep(_, tail):
                return f"{self.fixed_state(tail)}.keep(worker, span, {_bare(args[0])})"
            case expr.Score():
                return "score"
            case expr.Named():
                return args[0]
            case expr.Vector(tensor):
                load = "group_vector" if expr.group_of(node) else "vector"
                skip = f" + int({args[0]}) * {Pack((tensor,)).copy_bytes // 4}" if args else ""
                return f"span.{load}({self.vector(tensor)}{skip})"
            case expr.Lookup(tensor, by_position):
                pack = Pack((tensor,))
                row = f"worker.row(span.row).{'position' if by_position else 'token'}"
                if isinstance(node, expr.LookupOf):  # also after a missed deadline
                    whole = tensor.whole if isinstance(tensor, Shard) else tensor
                    row = f"min(u32({args[0]}), {whole.shape[0] - 1}u)"
                table = f"worker.weight<bf16>({self.slot(pack)})"
                if isinstance(tensor, Shard):
                    row = f"{row} - worker.launch.rank * {tensor.shape[0]}, {tensor.shape[0]}"
                    return f"span.lookup_if_held({table}, {pack.padded_k}, {row})"
                return f"span.lookup({table}, {pack.padded_k}, {row})"
            case expr.Unary("negative"):
                return f"(-{args[0]})"
            case expr.Unary(function) | expr.Binary(function) if function.isidentifier():
                return f"fn::{function}({', '.join(map(_bare, args))})"
            case expr.Binary(operator):
                return f"({args[0]} {operator} {args[1]})"
            case expr.Mean():
                return f"span.mean({_bare(args[0])})"
            case expr.Swap(_, _, limit, distance):
                return f"span.template swap<{distance}, {limit}>({_bare(args[0])})"
            case expr.Result(name):
                return f"result.{name}"
        raise TypeError(f"only a core can print {type(node).__name__}")
