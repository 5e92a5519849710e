"""The passes, in order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mpkspec.ir.expr import reads, walk
from mpkspec.ir.graph import Graph
from mpkspec.ir.layout import MAX_ROWS
from mpkspec.ir.program import Plan, Program, StepKind
from mpkspec.ir.values import Tensor, Value
from mpkspec.lower.elaborate import elaborate
from mpkspec.lower.fuse import drop_unused, fuse
from mpkspec.lower.link import link
from mpkspec.lower.place import place
from mpkspec.lower.tile import tile
from mpkspec.lower.verify import verify
from mpkspec.lower.waves import add_sampling, sort_into_waves
from mpkspec.schema.diagnostics import Report
from mpkspec.schema.spec import Overrides, Reference, Spec, load_spec

# From a Graph to a Plan. Each takes what the one before returns.
PASSES: tuple[Callable[[Any], Any], ...] = (drop_unused, fuse, add_sampling, sort_into_waves, place)


@dataclass(frozen=True)
class Lowered:
    """A valid spec, lowered as far as it can be without knowing the device."""

    spec: Spec
    graph: Graph  # as written, with any steps that nothing reads
    plan: Plan

    def program(self, kind: StepKind) -> Program:
        return verify(link(tile(self.plan, kind)))

    def steps_that_waste_weights(self) -> list[str]:
        """Those that nothing reads, where they or the steps dropped with them have weights."""
        kept = self.plan.graph.source.definitions
        weighted: dict[Value, None] = {}
        read: set[Value] = set()
        for value, root in self.graph.definitions.items():
            if value not in kept:
                read.update(sources := list(reads(root)))
                fields = (field for node in walk(root) for field in node.fields)
                has_own = any(isinstance(f, Tensor) and f.data is None for f in fields)
                if has_own or any(source in weighted for source in sources):
                    weighted[value] = None
        ends = (f"`{value.name}` ({value.origin.span})" for value in weighted if value not in read)
        return list(dict.fromkeys(ends))


def lower(reference: Reference, overrides: Overrides = ()) -> Lowered:
    report = Report()
    spec = load_spec(reference, overrides, report)
    graph = elaborate(spec, report)
    stage: Any = graph
    for run_pass in PASSES:
        stage = run_pass(stage)
    return Lowered(spec, graph, stage)


def step_kinds(sms: int, prefill_rows: int = MAX_ROWS) -> tuple[StepKind, ...]:
    return StepKind("decode", 1, sms), StepKind("prefill", prefill_rows, sms)
