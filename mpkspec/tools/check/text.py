"""The facts of `check`, as lines for a person."""

import json
from collections.abc import Iterator
from typing import Any

from mpkspec.errors import format_bytes


def _parallel_lines(facts: dict[str, Any]) -> Iterator[str]:
    own = facts["parallel"]
    weights, cached = facts["device_weight_bytes"], facts["device_bytes_per_cached_token"]
    yield (
        f"\nEach of {facts['ranks']} ranks runs that step, with {format_bytes(weights)} of weights "
        f"and {format_bytes(cached)} for each cached token.\nIt puts "
        f"{format_bytes(own['bytes_put_per_token'])} a token to its peers, "
        f"in {own['exchanges']:,} exchanges."
    )
    yield from ("  {count:>4} x {weight}: {held}".format_map(held) for held in own["weights"])


def _quantised_lines(facts: dict[str, Any]) -> Iterator[str]:
    counts = "{matrices:,} matrices, {parameters:,} parameters".format_map(facts)
    yield f"\nQuantised to {facts['format'].upper()}: {counts}"
    yield from (f"  {count:>4} x {name}" for name, count in facts["quantized"].items())
    for held in facts["held_in_bfloat16"]:
        yield "  {weight} is dequantised at load and held in bfloat16: {reason}".format_map(held)
    yield "\nNot quantised"
    yield from (f"  {count:>4} x {name}" for name, count in facts["not_quantized"].items())


def _fusion_lines(facts: dict[str, Any]) -> Iterator[str]:
    yield "\nFused"
    width = max(len(op["op"]) for op in facts["fused"])
    for op in facts["fused"]:
        yield f"  {op['count']:>4} x {op['op']:<{width}}  {', '.join(op['steps'])}"
    yield "\nNot fused, so handed from SM to SM through memory"
    for edge in facts["not_fused"]:
        yield "  {cost_us:>7,.1f} µs {count:>4} x {value} into {reader}: {reason}".format_map(edge)
    total_us = sum(edge["cost_us"] for edge in facts["not_fused"])
    yield (
        f"  On an H100 these wait an estimated {total_us:,.0f} µs a token, and reading the weights "
        f"takes {facts['floor_us']:,.0f} µs.\n  The two overlap; `mpkspec simulate` says how far."
    )


def _resolved_lines(facts: dict[str, Any]) -> Iterator[str]:
    for section in ("params", "schedule"):
        yield f"\n{section.title()}"
        for name, value in facts[section].items():
            yield f"  {name}: {json.dumps(value, ensure_ascii=False)}"
    yield "\nBranches" if facts["branches"] else "\nBranches: none"
    for branch in facts["branches"]:
        yield "  {at}  {condition}: held {times_true}, failed {times_false}".format_map(branch)
    yield "\nTensors"
    yield from (f"  {name} {shape}" for name, shape in facts["tensors"].items())
    yield from (f"  {name} is {target}" for name, target in facts["ties"].items())


def check_lines(facts: dict[str, Any]) -> Iterator[str]:
    read = format_bytes(facts["bytes_per_token"] - facts["state_bytes_per_token"])
    cached = format_bytes(facts["bytes_per_cached_token"])
    yield f"{facts['spec']} is valid"
    yield f"  checkpoint       {facts['checkpoint'] or 'none, so random weights'}"
    yield f"  parameters       {facts['parameters']:,}"
    yield f"  bytes per token  {read} of weights, and {cached} for each cached token"
    if facts["state_bytes_per_token"]:
        moved, held = (
            format_bytes(facts[k]) for k in ("state_bytes_per_token", "device_state_bytes")
        )
        yield f"  recurrent state  {held} for each sequence; a token reads and writes {moved}"
    yield (
        f"  decode step      {facts['ops']:,} ops, {facts['tasks']:,} tasks and "
        f"{facts['events']:,} events on {facts['sms']} SMs"
    )
    if draft := facts["draft"]:
        size = format_bytes(draft["bytes_per_round"])
        line = "{name}, with {parameters:,} parameters; a round of {tokens} drafts".format_map(
            draft
        )
        yield f"  drafter          {line} reads {size}"
    if facts["parallel"]:
        yield from _parallel_lines(facts)
    if facts["quantize"]:
        yield from _quantised_lines(facts["quantize"])
    yield from _fusion_lines(facts)
    yield from (f"\nNote: {note}" for note in facts["notes"])
    if facts["unused"]:
        yield f"\nDropped, as nothing reads them: {', '.join(facts['unused'])}"
    if "params" in facts:
        yield from _resolved_lines(facts)
