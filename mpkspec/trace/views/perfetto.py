"""Writes Chrome's JSON trace format, which ui.perfetto.dev opens."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mpkspec.files import write_file
from mpkspec.trace.format import Timeline
from mpkspec.trace.step import State, Step

_MOST_TASKS = 50_000  # unless one step has more; each makes up to six events

Event = dict[str, Any]


def _names(timeline: Timeline) -> Iterator[Event]:
    manifest = timeline.manifest
    title = f"{manifest.spec} {timeline.kind.name}, {manifest.provenance}"
    for rank in range(manifest.ranks):
        name = f"{manifest.rank_noun} {rank}: {title}" if manifest.ranks > 1 else title
        yield {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": name}}
        for sm in range(timeline.tasks.rank_sms):
            # Thread 0 would be taken for the kernel's idle thread.
            track = {"pid": rank + 1, "tid": rank * timeline.tasks.rank_sms + sm + 1}
            yield {"ph": "M", "name": "thread_name", **track, "args": {"name": f"SM {sm:03}"}}


def _events(step: Step) -> Iterator[Event]:
    timeline, manifest = step.timeline, step.timeline.manifest
    sms, bounds = timeline.tasks.sm.tolist(), (step.bounds + step.start_ns).tolist()
    rank_sms, end_ns = timeline.tasks.rank_sms, step.start_ns + step.length_ns
    has_many_rows, holds = timeline.kind.rows > 1, str(timeline.contents[step.index])
    experts = [timeline.experts(step.index, op) for op in manifest.ops]
    experts = [
        np.unique(e) if op.has_workers else e for op, e in zip(manifest.ops, experts, strict=True)
    ]

    def on(sm: int, ns: int, **fields: Any) -> Event:
        return {"pid": sm // rank_sms + 1, "tid": sm + 1, "ts": ns / 1e3, **fields}

    def at(task: int, ns: int, **fields: Any) -> Event:
        return on(sms[task], ns, **fields)

    def stall(sm: int, state: State, start_ns: int, end_ns: int) -> Event:
        return on(
            sm, start_ns, ph="X", cat="stall", name=state.label, dur=(end_ns - start_ns) / 1e3
        )

    for sm, barrier_ns in enumerate(step.barrier_ns.repeat(rank_sms).tolist()):
        if barrier_ns:
            yield stall(sm, State.COMMUNICATION, end_ns - barrier_ns, end_ns)
    for task, own in enumerate(bounds):
        op, blamed = timeline.op_of(task), int(step.blamed[task])
        free, _, _, ready, starving, ended = own
        for state in (State.WAITING, State.COMMUNICATION, State.HANDOFF):
            if own[state + 1] > own[state]:
                event = stall(sms[task], state, own[state], own[state + 1])
                if state != State.HANDOFF and step.has_producer[task]:
                    event["args"] = {"blamed": timeline.describe(blamed)}
                yield event
        if not step.finished[task]:
            continue
        facts = {
            "task": timeline.describe(task),
            "position": step.position,
            "line": manifest.line_text(op.place),
            "starved_us": (ended - starving) / 1e3,
            "slack_us": int(step.slack[task]) / 1e3,
            "critical": bool(step.is_critical[task]),
        }
        if op.put_bytes:
            facts["put_bytes"] = round(
                timeline.put_bytes[task] * timeline.live_rows(step.index, op)
            )
        if has_many_rows:
            facts["step_holds"] = holds
        if timeline.is_logged and (flops := int(timeline.steps.flops[step.index, task])):
            facts |= {"streamed_bytes": timeline.streamed_bytes(step.index, task), "flops": flops}
        if (chosen := experts[timeline.tasks.op[task]]).size and op.has_workers:
            facts["distinct_experts"] = len(chosen)
        elif chosen.size:
            facts["experts"] = chosen.tolist()
        yield at(
            task, ready, ph="X", cat="task", name=op.name, dur=(ended - ready) / 1e3, args=facts
        )
        if step.runnable[task] + step.start_ns > free:
            # Each end of a flow binds to the slice that encloses it.
            flow = {"cat": "blame", "name": "blamed", "id": step.index * len(bounds) + task}
            yield at(blamed, sum(bounds[blamed][State.WORKING :: 2]) // 2, ph="s", **flow)
            yield at(task, (ready + ended) // 2, ph="f", bp="e", **flow)


def write_perfetto(timeline: Timeline, steps: Sequence[int] | None, path: Path) -> int:
    """By default the latest steps that keep the file small. Returns how many were written."""
    steps = steps or timeline.shown[-max(1, _MOST_TASKS // len(timeline.tasks)) :]
    events = [*_names(timeline), *(event for i in steps for event in _events(Step(timeline, i)))]
    write_file(
        path, json.dumps({"displayTimeUnit": "ns", "traceEvents": events}, separators=(",", ":"))
    )
    return len(steps)
