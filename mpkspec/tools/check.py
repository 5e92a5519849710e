"""What the compiler made of a spec."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from mpkspec.errors import format_bytes
from mpkspec.ir.cost import floor_bytes
from mpkspec.ir.gpu import H100
from mpkspec.ir.layout import PAGE_TOKENS
from mpkspec.ir.values import Value
from mpkspec.lower.pipeline import Lowered, step_kinds


def _step(value: Value) -> str:
    return f"{value.name} ({value.origin})"


def _resolved(lowered: Lowered) -> dict[str, Any]:
    graph = lowered.graph
    return {
        "params": lowered.spec.values,
        "branches": [
            {"at": str(span), "condition": span.text, "held": held, "failed": failed}
            for span, (held, failed) in graph.branches.items()
        ],
        "tensors": {name: list(tensor.shape) for name, tensor in graph.tensors.items()},
        "ties": dict(graph.ties),
    }


def check(lowered: Lowered, resolved: bool) -> dict[str, Any]:
    """Layers that come out alike are counted, not listed."""
    plan, used = lowered.plan, lowered.plan.graph.source
    decode, *_ = [lowered.program(kind) for kind in step_kinds(H100.sms)]
    fused = Counter((op.name, op.core.name, tuple(map(_step, op.members))) for op in plan.ops)
    refused = Counter((_step(r.value), _step(r.reader), r.reason) for r in plan.graph.refusals)
    unused = (value for value in lowered.graph.definitions if value not in lowered.used.definitions)
    checkpoint = lowered.spec.checkpoint
    return {
        "spec": lowered.spec.name,
        "checkpoint": checkpoint and str(checkpoint),
        "parameters": lowered.graph.parameters,
        "bytes_per_token": int(floor_bytes(used, 0)),
        "bytes_per_cached_token": int(floor_bytes(used, 1) - floor_bytes(used, 0)),
        "device_weight_bytes": plan.weight_bytes,
        "device_bytes_per_cached_token": plan.page_bytes // PAGE_TOKENS,
        "sms": H100.sms,
        "ops": len(plan.ops),
        "tasks": len(decode.tasks),
        "events": len(decode.events.count),
        "fused": [
            {"op": name, "core": core, "steps": list(steps), "count": count}
            for (name, core, steps), count in fused.items()
        ],
        "not_fused": [
            {"value": value, "reader": reader, "reason": reason, "count": count}
            for (value, reader, reason), count in refused.items()
        ],
        "unused": list(dict.fromkeys(map(_step, unused))),
        **(_resolved(lowered) if resolved else {}),
    }


def _resolved_lines(facts: dict[str, Any]) -> Iterator[str]:
    yield "\nParams"
    yield from (
        f"  {name}: {json.dumps(value, ensure_ascii=False)}"
        for name, value in facts["params"].items()
    )
    yield "\nBranches" if facts["branches"] else "\nBranches: none"
    for branch in facts["branches"]:
        yield "  {at}  {condition}: held {held}, failed {failed}".format_map(branch)
    yield "\nTensors"
    yield from (f"  {name} {shape}" for name, shape in facts["tensors"].items())
    yield from (f"  {name} is {target}" for name, target in facts["ties"].items())


def check_lines(facts: dict[str, Any]) -> Iterator[str]:
    read, cached = (
        format_bytes(facts[key]) for key in ("bytes_per_token", "bytes_per_cached_token")
    )
    yield f"{facts['spec']} is valid"
    yield f"  checkpoint       {facts['checkpoint'] or 'none, so random weights'}"
    yield f"  parameters       {facts['parameters']:,}"
    yield f"  bytes per token  {read} of weights, and {cached} for each cached token"
    yield (
        f"  decode step      {facts['ops']:,} ops, {facts['tasks']:,} tasks and "
        f"{facts['events']:,} events on {facts['sms']} SMs"
    )
    yield "\nFused"
    width = max(len(op["op"]) for op in facts["fused"])
    for op in facts["fused"]:
        yield f"  {op['count']:>4} x {op['op']:<{width}}  {', '.join(op['steps'])}"
    yield "\nNot fused, so handed from SM to SM through memory"
    for edge in facts["not_fused"]:
        yield f"  {edge['count']:>4} x {edge['value']} into {edge['reader']}: {edge['reason']}"
    if facts["unused"]:
        yield f"\nDropped, as nothing reads them: {', '.join(facts['unused'])}"
    if "params" in facts:
        yield from _resolved_lines(facts)
