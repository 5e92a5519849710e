"""Draws one layer's tasks and events. A rank's tasks with one op, wait and signals share a box."""

import itertools
from collections.abc import Hashable

import graphviz
import numpy as np

from mpkspec.errors import InputError
from mpkspec.ir.program import name_units
from mpkspec.ir.records import STEP_EVENT
from mpkspec.trace.format import Timeline
from mpkspec.trace.step import State, Step
from mpkspec.trace.views import drawing
from mpkspec.trace.views.drawing import CRITICAL, LINK, MUTED, text
from mpkspec.trace.views.sentences import microseconds

_MOST_NODES = 1500
_BOLD = {"color": CRITICAL, "penwidth": "2.2"}


def _bundles(timeline: Timeline, tasks: list[int], step: Step | None) -> list[list[int]]:
    """A task on the critical path stands alone."""
    found: dict[Hashable, list[int]] = {}
    events = timeline.events
    for task in tasks:
        op, rank = timeline.tasks.op[task], timeline.tasks.rank[task]
        key = op, rank, events.wait[task], events.signals(task).tobytes()
        found.setdefault(task if step and step.is_critical[task] else key, []).append(task)
    return list(found.values())


def _add_bundle(
    graph: graphviz.Digraph, timeline: Timeline, bundle: list[int], step: Step | None
) -> None:
    tasks, op = timeline.tasks, timeline.op_of(bundle[0])
    first, last = tasks.first[bundle[0]], tasks.last[bundle[-1]] - 1
    units = name_units(op.unit, first, last)
    several = f"{len(bundle)} tasks" + f" of rank {tasks.rank[bundle[0]]}" * (tasks.ranks > 1)
    where = tasks.name_sm(int(tasks.sm[bundle[0]])) if len(bundle) == 1 else several
    label, look = (
        f"{text(op.name, bold=True)}&nbsp;&nbsp;{text(f'{units}, {where}')}",
        {"fillcolor": drawing.PLAIN},
    )
    if op.put_bytes:
        label += f"&nbsp;&nbsp;{text('puts', LINK, bold=True)}"
    if step and not step.finished[bundle].all():
        label += f"&nbsp;&nbsp;{text('never ended')}"
        look = {"fillcolor": "white"}
    elif step:
        spent = step.spent[bundle].mean(axis=0)
        stalled_ns = spent[: State.WORKING].sum()
        times = f"stalls {stalled_ns / 1e3:.1f}, runs {microseconds(spent[State.WORKING :].sum())}"
        label += f"&nbsp;&nbsp;{text(times)}"
        look = {"fillcolor": drawing.heat(stalled_ns / max(1, spent.sum()))}
        look |= _BOLD if step.is_critical[bundle[0]] else {}
    graph.node(f"t{bundle[0]}", drawing.lines(label), **look)


def task_graph(timeline: Timeline, layer: int | None, step: Step | None) -> graphviz.Digraph:
    manifest, events = timeline.manifest, timeline.events
    layer = drawing.choose_layer(timeline, layer)
    in_layer = np.array([op.layer == layer for op in manifest.ops])[timeline.tasks.op]
    bundles = _bundles(timeline, np.flatnonzero(in_layer).tolist(), step)
    if len(bundles) > _MOST_NODES:
        raise InputError(
            f"this picture would have {len(bundles):,} nodes, above the limit of {_MOST_NODES:,}"
        )
    notes = ["boxes are tasks; ovals are events, with the signals that each needs"]
    if manifest.ranks > 1:
        notes.append("purple: tasks that put to their peers, and events that span the ranks")
    if step:
        notes.append(
            f"{manifest.provenance}: {timeline.kind.name} step {step.index + 1}"
            + f" ({timeline.contents[step.index]})" * (timeline.kind.rows > 1)
            + ", which hung" * step.hung
        )
        notes.append(
            "orange: waiting and hand-off; red: the critical path, dashed along an SM's queue"
        )
    title = manifest.spec if layer is None else f"{manifest.spec}, layer {layer}"
    graph = drawing.new_graph(title, *notes, rankdir="LR", nodesep="0.06", ranksep="0.7")
    graph.attr(splines="line", outputorder="edgesfirst")
    graph.attr("edge", tailport="e", headport="w", arrowsize="0.4")
    graph.attr("node", shape="box", style="filled", height="0.2", margin="0.07,0.03", color=MUTED)

    path = [task for task in step.critical_path.tolist() if in_layer[task]] if step else []
    awaited = (
        {int(events.wait[task]) for task in step.critical_path if step.held_by_producer[task]}
        if step
        else set()
    )
    used: dict[int, None] = {}
    for bundle in bundles:
        _add_bundle(graph, timeline, bundle, step)
        task, wait = bundle[0], int(events.wait[bundle[0]])
        held = step and task in path and step.held_by_producer[task]
        graph.edge(f"e{wait}", f"t{task}", **_BOLD if held else {})
        for event in events.signals(task).tolist():
            decides = task in path and event in awaited
            graph.edge(f"t{task}", f"e{event}", **_BOLD if decides else {})
        used |= dict.fromkeys([wait, *events.signals(task).tolist()])
    for event in used:
        label = "between steps" if event == STEP_EVENT else f"e{event}: {events.count[event]}"
        look = (
            {"color": LINK, "fontcolor": LINK, "penwidth": "2"} if events.is_shared[event] else {}
        )
        graph.node(f"e{event}", label, shape="ellipse", fillcolor="white", fontsize="9", **look)
    for before, task in itertools.pairwise(path):
        if step and not step.held_by_producer[task]:
            graph.edge(f"t{before}", f"t{task}", style="dashed", **_BOLD)
    return graph
