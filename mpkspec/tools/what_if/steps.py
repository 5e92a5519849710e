"""Says what a simulated step holds, and makes its schedule: a trace that lacks only the times."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mpkspec.device.describe import describe_kernel
from mpkspec.emit.source import emit_source
from mpkspec.errors import InputError
from mpkspec.ir.bucket import DECODE, MOST_ROWS, ROUNDS, choose_bucket
from mpkspec.ir.layout import MAX_SEQUENCES
from mpkspec.ir.program import Plan
from mpkspec.ir.values import Array
from mpkspec.lower.pipeline import Lowered
from mpkspec.lower.schedule.defaults import most_thin_rows
from mpkspec.trace.format import Timeline, Trace
from mpkspec.trace.log import OUTPUTS, POSITION, ROWS
from mpkspec.trace.profile import Profile
from mpkspec.trace.record import Clock, Recorder
from mpkspec.trace.work.accounting import route_of


class Batch(NamedTuple):
    """What a step runs."""

    chunks: Array  # [sequences, 4], as in a trace's log
    is_round: bool = False
    experts: Array | None = None  # [rows, choices], if they were recorded

    @staticmethod
    def of(timeline: Timeline, step: int) -> "Batch":
        """A logged step."""
        steps = timeline.steps
        experts = steps.experts[step, : steps.rows[step]] if steps.experts.size else None
        chunks = timeline.log.chunks_of(timeline.entries[step])
        return Batch(chunks, timeline.kind.name in ROUNDS, experts)

    @staticmethod
    def decoding(sequences: int, context: int) -> "Batch":
        chunks = [(request, context, 1, 1) for request in range(sequences)]
        return Batch(np.array(chunks, np.int64).reshape(-1, 4))

    @property
    def rows(self) -> int:
        return int(self.chunks[:, ROWS].sum())

    @property
    def drafts(self) -> int:
        return int(self.chunks[:, ROWS].max()) - 1 if self.is_round else 0

    def with_drafts(self, most: int) -> "Batch":
        """A round with all the drafts that fit, or else a plain step. A prompt's is unchanged."""
        if not self.is_round and (self.chunks[:, [ROWS, OUTPUTS]] != 1).any():
            return self
        drafts = max(0, min(most, max(ROUNDS.values()) // len(self.chunks) - 1))
        chunks = self.chunks.copy()
        chunks[:, [ROWS, OUTPUTS]] = 1 + drafts
        return Batch(chunks, drafts > 0)


def _prefill(prompt_tokens: int, beside: Batch) -> list[Batch]:
    """The steps in which a prompt fills the rows that some decoding sequences leave."""
    request, room, batches = len(beside.chunks), MOST_ROWS - beside.rows, []
    for step, position in enumerate(range(0, prompt_tokens, room)):
        rows, others = min(room, prompt_tokens - position), beside.chunks.copy()
        others[:, POSITION] += step
        piece = request, position, rows, position + rows == prompt_tokens
        batches.append(Batch(np.vstack([others, piece])))
    return batches


def most_drafts(lowered: Lowered) -> int:
    return lowered.drafter.tokens if lowered.drafter else 0


def batches_for(
    lowered: Lowered, sequences: int | None, context: int, prompt_tokens: int | None
) -> list[Batch]:
    """A prompt's steps, with so many sequences decoding beside it; or else one step of theirs."""
    if (sequences or 0) > (most := MAX_SEQUENCES - bool(prompt_tokens)):
        raise InputError(f"a step holds at most {most} decoding sequences, not {sequences:,}")
    if prompt_tokens:
        return _prefill(prompt_tokens, Batch.decoding(sequences or 0, context))
    return [Batch.decoding(sequences or 1, context).with_drafts(most_drafts(lowered))]


def _experts(plan: Plan, batch: Batch) -> Array:
    """Those recorded, if this plan could have chosen them; or else a uniform choice."""
    if batch.rows == 1 and not any(op.core.rows.table for op in plan.ops):
        return np.zeros((1, 0), np.int64)  # one row takes as long with any
    chosen, random = np.zeros((batch.rows, plan.choices), np.int64), np.random.default_rng(0)
    recorded = batch.experts
    if recorded is not None and recorded.shape != chosen.shape:
        recorded = None
    for rows in dict.fromkeys(op.core.rows for op in plan.ops):
        if route := route_of(plan, rows):
            own = slice(plan.choice_starts[route], plan.choice_starts[route] + rows.top)
            if recorded is not None and recorded[:, own].max() < rows.experts:
                chosen[:, own] = recorded[:, own]
            else:
                chosen[:, own] = random.random((batch.rows, rows.experts)).argsort()[:, : rows.top]
    return chosen


def schedule(
    lowered: Lowered, profile: Profile, sms: int, batches: Sequence[Batch], shared_gpu: bool
) -> Trace:
    """With a step for each batch, and only the buckets that run them."""
    if not lowered.drafter and any(batch.is_round for batch in batches):
        raise InputError("these steps are rounds, and that needs a drafter")
    buckets = {bucket.name: bucket for bucket in lowered.buckets(sms)}
    chosen = [
        choose_bucket(
            buckets,
            batch.rows,
            int(batch.chunks[0, POSITION]),
            is_round=batch.is_round,
            most_thin_rows=most_thin_rows(lowered.plan),
            has_draft_model=lowered.has_draft_model,
        )
        for batch in batches
    ]
    for_floors = [] if chosen[0].rows == 1 else [buckets[DECODE]]  # a recorder begins with one row
    programs = {bucket: lowered.program(bucket) for bucket in dict.fromkeys(for_floors + chosen)}
    kernels = {
        b: describe_kernel(own, emit_source(own, profile.gpu)) for b, own in programs.items()
    }
    clock = Clock("simulated", profile.device, 0, profile.bytes_a_second, shared_gpu)
    recorder = Recorder(lowered.with_drafters_sources, list(kernels.values()), clock)
    for bucket, batch in zip(chosen, batches, strict=True):
        program = kernels[bucket].program
        recorder.count_step(bucket.name, batch.chunks)
        untimed = np.zeros((1, len(program.tasks), 4), np.int64)
        recorder.add(bucket.name, untimed, _experts(program.plan, batch)[None])
    trace = recorder.finish()
    used = tuple(timeline for timeline in trace.timelines if len(timeline.steps))
    manifest = trace.manifest.model_copy(update={"kinds": tuple(own.kind for own in used)})
    return Trace(manifest, tuple(replace(t, manifest=manifest.seen_from(t.kind)) for t in used))
