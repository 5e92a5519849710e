"""The passes, in order."""

import gc
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral
from typing import get_args

from mpkspec.errors import InputError
from mpkspec.ir.bucket import DECODE, LONG, MANY_ROWS, ROUNDS, Bucket
from mpkspec.ir.cores.match import match_many_rows, match_one_row
from mpkspec.ir.drafter import Drafter
from mpkspec.ir.expr import sources, walk
from mpkspec.ir.formats import BF16, FORMATS
from mpkspec.ir.graph import Graph
from mpkspec.ir.program import OpGraph, Plan, Program
from mpkspec.ir.values import Tensor, Value
from mpkspec.lower.draft.fit import check_fit
from mpkspec.lower.draft.join import with_context, with_lookup, with_passes
from mpkspec.lower.draft.parts import DraftParts, divide
from mpkspec.lower.elaborate.causes import with_true_causes
from mpkspec.lower.elaborate.unroll import elaborate
from mpkspec.lower.graph.caches import (
    read_shared_caches_alone,
    share_caches,
    warn_of_latent_caches,
    with_cache_format,
)
from mpkspec.lower.graph.experts import roll_experts
from mpkspec.lower.graph.fuse import drop_unused, fuse, keep_apart
from mpkspec.lower.graph.many_rows import copy_operands, keep_to_outputs
from mpkspec.lower.graph.quantise import check_format, quantise, with_formats
from mpkspec.lower.graph.shard import shard
from mpkspec.lower.graph.splits import fold_splits
from mpkspec.lower.schedule.defaults import default_tuning
from mpkspec.lower.schedule.link import link
from mpkspec.lower.schedule.many_rows import plan_many_rows
from mpkspec.lower.schedule.one_row import first_long_context, plan_one_row
from mpkspec.lower.schedule.place import page_layout, place
from mpkspec.lower.schedule.rounds import end_round
from mpkspec.lower.schedule.tile import tile
from mpkspec.lower.schedule.verify import verify
from mpkspec.lower.schedule.waves import end_step, sort_into_waves
from mpkspec.schema import limits
from mpkspec.schema.diagnostics import Report, SpecError
from mpkspec.schema.document import CacheFormat
from mpkspec.schema.overrides import WITH_HEAD, kv_cache_override, override_texts, quantize_override
from mpkspec.schema.spec import Overrides, Reference, Spec, load_spec
from mpkspec.schema.tuning import Tuning
from mpkspec.schema.validation import describe

Pass = Callable[[Graph], Graph]
_FOR_EVERY_BUCKET: tuple[Pass, ...] = (
    *(drop_unused, fold_splits, drop_unused),
    *(shard, drop_unused, share_caches),
)
_FOR_MANY_ROWS: tuple[Pass, ...] = (
    *(read_shared_caches_alone, roll_experts),
    *(keep_to_outputs, copy_operands, drop_unused),
)
_FOR_ROUNDS = tuple(own for own in _FOR_MANY_ROWS if own is not keep_to_outputs)  # all rows are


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


def _after(graph: Graph, passes: Iterable[Pass]) -> Graph:
    for run_pass in passes:
        graph = run_pass(graph)
    return graph


def _plan(graph: Graph) -> Plan:
    fused = fuse(_after(graph, _FOR_EVERY_BUCKET), match_one_row)
    return place(sort_into_waves(end_step(fused, has_one_output=True)))


@dataclass(frozen=True)
class Lowered:
    """A valid spec, lowered as far as it can be without knowing the device."""

    spec: Spec
    graph: Graph  # as written, with any steps that nothing reads
    plan: Plan  # fused for one row
    drafter: Drafter | None = None

    def drafted_by(self, drafter: Drafter) -> "Lowered":
        """A drafter's state shares the pages. Refuses one that does not fit."""
        drafted = replace(self, drafter=drafter)
        if not drafter.model:
            return drafted
        check_fit(drafter.model, self.graph)
        nodes = walk(*drafted.draft_parts.context.values())
        own = dict.fromkeys(field for node in nodes for field in node.fields)
        states = [*self.plan.state_places, *self.plan.first_blocks, *own]
        placed = replace(drafted, plan=replace(self.plan, **page_layout(states)))
        vars(placed)["draft_parts"] = drafted.draft_parts
        return placed

    @cached_property
    def draft_parts(self) -> DraftParts:
        assert self.drafter and self.drafter.model
        graph = _after(self.drafter.model.graph, (*_FOR_EVERY_BUCKET, read_shared_caches_alone))
        return divide(graph, self.plan.graph.source)

    @property
    def has_draft_model(self) -> bool:
        """Every step then keeps its state up to date, which those of one row cannot."""
        return bool(self.drafter and self.drafter.model)

    @property
    def with_drafters_sources(self) -> Spec:
        """As a trace has it."""
        theirs = self.drafter.model.spec.sources if self.drafter and self.drafter.model else ()
        return replace(self.spec, sources=tuple(dict.fromkeys((*self.spec.sources, *theirs))))

    def draft_passes(self) -> list[Graph]:
        """Each time that a round reads some of a drafter's weights; last, its context."""
        if not (self.drafter and self.drafter.model):
            return []
        parts, graph = self.draft_parts, self.drafter.model.graph
        passes = parts.once, *[parts.each] * parts.passes(self.drafter.tokens), parts.context
        return [replace(graph, definitions=own) for own in passes]

    def _plan_after(self, earlier: Plan, graph: Graph, end: Callable[[OpGraph], OpGraph]) -> Plan:
        """For many rows. Its weights begin with those of the earlier plan."""
        one_row = self.plan
        fused = fuse(graph, partial(match_many_rows, one_row.weight_offsets))
        own = place(sort_into_waves(end(fused)), earlier.weight_offsets)
        shared = {name: getattr(one_row, name) for name in page_layout(())}
        starts, first = dict(one_row.choice_starts), one_row.choices
        for op in (op for op in own.ops if op.core.choices and op.members[-1] not in starts):
            starts[op.members[-1]], first = first, first + op.core.choices  # a drafter's route
        return replace(own, **shared, choice_starts=starts)

    @cached_property
    @_collector_paused()
    def many_rows(self) -> Plan:
        graph = self.plan.graph.source
        graph = with_context(graph, self.draft_parts) if self.has_draft_model else graph
        end = partial(end_step, has_one_output=False)
        return self._plan_after(self.plan, _after(graph, _FOR_MANY_ROWS), end)

    @cached_property
    @_collector_paused()
    def rounds(self) -> Plan:
        assert self.drafter
        graph, model = self.plan.graph.source, self.drafter.model
        if model:
            graph = with_passes(graph, self.draft_parts, model.ahead, self.drafter.tokens)
        else:
            graph = with_lookup(graph)
        return self._plan_after(self.many_rows, _after(graph, _FOR_ROUNDS), end_round)

    @property
    def whole(self) -> Plan:
        """One whose weights are all that any bucket reads."""
        return self.rounds if self.drafter else self.many_rows

    @_collector_paused()
    def program(self, bucket: Bucket) -> Program:
        if bucket.rows == 1:
            plan = plan_one_row(self.plan, bucket)
        else:
            plan = plan_many_rows(self.rounds if bucket.verifies else self.many_rows, bucket)
        return verify(link(tile(plan, bucket)))

    def buckets(self, sms: int) -> tuple[Bucket, ...]:
        many_rows = MANY_ROWS | ROUNDS if self.drafter else MANY_ROWS
        buckets = [Bucket(DECODE, 1, sms), *(Bucket(*own, sms) for own in many_rows.items())]
        context = not self.has_draft_model and first_long_context(self.plan, sms, self.tuning)
        if context:
            buckets.append(Bucket(LONG, 1, sms, context))
        return tuple(replace(bucket, tuning=self.tuning) for bucket in buckets)

    @cached_property
    def tuning(self) -> Tuning:
        """The spec's `schedule:`, with the defaults that suit the model in its gaps."""
        given = self.spec.tuning.model_dump(exclude_unset=True)
        has_gaps = len(given) < len(Tuning.model_fields)
        return default_tuning(self.plan).but(**given) if has_gaps else self.spec.tuning

    def tuned(self, tuning: Tuning) -> "Lowered":
        """As if the spec had this `schedule:`."""
        tuned = replace(self, spec=replace(self.spec, tuning=tuning))
        if "many_rows" in vars(self):
            vars(tuned)["many_rows"] = self.many_rows
        return tuned

    def for_context(self, context: int) -> "Lowered":
        """Where the context limit decides something, as it does for longrope."""
        return self._again(self.spec, context) if self.graph.context_notes else self

    def as_stored(
        self, untied: Collection[str], unquantised: Collection[str], context: int
    ) -> "Lowered":
        """With some tied tensors as weights of their own, and some matrices in bfloat16."""
        if not (untied or unquantised):
            return self
        return self._again(self.spec.untied(untied), context, frozenset(unquantised))

    def _again(self, spec: Spec, context: int, unquantised: Collection[str] = ()) -> "Lowered":
        formats = {name: t.format for name, t in self.graph.tensors.items() if t.format is not BF16}
        formats = {name: own for name, own in formats.items() if name not in unquantised}
        graph = with_cache_format(with_formats(elaborate(spec, Report(), context), formats), spec)
        again = Lowered(spec, graph, _plan(graph))
        return again.drafted_by(self.drafter) if self.drafter else again

    def unfused(self) -> "Lowered":
        """With each step as an op of its own, on one rank, so that every value reaches memory.

        Only NumPy can run it, and only for a request that asks for the logits of every row.
        """
        graph = replace(self.graph, ranks=1)
        apart = keep_apart(drop_unused(graph), match_one_row)
        plans = (place(sort_into_waves(end_step(apart, is_one))) for is_one in (True, False))
        unfused = Lowered(replace(self.spec, ranks=1), graph, next(plans))
        vars(unfused)["many_rows"] = next(plans)
        return unfused

    @cached_property
    def used(self) -> Graph:
        """As written, less the steps that the logits do not depend on."""
        return drop_unused(self.graph)

    @cached_property
    def undivided(self) -> Graph:
        """What a single rank would run."""
        if self.plan.ranks == 1:
            return self.plan.graph.source
        return _after(self.used, (fold_splits, drop_unused, share_caches))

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


def with_format_overrides(
    overrides: Overrides, format: str | None, kv_cache: str | None = None
) -> tuple[str, ...]:
    """Overrides that also put these formats in place of the spec's `quantize` and `kv_cache`."""
    if kv_cache is not None:
        if kv_cache not in (known := get_args(CacheFormat)):
            raise InputError(f"the KV cache is {' or '.join(known)}, not {describe(kv_cache)}")
        overrides = (*override_texts(overrides), kv_cache_override(kv_cache))
    if format is None:
        return override_texts(overrides)
    if not isinstance(format, str) or format.removesuffix(WITH_HEAD) not in FORMATS:
        raise InputError(
            f"quantising to {describe(format)} is not supported; use one of {', '.join(FORMATS)}"
        )
    return (*override_texts(overrides), quantize_override(format))


@_collector_paused()
def lower(reference: Reference, overrides: Overrides = (), ranks: int | None = None) -> Lowered:
    """`ranks` takes the place of the spec's `parallel`."""
    is_whole = isinstance(ranks, Integral) and not isinstance(ranks, bool)
    if ranks is not None and not (is_whole and 1 <= ranks <= limits.RANKS):
        raise InputError(f"tensor parallelism takes from 1 to {limits.RANKS} ranks, not {ranks!r}")
    report = Report()
    spec = load_spec(reference, overrides, report)
    if spec.drafter:
        raise InputError(f"{spec.name} is a drafter; give it as `--draft`, beside its target")
    spec = replace(spec, ranks=int(ranks or spec.ranks))
    check_format(spec.quantize, report)
    try:
        graph = quantise(elaborate(spec, report), spec.quantize)
    except SpecError as error:
        raise with_true_causes(error, spec) from None
    warn_of_latent_caches(graph, spec)
    graph = with_cache_format(graph, spec)
    return Lowered(spec, graph, _plan(graph))
