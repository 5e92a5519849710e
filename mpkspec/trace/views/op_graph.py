"""Draws the fused ops of one layer, and those outside any, with the other layers folded away."""

from collections.abc import Hashable, Iterator

import graphviz

from mpkspec.errors import format_bytes
from mpkspec.trace.format import Op, Region, Timeline
from mpkspec.trace.step import State
from mpkspec.trace.totals import Total, Totals
from mpkspec.trace.views import drawing
from mpkspec.trace.views.drawing import CRITICAL, LINK, MUTED, text
from mpkspec.trace.views.sentences import holds_text, microseconds


def _rows(timeline: Timeline, op: Op, tasks: int) -> Iterator[tuple[str, str]]:
    for member in op.members:
        step = text(
            f"{member.name} = {member.op} [{member.size}]", bold=member is op.members[op.main]
        )
        yield step, text(timeline.manifest.cite(member.place), MUTED)
    shapes = dict.fromkeys(" x ".join(map(str, w.shape)) for w in op.weights if len(w.shape) == 2)
    tasks //= (ranks := timeline.tasks.ranks)
    work = f"{tasks} task{'s' * (tasks > 1)}" + " a rank" * (ranks > 1)
    yield text(f"weights {', '.join(shapes)}" if shapes else "", MUTED), text(work, MUTED)
    if op.put_bytes:
        size = format_bytes(op.put_bytes) + " a row" * (timeline.kind.rows > 1)
        yield text(f"puts {size} to each peer", LINK, bold=True), text("")


def _stalled_share(total: Total) -> float:
    stalled_ns = total.caused_ns + total.spent_ns[State.COMMUNICATION : State.WORKING].sum()
    return float(stalled_ns / total.cost_ns) if total.cost_ns else 0


def _is_critical(totals: Totals, total: Total) -> bool:
    """Of ops that run side by side, the one that the path most often takes."""
    rivals = [other for other in totals.folds if other.ops[0].wave == total.ops[0].wave]
    return total.critical_ns > 0 and total is max(rivals, key=lambda other: other.critical_ns)


def _add_op(
    graph: graphviz.Digraph, timeline: Timeline, number: int, copies: int, totals: Totals | None
) -> bool:
    """Returns whether the op is mostly on the critical path."""
    op, own = timeline.manifest.ops[number], timeline.tasks.of_op(number)
    rows = list(_rows(timeline, op, own.stop - own.start))
    name = f"{op.name}, for {copies} experts" if copies > 1 else op.name
    title, fill, critical = text(name, bold=True), drawing.PLAIN, False
    if totals:
        total = totals.folds[timeline.fold[own.start]]
        share, each = _stalled_share(total), microseconds(total.cost_ns / total.times)
        floor = f", floor {microseconds(total.floor_ns / total.times)}" if total.floor_ns else ""
        rows.append((text(f"{each}{floor}", bold=True), text(f"{share:.0%} stall", bold=True)))
        fill, critical = drawing.heat(share), _is_critical(totals, total)
    graph.node(f"op{number}", drawing.card(title, rows, fill, CRITICAL if critical else MUTED))
    return critical


def _folded_label(timeline: Timeline, ops: list[Op]) -> str:
    layers = sorted({op.layer for op in ops if op.layer is not None})
    title = f"layers {layers[0]} to {layers[-1]}" if len(layers) > 1 else f"layer {layers[0]}"
    tables = {m.place: m for op in ops for m in op.members if m.op == "embed"}.values()
    rows = [
        (
            text(f"{m.name} = {m.op} [{m.size}], fused in"),
            text(timeline.manifest.cite(m.place), MUTED),
        )
        for m in tables
    ]
    return drawing.card(text(title, bold=True), rows, "#eeeeee")


def op_graph(timeline: Timeline, layer: int | None, totals: Totals | None) -> graphviz.Digraph:
    """With `totals`, each op shows its mean over the layers."""
    manifest, ops = timeline.manifest, timeline.manifest.ops
    layer = drawing.choose_layer(timeline, layer)
    notes = [f"fused ops of a {timeline.kind.name} step on {timeline.name_sms()}"]
    if totals and timeline.kind.rows > 1:
        notes.append(holds_text(totals))
    if manifest.ranks > 1:
        notes.append("every rank runs all of them; purple: what crosses between ranks")
    if totals and totals.hung:
        notes.append(f"{manifest.provenance}: the step hung, so it has no times")
        totals = None
    if totals:
        notes.append(f"{manifest.provenance}: {microseconds(totals.step_ns)} a step")
        notes.append("orange: hand-offs, and waits blamed on the op; red: the critical path")
    graph = drawing.new_graph(manifest.spec, *notes, ranksep="0.28", nodesep="0.3")

    firsts: dict[Hashable, int] = {}  # a router's top-k experts share the node of the first

    def node_of(number: int) -> str:
        op, own = ops[number], ops[number].layer
        if own is None or own == layer:
            alike = firsts.setdefault((op.fold_key, op.wave), number)
            return f"op{alike if op.runs_an_expert else number}"
        return "earlier" if layer is None or own < layer else "later"

    nodes = list(map(node_of, range(len(ops))))
    critical = dict.fromkeys(("earlier", "later"), totals is not None)
    inside = graphviz.Digraph("cluster_layer")
    inside.attr(label=f"layer {layer}", labeljust="l", style="rounded,dashed", color=MUTED)
    for number, op in enumerate(ops):
        if (node := nodes[number]) == f"op{number}":
            owner = graph if op.layer is None else inside
            critical[node] = _add_op(owner, timeline, number, nodes.count(node), totals)
    if layer is not None:
        graph.subgraph(inside)
    for name in ("earlier", "later"):
        if folded := [op for op, node in zip(ops, nodes, strict=True) if node == name]:
            graph.node(name, _folded_label(timeline, folded))
    edges: dict[tuple[str, str], tuple[Region, bool]] = {}
    for number, op in enumerate(ops):
        for region in op.regions:
            if region.producer is not None and nodes[region.producer] != nodes[number]:
                is_next = ops[region.producer].wave + 1 == op.wave
                edges.setdefault((nodes[region.producer], nodes[number]), (region, is_next))
    for (tail, head), (region, is_next) in edges.items():
        look = {} if is_next else {"style": "dashed"}
        value = text(f"{region.name} [{region.size}]")
        if region.exchanged:
            look["color"] = LINK
            value = text(f"{region.name} [{region.size}] from every rank", LINK, bold=True)
        if is_next and critical[tail] and critical[head]:
            look = {"color": CRITICAL, "penwidth": "2.2"}
        graph.edge(tail, head, drawing.lines("&nbsp;" + value), **look)
    return graph
