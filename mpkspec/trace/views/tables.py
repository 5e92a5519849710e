"""The tables that the report and the viewer both show. Times are in µs a step."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from mpkspec.trace.format import Place
from mpkspec.trace.step import State, shown
from mpkspec.trace.totals import Total, Totals
from mpkspec.trace.views.ledger_tables import by_cause_and_op
from mpkspec.trace.views.table import Column, Table

_OP, _LINE = Column("op", "op", None), Column("line", "line", None)
_STATES = {state: Column(f"{state.name.lower()}_us", state.label) for state in State}
_STATES[State.COMMUNICATION] = Column("communication_us", "comm.")


def _own(*compared: Totals) -> list[State]:
    """The states that count for the op whose task is in them."""
    states = State.WORKING, State.STARVED, State.HANDOFF, State.COMMUNICATION
    return shown(states, *(totals.timeline for totals in compared))


def _shows_flops(totals: Totals) -> bool:
    return totals.timeline.is_logged and totals.timeline.kind.rows > 1


def _figure_columns(totals: Totals) -> tuple[Column, ...]:
    return (
        Column("cost_us", "cost"),
        Column("floor_us", "floor"),
        Column("critical_us", "critical"),
        *(_STATES[state] for state in _own(totals)),
        Column("blamed_us", "blamed"),
        Column("megabytes", "MB"),
        Column("gb_s", "GB/s", ",.0f"),
        *[Column("tflop_s", "TFLOP/s")] * _shows_flops(totals),
    )


def _figures(totals: Totals, total: Total) -> tuple[float | None, ...]:
    times = (
        total.cost_ns,
        total.floor_ns,
        total.critical_ns,
        *total.spent_ns[_own(totals)],
        total.caused_ns,
    )
    # Bytes that loaded ahead, during other ops, took at least their floor's time to do so.
    loading_ns = max(total.cost_ns, total.floor_ns or 0)
    speed = total.bytes / loading_ns if total.bytes and loading_ns else None
    tflop_s = total.flops / total.cost_ns / 1e3 if total.flops and total.cost_ns else None
    rates = speed, *[tflop_s] * _shows_flops(totals)
    return (*(None if ns is None else float(ns) / 1e3 for ns in times), total.bytes / 1e6, *rates)


def by_op(totals: Totals) -> Table:
    cite = totals.timeline.manifest.cite
    rows = [
        (t.ops[0].name, *_figures(totals, t), t.times, cite(t.ops[0].place)) for t in totals.folds
    ]
    columns = (_OP, *_figure_columns(totals), Column("count", "times", "d"), _LINE)
    return Table(
        "Ops, with layers folded", columns, rows, [totals.worst(t.tasks) for t in totals.folds]
    )


def by_line(totals: Totals) -> Table:
    """A fused op counts for its main line. The lines fused into it say where they went."""
    manifest = totals.timeline.manifest

    def line_of(place: Place) -> Place:
        return place.model_copy(update={"column": 1})

    figures = {
        line_of(t.ops[0].place): _figures(totals, t)
        for t in totals.grouped(lambda op: line_of(op.place))
    }
    runs_in: dict[Place, dict[str, Total]] = {}
    for total in totals.folds:
        for place in {member.place for op in total.ops for member in op.members}:
            runs_in.setdefault(line_of(place), {})[total.ops[0].name] = total
    lines = sorted(runs_in, key=lambda place: (-place.source, place.line))
    blank = (None,) * len(columns := _figure_columns(totals))
    rows = [
        (
            manifest.cite(line),
            ", ".join(runs_in[line]),
            *figures.get(line, blank),
            manifest.line_text(line),
        )
        for line in lines
    ]
    tasks = [totals.worst(next(iter(runs_in[line].values())).tasks) for line in lines]
    columns = (_LINE, Column("ops", "runs in", None), *columns, Column("text", "text", None))
    return Table("Spec lines", columns, rows, tasks)


def by_layer(totals: Totals) -> Table:
    groups = totals.grouped(lambda op: op.layer)
    rows = [(total.ops[0].layer, *_figures(totals, total)) for total in groups]
    columns = (Column("layer", "layer", "d", blank="none"), *_figure_columns(totals))
    return Table("Layers", columns, rows, [totals.worst(total.tasks) for total in groups])


def by_sm(totals: Totals) -> Table:
    tasks, rows, worst = totals.timeline.tasks, [], []
    order, has_ranks = (*_own(totals), State.WAITING, State.IDLE), tasks.ranks > 1
    for sm, own in enumerate(np.split(tasks.queue, tasks.queue_start[1:-1])):
        size_bytes = float(totals.bytes[own].sum())
        times = (*totals.by_sm[sm, list(order)], totals.critical[own].sum())
        speed = size_bytes / totals.step_ns
        name = divmod(sm, tasks.rank_sms) if has_ranks else (sm,)
        rows.append((*name, *(float(ns) / 1e3 for ns in times), len(own), size_bytes / 1e6, speed))
        worst.append(totals.worst(own) if len(own) else None)
    columns = (
        *[Column("rank", totals.timeline.manifest.rank_noun, "d")] * has_ranks,
        Column("sm", "SM", "d"),
        *(_STATES[state] for state in order),
        Column("critical_us", "critical"),
        Column("tasks", "tasks", ",d"),
        Column("megabytes", "MB"),
        Column("gb_s", "GB/s"),
    )
    return Table("SMs", columns, rows, worst)


def stalls(totals: Totals) -> Table:
    """Every stall, by the op that suffers it and its cause. The longest first."""
    cite, sms = totals.timeline.manifest.cite, totals.timeline.kind.sms
    found: list[tuple[tuple[Any, ...], int]] = []
    for total, waits in zip(totals.folds, totals.waits_between / sms, strict=True):
        causes = [
            (State.WAITING, waits[producer], totals.folds[producer].ops[0])
            for producer in np.flatnonzero(waits)
        ]
        own = ((state, total.spent_ns[state], None) for state in _own(totals)[1:])
        for state, ns, producer in [*causes, *own]:
            if ns:
                blamed = (producer.name, cite(producer.place)) if producer else (None, None)
                task = int(total.tasks[totals.spent[total.tasks, state].argmax()])
                share = float(100 * ns / totals.step_ns)
                found.append(
                    ((total.ops[0].name, state.label, float(ns) / 1e3, share, *blamed), task)
                )
    found.sort(key=lambda entry: -entry[0][2])
    columns = (
        *(_OP, Column("stall", "stall", None), Column("us", "µs"), Column("percent", "%")),
        *(Column("blamed", "blamed on", None), _LINE),
    )
    return Table("Stalls", columns, [row for row, _ in found], [task for _, task in found])


def experts(totals: Totals) -> Table:
    """For each route, the last token's experts, best first, and how evenly all were chosen."""
    timeline, rows = totals.timeline, []
    for number, op in enumerate(timeline.manifest.ops):
        if not op.runs_an_expert and timeline.experts(totals.steps[-1], op).size:
            chosen = np.concatenate([timeline.experts(step, op) for step in totals.steps])
            counts, latest = np.bincount(chosen.ravel()), " ".join(map(str, chosen[-1]))
            spread = int(np.count_nonzero(counts)), int(counts.argmax())
            share, line = 100 * int(counts.max()) / len(chosen), timeline.manifest.cite(op.place)
            rows.append(
                (timeline.tasks.of_op(number).start, (op.layer, latest, *spread, share, line))
            )
    columns = (
        *(Column("layer", "layer", "d", blank="none"), Column("experts", "last token's", None)),
        *(Column("distinct", "distinct", "d"), Column("commonest", "commonest", "d")),
        *(Column("commonest_percent", "% of tokens", ".0f"), _LINE),
    )
    return Table("Experts", columns, [row for _, row in rows], [task for task, _ in rows])


def exchanges(totals: Totals) -> Table:
    """By the op that puts, with layers folded."""
    timeline, rows, worst = totals.timeline, [], []
    by_fold: dict[int, list[int]] = {}
    for number, exchange in enumerate(totals.exchanges):
        by_fold.setdefault(int(timeline.fold[exchange.senders[0, 0]]), []).append(number)
    for fold, numbers in by_fold.items():
        op, overlap = totals.folds[fold].ops[0], totals.overlap(numbers)
        times = overlap.hidden_ns, overlap.exposed_ns, overlap.skew_ns, overlap.tail_ns
        shares = 100 * overlap.hidden_share, 100 * overlap.byte_hidden_share
        figures = *(ns / 1e3 for ns in times), *shares, overlap.bytes / 1e3
        rows.append((op.name, *figures, len(numbers), timeline.manifest.cite(op.place)))
        worst.append(totals.worst(np.concatenate([totals.exchanges[n].receivers for n in numbers])))
    titles = "hidden", "exposed", "skew", "tail"
    columns = (
        *(_OP, *(Column(f"{title}_us", title) for title in titles)),
        *(Column("hidden_percent", "% hidden", ".0f"), Column("by_byte_percent", "by byte", ".0f")),
        *(Column("kilobytes", "kB", ",.0f"), Column("count", "times", "d"), _LINE),
    )
    return Table("Exchanges, by the op that puts", columns, rows, worst)


def contents(totals: Totals) -> Table:
    """What each of the steps held."""
    timeline, rows = totals.timeline, []
    for step, length_ns in zip(totals.steps, totals.lengths_ns, strict=True):
        floor_ns, gigaflops = timeline.floor_ns(step), None
        if timeline.is_logged:
            gigaflops = float(timeline.steps.flops[step].sum()) / timeline.manifest.gpus / 1e9
        held = *timeline.contents[step], int(timeline.steps.position[step])
        times = length_ns / 1e3, floor_ns and floor_ns / 1e3
        rows.append((timeline.shown.index(step) + 1, *held, *times, gigaflops))
    counts = "step", "prompts", "prompt_rows", "decoding", "cached_tokens"
    columns = (
        *(Column(key, key.replace("_", " "), ",d") for key in counts),
        *(Column("us", "µs"), Column("floor_us", "floor"), Column("gigaflops", "GFLOP")),
    )
    return Table("Steps", columns, rows, [None] * len(rows))


TABLES: dict[str, Callable[[Totals], Table]] = {
    "ops": by_op,
    "stalls": stalls,
    "lines": by_line,
    "layers": by_layer,
    "sms": by_sm,
    "experts": experts,
    "exchanges": exchanges,
    "contents": contents,
    "causes": by_cause_and_op,
}


def _by_name(totals: Totals) -> dict[tuple[str, int], Total]:
    """Keyed by name and occurrence, because an edit of the spec may move an op's line."""
    named: dict[tuple[str, int], Total] = {}
    turns: Counter[str] = Counter()
    for total in totals.folds:
        name = total.ops[0].name
        named[name, turns[name]] = total
        turns[name] += 1
    return named


def compare(ours: Totals, other: Totals) -> Table:
    """The largest changes first. A positive one means that ours is slower."""
    mine, theirs, own = _by_name(ours), _by_name(other), _own(ours, other)
    found: list[tuple[tuple[Any, ...], int | None]] = []
    for key in mine | theirs:
        pair = mine.get(key), theirs.get(key)
        costs = [total and total.cost_ns / 1e3 for total in pair]
        now, then = (np.array([t.cost_ns, *t.spent_ns[own], t.caused_ns]) if t else 0 for t in pair)
        task = ours.worst(mine[key].tasks) if key in mine else None
        found.append(((key[0], *costs, *(np.subtract(now, then) / 1e3).tolist()), task))
    found.sort(key=lambda entry: -abs(entry[0][3]))
    changes = ("change", *(state.label for state in own), "blamed")
    columns = (
        *(_OP, Column("cost_us", "this"), Column("other_cost_us", "other")),
        *(Column(f"{title.replace('-', '')}_us", title, "+z,.1f") for title in changes),
    )
    return Table(
        "Against the other trace", columns, [row for row, _ in found], [t for _, t in found]
    )
