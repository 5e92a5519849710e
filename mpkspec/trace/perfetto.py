"""Writes Chrome's JSON trace format, which ui.perfetto.dev opens."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mpkspec.files import write_file
from mpkspec.trace.format import Timeline
from mpkspec.trace.step import State, Step

_MOST_TASKS = 50_000  # unless one step has more; each makes up to six events

Event = dict[str, Any]


def _names(timeline: Timeline) -> Iterator[Event]:
    manifest = timeline.manifest
    title = f"{manifest.spec} {timeline.kind.name}, {manifest.provenance}"
    yield {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": title}}
    for sm in range(timeline.kind.sms):
        # Thread 0 would be taken for the kernel's idle thread.
        yield {
            "ph": "M",
            "name": "thread_name",
            "pid": 1,
            "tid": sm + 1,
            "args": {"name": f"SM {sm:03}"},
        }


def _events(step: Step) -> Iterator[Event]:
    timeline, manifest = step.timeline, step.timeline.manifest
    sms, bounds = timeline.tasks.sm.tolist(), (step.bounds + step.start_ns).tolist()

    def at(task: int, ns: int, **fields: Any) -> Event:
        return {"pid": 1, "tid": sms[task] + 1, "ts": ns / 1e3, **fields}

    for task, (free, runnable, ready, starving, ended) in enumerate(bounds):
        op, blamed = timeline.op_of(task), int(step.blamed[task])
        if runnable > free:
            culprit = {"blamed": timeline.describe(blamed)}
            yield at(
                task,
                free,
                ph="X",
                cat="stall",
                name=State.WAITING.label,
                dur=(runnable - free) / 1e3,
                args=culprit,
            )
        if ready > runnable:
            yield at(
                task,
                runnable,
                ph="X",
                cat="stall",
                name=State.HANDOFF.label,
                dur=(ready - runnable) / 1e3,
            )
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
        if (experts := timeline.experts(step.index, op)).size:
            facts["experts"] = experts.tolist()
        yield at(
            task, ready, ph="X", cat="task", name=op.name, dur=(ended - ready) / 1e3, args=facts
        )
        if runnable > free:  # each end of a flow binds to the slice that encloses it
            flow = {"cat": "blame", "name": "blamed", "id": step.index * len(bounds) + task}
            yield at(blamed, sum(bounds[blamed][State.WORKING :: 2]) // 2, ph="s", **flow)
            yield at(task, (ready + ended) // 2, ph="f", bp="e", **flow)


def write_perfetto(timeline: Timeline, steps: Sequence[int] | None, path: Path) -> int:
    """By default the latest steps that keep the file small. Returns how many were written."""
    steps = steps or range(len(timeline.steps))[-max(1, _MOST_TASKS // len(timeline.tasks)) :]
    events = [*_names(timeline), *(event for i in steps for event in _events(Step(timeline, i)))]
    write_file(
        path, json.dumps({"displayTimeUnit": "ns", "traceEvents": events}, separators=(",", ":"))
    )
    return len(steps)
