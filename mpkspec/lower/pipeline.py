"""The passes, in order."""

import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any

from mpkspec.errors import InputError
from mpkspec.ir.expr import sources, walk
from mpkspec.ir.graph import Graph
from mpkspec.ir.layout import BATCH_ROWS, MAX_ROWS, WIDE_ROWS
from mpkspec.ir.program import LONG, WIDE, Plan, Program, StepKind
from mpkspec.ir.values import Tensor, Value
from mpkspec.lower.defaults import default_tuning
from mpkspec.lower.elaborate import elaborate
from mpkspec.lower.fuse import drop_unused, fuse, keep_apart
from mpkspec.lower.link import link
from mpkspec.lower.many_rows import has_wide_steps, plan_batch, plan_wide
from mpkspec.lower.one_row import first_long_context, plan_one_row
from mpkspec.lower.place import place
from mpkspec.lower.quantise import quantise, with_quantised
from mpkspec.lower.shard import shard
from mpkspec.lower.splits import fold_splits
from mpkspec.lower.tile import tile
from mpkspec.lower.verify import verify
from mpkspec.lower.waves import add_sampling, sort_into_waves
from mpkspec.schema import limits
from mpkspec.schema.diagnostics import Report
from mpkspec.schema.spec import Overrides, Reference, Spec, load_spec
from mpkspec.schema.tuning import Tuning

# From a Graph to a Plan. Each takes what the one before returns.
Passes = tuple[Callable[[Any], Any], ...]
_AFTER_FUSION: Passes = (add_sampling, sort_into_waves, place)
_BEFORE_FUSION: Passes = (drop_unused, fold_splits, drop_unused, shard, drop_unused)
_PASSES: Passes = (*_BEFORE_FUSION, fuse, *_AFTER_FUSION)
_UNFUSED: Passes = (drop_unused, keep_apart, *_AFTER_FUSION)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Passes make many objects that last, which Python's collector would search over and over."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _plan(graph: Graph, passes: Passes) -> Plan:
    stage: Any = graph
    for run_pass in passes:
        stage = run_pass(stage)
    assert isinstance(stage, Plan)
    return stage


@dataclass(frozen=True)
class Lowered:
    """A valid spec, lowered as far as it can be without knowing the device."""

    spec: Spec
    graph: Graph  # as written, with any steps that nothing reads
    plan: Plan

    @_collector_paused()
    def program(self, kind: StepKind) -> Program:
        plan = self.plan
        if kind.rows == 1:
            plan = plan_one_row(plan, kind)
        elif kind.rows_are != "next":
            plan = (plan_batch if kind.rows_are == "batch" else plan_wide)(plan, kind)
        return verify(link(tile(plan, kind)))

    def kinds(self, sms: int, prefill_rows: int = MAX_ROWS) -> tuple[StepKind, ...]:
        """Every kind of step that this model can take."""
        kinds = [StepKind("decode", 1, sms), StepKind("prefill", prefill_rows, sms)]
        kinds += [StepKind(f"batch{rows}", rows, sms, rows_are="batch") for rows in BATCH_ROWS]
        if has_wide_steps(self.plan):
            kinds.append(StepKind(WIDE, WIDE_ROWS, sms, rows_are="wide"))
        if context := first_long_context(self.plan, sms, self.tuning):
            kinds.append(StepKind(LONG, 1, sms, context))
        return tuple(replace(kind, tuning=self.tuning) for kind in kinds)

    @cached_property
    def tuning(self) -> Tuning:
        """The spec's `schedule:`, with the defaults that suit the model in its gaps."""
        given = self.spec.tuning.model_dump(exclude_unset=True)
        has_gaps = len(given) < len(Tuning.model_fields)
        return default_tuning(self.plan).but(**given) if has_gaps else self.spec.tuning

    def tuned(self, tuning: Tuning) -> "Lowered":
        """As if the spec had this `schedule:`."""
        return Lowered(replace(self.spec, tuning=tuning), self.graph, self.plan)

    def for_context(self, context: int) -> "Lowered":
        """Where the context limit decides something, as it does for longrope."""
        return self._again(self.spec, context) if self.graph.context_notes else self

    def untied(self, tensors: Collection[str], context: int) -> "Lowered":
        """With these tied tensors as weights of their own."""
        return self._again(self.spec.untied(tensors), context) if tensors else self

    def _again(self, spec: Spec, context: int) -> "Lowered":
        names = {name for name, tensor in self.graph.tensors.items() if tensor.is_quantised}
        graph = with_quantised(elaborate(spec, Report(), context), names)
        return Lowered(spec, graph, _plan(graph, _PASSES))

    def unfused(self) -> "Lowered":
        """With each step as an op of its own, on one rank, so that every value reaches memory."""
        graph = replace(self.graph, ranks=1)
        return Lowered(replace(self.spec, ranks=1), graph, _plan(graph, _UNFUSED))

    @cached_property
    def used(self) -> Graph:
        """As written, less the steps that the logits do not depend on."""
        return drop_unused(self.graph)

    @cached_property
    def undivided(self) -> Graph:
        """What a single rank would run."""
        is_divided = self.plan.ranks > 1
        return drop_unused(fold_splits(self.used)) if is_divided else self.plan.graph.source

    def steps_that_waste_weights(self) -> list[str]:
        """Those that nothing reads, where they or the steps dropped with them have weights."""
        kept = self.used.definitions
        weighted: dict[Value, None] = {}
        read: set[Value] = set()
        for value, root in self.graph.definitions.items():
            if value not in kept:
                read.update(inputs := sources(root))
                fields = (field for node in walk(root) for field in node.fields)
                has_own = any(isinstance(f, Tensor) and f.data is None for f in fields)
                if has_own or any(source in weighted for source in inputs):
                    weighted[value] = None
        ends = (f"`{value.name}` ({value.origin.span})" for value in weighted if value not in read)
        return list(dict.fromkeys(ends))


@_collector_paused()
def lower(reference: Reference, overrides: Overrides = (), ranks: int | None = None) -> Lowered:
    """`ranks` takes the place of the spec's `parallel`."""
    is_whole = isinstance(ranks, Integral) and not isinstance(ranks, bool)
    if ranks is not None and not (is_whole and 1 <= ranks <= limits.RANKS):
        raise InputError(f"tensor parallelism takes from 1 to {limits.RANKS} ranks, not {ranks!r}")
    report = Report()
    spec = load_spec(reference, overrides, report)
    spec = replace(spec, ranks=int(ranks or spec.ranks))
    graph = quantise(elaborate(spec, report), spec.quantize)
    return Lowered(spec, graph, _plan(graph, _PASSES))
