"""What the compiler made of a spec, as the facts that `check --json` prints."""

from collections import Counter, defaultdict
from typing import Any

from mpkspec.checkpoint.matching.similar_names import pattern_of
from mpkspec.ir.cost import fixed_state_bytes, floor_bytes
from mpkspec.ir.formats import BF16
from mpkspec.ir.gpu import H100
from mpkspec.ir.layout import PAGE_TOKENS
from mpkspec.ir.program import Plan, Refusal
from mpkspec.ir.values import PerHead, Shard, Tensor, Value
from mpkspec.lower.pipeline import Lowered
from mpkspec.trace.profile import DEFAULT, Profile, load_profile


def _step(value: Value) -> str:
    return f"{value.name} ({value.origin})"


def _not_fused(plan: Plan, profile: Profile, polls: bool) -> list[dict[str, Any]]:
    """The values that did not fuse, each with its estimated cost from the profile's times.

    A value that is ready a wave early adds nothing. Those that reach a wave together share its
    hand-off, and the time of any task that runs only because it did not fuse.
    """
    op_of = {op.members[-1]: op for op in plan.ops}
    awaited: dict[int, list[Refusal]] = defaultdict(list)
    for refusal in plan.graph.refusals:
        if (wave := op_of[refusal.reader].wave) == op_of[refusal.value].wave + 1:
            awaited[wave].append(refusal)
    cost_ns: dict[Refusal, float] = {}
    handoff_ns = profile.idle_handoff_ns(polls)
    for refusals in awaited.values():
        cores = [op_of[refusal.value].core for refusal in refusals]
        is_extra = not any(core.stream for core in cores)
        task_ns = max(profile.cores[core.name].task_ns for core in cores) if is_extra else 0
        cost_ns |= dict.fromkeys(refusals, (handoff_ns + task_ns) / len(refusals))
    alike: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for r in plan.graph.refusals:
        alike[_step(r.value), _step(r.reader), r.reason].append(cost_ns.get(r, 0) / 1e3)
    return [
        {"value": value, "reader": reader, "reason": why, "count": len(us), "cost_us": sum(us)}
        for (value, reader, why), us in alike.items()
    ]


def _kinds(tensors: list[Tensor]) -> dict[str, int]:
    """How many there are of each name, whatever its layer and expert."""
    return dict(Counter(pattern_of(tensor.name) for tensor in tensors))


def _quantised(lowered: Lowered) -> dict[str, Any] | None:
    if lowered.spec.quantize is None:
        return None
    matrices = [tensor for tensor in lowered.graph.tensors.values() if len(tensor.shape) == 2]
    quantised = [tensor for tensor in matrices if tensor.format is not BF16]
    widened = {
        (pattern_of(stored.name), pack.why_dequantised): None
        for pack in lowered.plan.weight_offsets
        if pack.why_dequantised
        for pane in pack.tensors
        for stored in pane.stored
        if stored.format is not BF16
    }
    return {
        "format": lowered.spec.quantize.plain()["format"],
        "matrices": len(quantised),
        "parameters": sum(tensor.elements for tensor in quantised),
        "quantized": _kinds(quantised),
        "not_quantized": _kinds([tensor for tensor in matrices if tensor.format is BF16]),
        "held_in_bfloat16": [{"weight": name, "reason": why} for name, why in widened],
    }


def _parallel(lowered: Lowered) -> dict[str, Any] | None:
    """How each matrix is held, with layers and experts counted together."""
    if (plan := lowered.plan).ranks == 1:
        return None
    held: Counter[tuple[str, str]] = Counter()
    for pack in (pack for pack in plan.weight_offsets if pack.is_matrix):
        for copy in (copy for pane in pack.tensors for copy in pane.copies):
            how = "whole on every rank"
            if isinstance(copy, Shard):
                how = f"in {copy.pieces} pieces, by {'inputs' if copy.axis else 'outputs'}"
                how = f"in {copy.pieces} pieces, by token" if copy.role == "embedding" else how
            elif isinstance(copy, PerHead) and copy.pieces > 1:
                how = f"in {copy.pieces} pieces, by heads"
            held[pattern_of(copy.name), how] += 1
    sent = [value for value in plan.buffers if value.ranks > 1]
    return {
        "weights": [{"weight": w, "held": how, "count": n} for (w, how), n in held.items()],
        "exchanges": len(sent),
        "bytes_put_per_token": sum(4 * value.size * (plan.ranks - 1) for value in sent),
    }


def _resolved(lowered: Lowered) -> dict[str, Any]:
    graph = lowered.graph
    return {
        "params": lowered.spec.values,
        "schedule": lowered.tuning.model_dump(),
        "branches": [
            {"at": str(span), "condition": span.text, "times_true": held, "times_false": failed}
            for span, (held, failed) in graph.branches.items()
        ],
        "tensors": {name: list(tensor.shape) for name, tensor in graph.tensors.items()},
        "ties": dict(graph.ties),
    }


def _draft(lowered: Lowered) -> dict[str, Any] | None:
    if not (drafter := lowered.drafter):
        return None
    (bucket, *_), model = (b for b in lowered.buckets(H100.sms) if b.verifies), drafter.model
    graphs = lowered.undivided, *lowered.draft_passes()
    return {
        "name": drafter.name,
        "tokens": drafter.tokens,
        "parameters": model.graph.parameters if model else 0,
        "passes": lowered.draft_parts.passes(drafter.tokens) if model else 0,
        "bytes_per_round": int(sum(floor_bytes(graph, 0) for graph in graphs)),
        "ops": len(lowered.program(bucket).plan.ops),
    }


def check_spec(lowered: Lowered, resolved: bool) -> dict[str, Any]:
    """Layers that come out alike are counted, not listed."""
    plan, used = lowered.plan, lowered.undivided
    decode, _ = map(lowered.program, lowered.buckets(H100.sms)[:2])  # so both plans are verified
    fused = Counter((op.name, op.core.name, tuple(map(_step, op.members))) for op in plan.ops)
    profile = load_profile(DEFAULT)
    unused = (value for value in lowered.graph.definitions if value not in lowered.used.definitions)
    checkpoint = lowered.spec.checkpoint
    return {
        "spec": lowered.spec.name,
        "checkpoint": checkpoint and str(checkpoint),
        "parameters": lowered.graph.parameters,
        "bytes_per_token": int(floor_bytes(used, 0)),
        "bytes_per_cached_token": int(floor_bytes(used, 1) - floor_bytes(used, 0)),
        "device_weight_bytes": lowered.whole.weight_bytes,
        "device_bytes_per_cached_token": plan.page_bytes // PAGE_TOKENS * bool(plan.page_windows),
        "state_bytes_per_token": fixed_state_bytes(used),
        "device_state_bytes": plan.fixed_pages * plan.page_bytes,
        "quantize": _quantised(lowered),
        "draft": _draft(lowered),
        "ranks": plan.ranks,
        "parallel": _parallel(lowered),
        "sms": H100.sms,
        "ops": len(decode.plan.ops),
        "tasks": len(decode.tasks),
        "events": len(decode.events.count),
        "fused": [
            {"op": name, "core": core, "steps": list(steps), "count": count}
            for (name, core, steps), count in fused.items()
        ],
        "not_fused": _not_fused(plan, profile, decode.bucket.polls),
        "floor_us": floor_bytes(plan.graph.source, 0) / profile.bytes_a_second * 1e6,
        "notes": list(lowered.graph.context_notes),
        "unused": list(dict.fromkeys(map(_step, unused))),
        **(_resolved(lowered) if resolved else {}),
    }
