"""A trace's analysis as data, and as text."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mpkspec.errors import InputError
from mpkspec.tools.what_if import Answer, Oracle
from mpkspec.trace.analysis.selection import choose_timeline as choose_timeline
from mpkspec.trace.findings import Finding, findings
from mpkspec.trace.format import Trace
from mpkspec.trace.log import Contents
from mpkspec.trace.step import State, shown
from mpkspec.trace.totals import Totals
from mpkspec.trace.views.sentences import (
    NO_TOTALS,
    exchanges_text,
    flops_text,
    hang_lines,
    headline,
    microseconds,
)
from mpkspec.trace.views.tables import TABLES, Table, compare

_WIDTH = 100
_ROWS_SHOWN = 8  # of a table that was not asked for by name


@dataclass(frozen=True)
class Run:
    """The logged steps of all buckets, with times or without."""

    steps: int
    mixed: list[Contents]  # those with both prompts and decoding

    @classmethod
    def of(cls, trace: Trace) -> "Run":
        held = [contents for timeline in trace.timelines for contents in timeline.log.contents]
        return cls(len(held), [contents for contents in held if contents.is_mixed])

    @property
    def fullest(self) -> Contents | None:
        return max(self.mixed, key=lambda held: held.prompt_rows + held.decoding, default=None)


def _remedy_text(answer: Answer) -> str:
    size, sign = microseconds(abs(answer.change_ns)), "slower" if answer.change_ns > 0 else "faster"
    change = "takes as long" if size == microseconds(0) else f"is {size} {sign}"
    return f"Simulated with {answer.question}, a step {change}."


@dataclass(frozen=True)
class Report:
    totals: Totals
    findings: list[tuple[Finding, Answer | None]]
    answers: list[Answer]
    simulated_for: str  # the device whose profile gave the answers
    other: Totals | None
    run: Run | None


def make_report(
    totals: Totals, questions: Sequence[str], other: Totals | None, trace: Trace | None = None
) -> Report:
    if other and (totals.hung or other.hung):
        raise InputError("a step that hung has no times to compare")
    oracle = Oracle(totals)
    answers = list(map(oracle.ask, questions))
    found = [
        (f, oracle.ask(f.remedy) if f.remedy and not oracle.refusal else None)
        for f in findings(totals)
    ]
    return Report(
        totals, found, answers, oracle.profile.device, other, Run.of(trace) if trace else None
    )


def _answer_json(answer: Answer) -> dict[str, Any]:
    times = {
        "simulated_before_us": answer.before_ns / 1e3,
        "simulated_after_us": answer.after_ns / 1e3,
    }
    return {"question": answer.question, **times}


def _ranks_json(totals: Totals) -> dict[str, Any]:
    manifest, overlap = totals.timeline.manifest, totals.overlap()
    figures = {
        "exchanges": len(totals.exchanges),
        "put_bytes": overlap.bytes,
        "hidden_us": overlap.hidden_ns / 1e3,
        "exposed_us": overlap.exposed_ns / 1e3,
        "hidden_percent": 100 * overlap.hidden_share,
        "by_byte_percent": 100 * overlap.byte_hidden_share,
        "critical_us": totals.communication_ns / 1e3,
    }
    layout = {"ranks": manifest.ranks, "shared_gpu": manifest.shared_gpu}
    return {**layout, "communication": None if totals.hung else figures}


def _totals_json(totals: Totals) -> dict[str, Any]:
    manifest, floor_ns = totals.timeline.manifest, totals.floor_ns
    states = {
        state.name.lower(): float(totals.by_sm[:, state].mean()) / 1e3
        for state in shown(State, totals.timeline)
    }
    return {
        "spec": manifest.spec,
        "measured_on": manifest.measured_on,
        "device_name": manifest.device,
        "kind": totals.timeline.kind.name,
        "steps": len(totals.steps),
        "holds": totals.contents._asdict(),
        "step_us": None if totals.hung else totals.step_ns / 1e3,
        "floor_us": floor_ns and floor_ns / 1e3,
        "states_us": None if totals.hung else states,
        **(_ranks_json(totals) if manifest.ranks > 1 else {}),
    }


def _run_json(run: Run) -> dict[str, Any]:
    fullest = run.fullest and run.fullest._asdict()
    return {"steps": run.steps, "mixed_steps": len(run.mixed), "fullest_mixed_step": fullest}


def report_json(report: Report) -> dict[str, Any]:
    totals, timeline, tasks = report.totals, report.totals.timeline, report.totals.timeline.tasks
    tables = {
        name: build for name, build in TABLES.items() if name != "exchanges" or tasks.ranks > 1
    }
    found = [
        {
            "kind": finding.kind,
            "cost_us": finding.cost_ns / 1e3,
            "text": finding.text,
            "task": finding.task,
            "op": (op := timeline.op_of(finding.task)).name,
            "layer": op.layer,
            **({"rank": int(tasks.rank[finding.task])} if tasks.ranks > 1 else {}),
            "sm": int(tasks.sm[finding.task]) % tasks.rank_sms,
            "line": timeline.manifest.cite(op.place),
            "what_if": answer and _answer_json(answer),
        }
        for finding, answer in report.findings
    ]
    other = report.other
    return {
        **_totals_json(totals),
        "run": _run_json(report.run) if report.run and report.run.steps else None,
        "hang": hang_lines(timeline) or None,
        "findings": found,
        **{name: [] if totals.hung else build(totals).as_json() for name, build in tables.items()},
        "simulated_for": report.simulated_for,
        "what_if": list(map(_answer_json, report.answers)),
        "against": other and _totals_json(other) | {"ops": compare(totals, other).as_json()},
    }


def _table_lines(table: Table, most: int | None = None) -> Iterator[str]:
    if not table.rows:
        yield f"\n{table.title}: this trace has none"
        return
    cells = [
        [c.show(cell) for c, cell in zip(table.columns, row, strict=True)] for row in table.rows
    ]
    lines = [[column.title for column in table.columns], *cells[:most]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    yield f"\n{table.title}" + (
        f": the first {most} of {len(cells)}" if len(lines) <= len(cells) else ""
    )
    for line in lines:
        sides = zip(line, table.columns, widths, strict=True)
        yield "  " + "  ".join(t.rjust(w) if c.format else t.ljust(w) for t, c, w in sides).rstrip()


def report_lines(report: Report, tables: Sequence[str]) -> Iterator[str]:
    totals, timeline = report.totals, report.totals.timeline
    yield timeline.manifest.title
    yield headline(totals)
    has_many_rows = timeline.is_logged and timeline.kind.rows > 1
    if has_many_rows and not totals.hung:
        yield flops_text(totals)
    if (run := report.run) and run.mixed:
        yield (
            f"Prompts and decoding share {len(run.mixed):,} of the run's {run.steps:,} steps. "
            f"The fullest holds {run.fullest}."
        )
    if hang := hang_lines(timeline):
        yield from ("", f"Hang: {hang[0]}", *hang[1:])
    if totals.hung:
        yield f"\n{NO_TOTALS}"
        return
    yield "\nFindings"
    for number, (finding, answer) in enumerate(report.findings, 1):
        text = f"{finding.text} {_remedy_text(answer)}" if answer else finding.text
        if answer and abs(answer.change_ns) < finding.cost_ns / 4:
            text += " Loading goes on meanwhile, which hides most of the cost."
        yield textwrap.fill(
            text,
            _WIDTH,
            initial_indent=f"  {number}. ",
            subsequent_indent=" " * 5,
            break_on_hyphens=False,
        )
    if (floor_ns := totals.floor_ns) and len(report.findings) > 1:
        above = microseconds(totals.step_ns - floor_ns)
        yield f"  These overlap: the whole step is {above} above its floor."
    if report.simulated_for != timeline.manifest.device and any(a for _, a in report.findings):
        yield f"  This GPU has no profile, so the simulations are for {report.simulated_for}."
    yield "\nWhere an SM's time goes, on average"
    states = shown(State, timeline)
    width = max(len(state.label) for state in states) + 1
    for state in sorted(states, key=lambda state: -totals.by_sm[:, state].sum()):
        ns = totals.by_sm[:, state].mean()
        yield f"  {state.label:<{width}}{microseconds(ns):>14}{ns / totals.step_ns:>8.1%}"
    if has_ranks := timeline.manifest.ranks > 1:
        yield "\nOverlap"
        yield textwrap.indent(textwrap.fill(exchanges_text(totals), _WIDTH - 2), "  ")
    has_experts = bool(timeline.steps.experts.size)
    wanted = {"exchanges": has_ranks, "experts": has_experts, "contents": has_many_rows}
    for name in tables or ("ops", "stalls", *filter(wanted.get, wanted)):
        yield from _table_lines(
            TABLES[name](totals), None if tables or name == "ops" else _ROWS_SHOWN
        )
    if other := report.other:
        yield from _table_lines(compare(totals, other))
        yield f"  The other is {other.timeline.manifest.title}:"
        yield f"  {headline(other)}"
    if report.answers:
        before = microseconds(report.answers[0].before_ns)
        yield f"\nWhat if, from {before} on a simulated {report.simulated_for}"
        yield from (f"  {_remedy_text(answer)}" for answer in report.answers)
