"""The lines of text around the timeline."""

from collections import Counter

import numpy as np
from rich.text import Text

from mpkspec.errors import format_bytes
from mpkspec.trace.format import Manifest, Op
from mpkspec.trace.ledger.bound import bound
from mpkspec.trace.step import TASK_STATES, State, Step
from mpkspec.trace.views.sentences import microseconds
from mpkspec.tui.look import Palette, plain

_EXPERTS_LISTED = 8
_SOURCES = {"gpu": " GPU-measured ", "cpu": " CPU-measured ", "simulated": " SIMULATED "}


def title_line(manifest: Manifest, *facts: Text) -> Text:
    source = plain(_SOURCES[manifest.measured_on], "bold reverse")
    return Text("  ").join([source, plain(manifest.spec, "bold"), *facts])


def title(step: Step) -> Text:
    timeline, manifest = step.timeline, step.timeline.manifest
    length = "hung" if step.hung else microseconds(step.length_ns)
    if not step.hung and (least := bound(timeline, [step.index])) and least.ns:
        name = "floor" if least.by == "bytes" else "bound"
        length += f" = {step.length_ns / least.ns:.2f} x {name}"
    where = f"{timeline.kind.name} {step.index + 1}/{len(timeline.steps)}"
    holds = timeline.contents[step.index]
    where += f": {holds}" if timeline.kind.rows > 1 else f", token {step.position}"
    ranks = f"{manifest.name_ranks()}: " * (manifest.ranks > 1)
    device = f"{ranks}{manifest.device} {manifest.what_if}"
    return title_line(manifest, plain(where), plain(length, "bold"), plain(device, "dim"))


def _experts(op: Op, chosen: list[int]) -> str:
    verb = "chooses" if not op.runs_an_expert else "shares" if op.has_workers else "runs"
    if op.has_workers and len(chosen) > _EXPERTS_LISTED:
        return f"{verb} {len(chosen)} experts"
    return f"{verb} expert{'s' * (len(chosen) > 1)} {' '.join(map(str, chosen))}"


def _region(step: Step, task: int) -> str:
    timeline = step.timeline
    tasks, op = timeline.tasks, timeline.op_of(task)
    first, last = int(tasks.first[task]), int(tasks.last[task])
    parts = [
        f"{'puts' if r.exchanged else 'writes'} {r.name}"
        + f"[{first * r.columns}:{min(last * r.columns, r.size)}]" * bool(r.columns)
        for r in op.regions
        if r.mode == "write"
    ]
    if put_bytes := timeline.put_bytes[task] * timeline.live_rows(step.index, op):
        parts.append(f"sends {format_bytes(put_bytes)}")
    if (experts := timeline.experts(step.index, op)).size and step.finished[task]:
        parts.insert(0, _experts(op, list(dict.fromkeys(experts.ravel().tolist()))))
    if streamed := timeline.streamed_bytes(step.index, task):
        parts.append(f"streams {format_bytes(streamed)}")
    if op.has_workers and timeline.is_logged and (op.unit_bytes or op.unit_bytes_per_token):
        flops = timeline.steps.flops[step.index, task]
        parts.append(f"{flops / 1e6:,.1f} MFLOP" if streamed else "has no job")
    if task in step.silenced.values():
        parts.append("ENDED WITHOUT SIGNALLING")
    elif not step.hung:
        slack = f"slack {microseconds(step.slack[task])}"
        parts.append("on the critical path" if step.is_critical[task] else slack)
    return ", ".join(parts)


def _times(step: Step, task: int) -> str:
    if not step.finished[task]:
        return "never ended; the Findings tab explains the hang"
    states = list(State)[:TASK_STATES]
    states.remove(State.HANDOFF if step.is_remote[task] else State.COMMUNICATION)
    spent = ", ".join(f"{state.label} {step.spent[task, state] / 1e3:.1f}" for state in states)
    return f"{step.ready[task] / 1e3:,.1f} to {microseconds(step.ended[task])}; {spent}"


def _awaited(step: Step, task: int) -> str:
    if not step.has_producer[task]:
        return "only the step before" + ", on every rank" * bool(step.is_remote[task])
    events = step.timeline.events
    event = events.wait[task]
    role = "silent" if task in step.silenced else "last"
    blamed = step.timeline.describe(step.blamed[task])
    return f"{blamed}, {role} of {events.count[event]} for event {event}"


def _awaiting(step: Step, task: int) -> str:
    waiters = step.waiters(task)
    names = Counter(step.timeline.op_of(waiter).name for waiter in waiters)
    listed = ", ".join(f"{count} {name}" for name, count in names.items()) or "the next step"
    held = int(np.sum(step.held_by_producer[waiters] & (step.blamed[waiters] == task)))
    return f"{listed}; to blame for {held}" if held else listed


def task_details(step: Step, task: int, palette: Palette) -> Text:
    timeline = step.timeline
    facts = {
        "does": _region(step, task),
        "runs": _times(step, task),
        "needs": _awaited(step, task),
        "feeds": _awaiting(step, task),
    }
    name = plain(timeline.describe(task), f"bold {palette.op(timeline.colour[task])}")
    lines = [name + plain(f" task {task}", f"not bold {palette.muted}")]
    lines += [
        plain(f"{label:<6}", palette.muted) + plain(fact, palette.ink)
        for label, fact in facts.items()
    ]
    return Text("\n").join(lines)
