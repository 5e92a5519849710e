"""What to try against each cause, in the spec's terms."""

from collections.abc import Iterator
from typing import NamedTuple

from mpkspec.ir.bucket import DECODE, MOST_ROWS, ROUNDS
from mpkspec.ir.layout import MAX_SEQUENCES
from mpkspec.schema.overrides import overriding_kv_cache
from mpkspec.schema.tuning import Tuning
from mpkspec.trace.format import Op, Timeline
from mpkspec.trace.ledger.bound import mean_bound
from mpkspec.trace.ledger.causes import Cause, Entry
from mpkspec.trace.totals import Totals

_RING_TILES = Tuning().ring_tiles
_TILES_IN_FLIGHT = 4  # the most that a model gets by default
_MOST_ATTENTION_PARTS = 8
_NEAR_THE_FLOOR = 1.25
_SHORT_CONTEXT = 1024
_MOST_DRAFTING_SEQUENCES = 8
_LARGE_SHARE = 0.25  # of the floor
_UNEVEN_SHARE = 0.1  # SMs left idle by a matmul's last blocks, as a share of all its blocks

_QUICKER_FORMATS = {"mxfp4": "int4", "nvfp4": "int4", "lossless": "fp8"}

_TUNE = "`mpkspec tune`, which searches the `schedule:` keys"
_DRAFTER = "a drafter (`draft:`)"


class Advice(NamedTuple):
    text: str
    what_if: str | None = None  # the same change, for the simulator


IF_NO_GAIN = f"Try {_TUNE} on the GPU itself."  # in place of a change that the simulator rejects


def _schedule(key: str, value: object, reason: str) -> Advice:
    return Advice(f"Try `schedule: {{{key}: {value}}}`, {reason}.", f"{key}={value}")


def _spec_has(timeline: Timeline, key: str) -> bool:
    """Whether the key is in the spec's files, or in the what-if that it was simulated with."""
    lines = (line for source in timeline.manifest.sources for line in source.text.splitlines())
    in_a_file = any(f"{key}:" in line.partition("#")[0] for line in lines)
    return in_a_file or f"{key}=" in timeline.manifest.what_if


def _was_set(timeline: Timeline, key: str) -> bool:
    """Whether a `schedule:` key is not at its default. For older traces, whether it is given."""
    if schedule := timeline.kind.schedule:
        return bool(schedule.get(key) != getattr(Tuning(), key))
    return _spec_has(timeline, key)


def _could_draft(totals: Totals) -> bool:
    """Whether plain steps decode so few rows that drafts would fit beside them."""
    timeline, held = totals.timeline, totals.contents
    is_plain = timeline.kind.name not in ROUNDS and timeline.manifest.ranks == 1
    return is_plain and not held.prompts and held.decoding <= _MOST_DRAFTING_SEQUENCES


def _poor_setting(timeline: Timeline, cause: Cause) -> Advice | None:
    """A key of the schedule that makes this cause worse than it need be."""
    kind = timeline.kind
    if kind.rows == 1 and cause == Cause.HANDOFFS and not kind.polls:
        return _schedule("handoff", "data", "so that tasks poll their inputs and not a counter")
    starves = cause in (Cause.LATENCY, Cause.UNEXPLAINED)
    if kind.rows == 1 and starves and kind.tiles_in_flight < _TILES_IN_FLIGHT:
        return _schedule("tiles_in_flight", _TILES_IN_FLIGHT, "so that SMs ask for more at once")
    if kind.ring_slots < _RING_TILES - 2 and _was_set(timeline, "ring_tiles"):
        return _schedule("ring_tiles", _RING_TILES, "so that loading hides longer stalls")
    return None


def _has_short_contexts(totals: Totals) -> bool:
    held = totals.contents
    return totals.context + held.prompt_rows < _SHORT_CONTEXT * (held.prompts + held.decoding)


def _for_the_context(totals: Totals, if_short: str) -> Advice:
    if _has_short_contexts(totals):
        return Advice(f"At so short a context, most of its time is fixed. Try {if_short}.")
    return Advice("In a new model, try a `window` on that step, or fewer KV heads.")


def _for_attention(totals: Totals, op: Op) -> Advice:
    timeline = totals.timeline
    parts = min(_MOST_ATTENTION_PARTS, timeline.tasks.rank_sms * op.splits // op.units)
    if timeline.kind.name == DECODE and _was_set(timeline, "long_from"):
        context = max(1, int(timeline.steps.position[list(totals.steps)].min()))
        return _schedule("long_from", context, "so that all the SMs share this context")
    is_by_default = timeline.kind.schedule and not _was_set(timeline, "attention_parts")
    could_split = timeline.kind.name == DECODE and op.core != "merge" and parts > op.splits
    if could_split and not (is_by_default and _has_short_contexts(totals)):
        return _schedule("attention_parts", parts, "so that more SMs share each head")
    return _for_the_context(totals, _TUNE)


def _has_spare_rows(totals: Totals) -> bool:
    held = totals.contents
    return held.prompt_rows + held.decoding < MOST_ROWS / 2 and held.decoding < MAX_SEQUENCES


def _for_hand_offs(totals: Totals) -> Advice:
    if not _has_spare_rows(totals):
        return Advice("In a new model, try a parallel residual, which has fewer.")
    first = "`mpkspec tune`" if totals.timeline.kind.rows == 1 else "a larger `--batch`"
    drafter = f", or {_DRAFTER} to share them among tokens" * _could_draft(totals)
    return Advice(f"Try {first}{drafter}. In a new model, a parallel residual has fewer.")


def _for_a_format(op: Op) -> Advice:
    if quicker := _QUICKER_FORMATS.get(op.format or ""):
        text = f"Try `quantize: {{format: {quicker}}}`, which is quicker to decode."
        return Advice(text, f"quantize={quicker}")
    return Advice(f"Try {_DRAFTER}, so that several tokens share that work.")


def _for_many_rows(totals: Totals, entry: Entry) -> Advice:
    op, line = entry.op, totals.timeline.manifest.cite(entry.op.place)
    if entry.cause != Cause.COMPUTE and _has_spare_rows(totals) and op.core != "sort":
        return Advice("Try more rows in a step, with a larger `--batch` or more prompts at once.")
    if op.core == "attention":
        return _for_the_context(totals, "a larger `--batch`")
    if op.core == "matmul":
        return Advice(
            f"Try `parallel:` to divide it, or in a new model a smaller `size` at {line}."
        )
    if op.core == "recurrence":
        return Advice(f"In a new model, try fewer or smaller heads at {line}, for a smaller state.")
    if op.core == "sort" or op.name in ("dispatch", "combine"):
        return Advice("Its time follows the rows' choices. In a new model, try a lower `top`.")
    return Advice(f"It is a pass of its own over all rows. In a new model, try without {line}.")


def _for_one_row(totals: Totals, entry: Entry) -> Advice:
    timeline, op = totals.timeline, entry.op
    line, sms = timeline.manifest.cite(op.place), timeline.tasks.rank_sms
    if op.core in ("attention", "split_attention", "merge"):
        return _for_attention(totals, op)
    if op.core != "matmul":
        return Advice(f"Try rewriting the step at {line} to fuse, as `mpkspec check` explains.")
    if entry.cause != Cause.COMPUTE and -op.units % sms > _UNEVEN_SHARE * op.units:
        blocks = f"its {op.units:,} blocks do not divide evenly over {sms} SMs"
        return Advice(f"Try {_TUNE}. In a new model try another `size` at {line}, as {blocks}.")
    return Advice(f"Try {_TUNE}.")


_FIXED = {
    Cause.SLOW_TASK: "Try another trace. If the same task is slow, look at its data and its CUDA, "
    "which `y` shows in the viewer; if only the same SM, at what else uses the GPU.",
    Cause.COMMUNICATION: "Try fewer ranks in `parallel:`, if the model fits.",
    Cause.UNCHOSEN_EXPERT: "In a new model, try a `route` that reads an earlier value, such as "
    "the layer's input, or a shared expert, which loads while the others are chosen.",
    Cause.PADDING: "Try a `--batch` that is a multiple of 8, and sizes that are multiples of 64.",
    Cause.REREADS: "Each group of rows reads the weights again, and each tile of columns the "
    "input. Try `parallel:` to divide that step, or in a new model a smaller `size`.",
    Cause.SAMPLING: "Try without top-k, top-p, penalties or a grammar, whose mask the GPU "
    "may wait for.",
    Cause.HOST: "Try a host that is less busy, or fewer requests that arrive and end each step.",
    Cause.UNEXPLAINED: "Try another trace with nothing else on the GPU, and check its power limit.",
}
_IF_SIMULATED = {
    Cause.SAMPLING: "It is already greedy. In a new model, try a smaller vocabulary.",
    Cause.UNEXPLAINED: "Try `mpkspec run --trace` on a GPU, as this may be the simulator's error.",
}


def advice(totals: Totals, entry: Entry) -> Advice:
    timeline, cause = totals.timeline, entry.cause
    may_be_the_schedule = cause not in (Cause.SLOW_TASK, Cause.COMMUNICATION, Cause.HOST)
    if may_be_the_schedule and (setting := _poor_setting(timeline, cause)):
        return setting
    if cause == Cause.HANDOFFS:
        return _for_hand_offs(totals)
    if cause == Cause.FORMAT:
        return _for_a_format(entry.op)
    if cause in _IF_SIMULATED and timeline.manifest.measured_on == "simulated":
        return Advice(_IF_SIMULATED[cause])
    if cause in _FIXED:
        return Advice(_FIXED[cause])
    return (_for_one_row if timeline.kind.rows == 1 else _for_many_rows)(totals, entry)


def _smaller_formats(totals: Totals) -> Iterator[str]:
    """For the weights and the KV cache, where either is in bf16 and a large part of the floor."""
    timeline, manifest = totals.timeline, totals.timeline.manifest
    least_bytes = _LARGE_SHARE * sum(fold.bytes for fold in totals.folds)

    def is_large(*cores: str) -> bool:
        return sum(fold.bytes for fold in totals.folds if fold.ops[0].core in cores) > least_bytes

    is_quantised = _spec_has(timeline, "quantize") or any(op.format for op in manifest.ops)
    if is_large("matmul") and not is_quantised:
        yield "`quantize: {format: fp8}`"
    has_fp8_cache = _spec_has(timeline, "kv_cache") or overriding_kv_cache(manifest.overrides)
    if is_large("attention", "split_attention") and not has_fp8_cache:
        yield "`kv_cache: fp8`"


def advice_on_the_floor(totals: Totals) -> Advice | None:
    """How to lower the floor, for a step that is close to it."""
    bound = mean_bound(totals)
    if not bound or totals.step_ns > _NEAR_THE_FLOOR * bound.floor_ns:
        return None
    remedies = []
    if formats := " or ".join(_smaller_formats(totals)):
        remedies.append(f"To lower it, try {formats}.")
    if _could_draft(totals):
        remedies.append(f"To get several tokens from each read, try {_DRAFTER}.")
    share = f"The floor itself is {bound.floor_ns / totals.step_ns:.0%} of the step."
    return Advice(" ".join([share, *remedies])) if remedies else None
