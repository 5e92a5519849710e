"""A trace's analysis as data, and as text."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mpkspec.errors import InputError
from mpkspec.tools.what_if.oracle import Answer, Oracle
from mpkspec.trace.analysis.differences import differences
from mpkspec.trace.analysis.run import Run
from mpkspec.trace.analysis.selection import choose_timeline as choose_timeline
from mpkspec.trace.findings import Finding, findings
from mpkspec.trace.format import Trace
from mpkspec.trace.ledger.accounts import ledger
from mpkspec.trace.ledger.advice import IF_NO_GAIN, advice_on_the_floor
from mpkspec.trace.ledger.bound import mean_bound
from mpkspec.trace.step import State, shown
from mpkspec.trace.totals import Totals
from mpkspec.trace.views.ledger_tables import bound_text, by_cause, compare_ledgers
from mpkspec.trace.views.sentences import (
    NO_TOTALS,
    break_even_text,
    exchanges_text,
    flops_text,
    hang_lines,
    headline,
    microseconds,
)
from mpkspec.trace.views.table import Table
from mpkspec.trace.views.tables import TABLES, compare

_WIDTH = 100
_DIFFERENCES_SHOWN = 60  # lines
_ROWS_SHOWN = 8  # of a table that was not asked for by name


def _advice_text(finding: Finding, trial: Answer | None) -> str:
    if trial is None:
        return finding.advice.text
    if trial.change_ns < 0:
        return f"{finding.advice.text} {trial.text}"
    return f"{trial.text} {IF_NO_GAIN}"


@dataclass(frozen=True)
class Report:
    totals: Totals
    findings: list[Finding]
    answers: list[Answer]
    oracle: Oracle
    other: Totals | None
    run: Run | None

    @cached_property
    def trials(self) -> list[Answer | None]:
        """For each finding, the simulation of what it says to try."""
        return [self.simulated(finding.advice.what_if) for finding in self.findings]

    def simulated(self, question: str | None) -> Answer | None:
        """None for a question that the simulator cannot answer of this trace."""
        with suppress(InputError):
            return self.oracle.ask(question) if question else None
        return None

    def finding_texts(self) -> list[str]:
        pairs = zip(self.findings, self.trials, strict=True)
        return [f"{finding.problem} {_advice_text(finding, trial)}" for finding, trial in pairs]

    def summary(self) -> list[str]:
        """The sentences that follow the title."""
        totals, timeline = self.totals, self.totals.timeline
        has_flops = timeline.is_logged and timeline.kind.rows > 1 and not totals.hung
        work = [flops_text(totals) * has_flops, bound_text(totals)]
        run = self.run.sentences() if self.run else []
        return [headline(totals), *filter(None, work), *run]

    def notes(self) -> list[str]:
        """The sentences that follow the findings."""
        notes, device = [], self.oracle.profile.device
        if on_the_floor := advice_on_the_floor(self.totals):
            notes.append(on_the_floor.text)
        if device != self.totals.timeline.manifest.device and any(self.trials):
            notes.append(f"This GPU has no profile, so the simulations are for {device}.")
        return notes


def make_report(
    totals: Totals, questions: Sequence[str], other: Totals | None, trace: Trace | None = None
) -> Report:
    if other and (totals.hung or other.hung):
        raise InputError("a step that hung has no times to compare")
    oracle = Oracle(totals)
    answers = list(map(oracle.ask, questions))
    run = Run.of(trace) if trace else None
    return Report(totals, findings(totals), answers, oracle, other, run)


def _answer_json(answer: Answer | None) -> dict[str, Any] | None:
    if answer is None:
        return None
    times = {
        "simulated_before_us": answer.before_ns / 1e3,
        "simulated_after_us": answer.after_ns / 1e3,
    }
    about = {"per": "token" if answer.is_per_token else "step", "caveat": answer.caveat or None}
    return {"question": answer.question, **times, **about}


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


def _ledger_json(totals: Totals) -> list[dict[str, Any]]:
    lost, cite = ledger(totals), totals.timeline.manifest.cite
    return [
        {
            "cause": account.cause.label,
            "us": account.ns / 1e3,
            "lines": list(dict.fromkeys(cite(entry.op.place) for entry in account.entries)),
        }
        for account in (lost.accounts if lost else ())
    ]


def _totals_json(totals: Totals) -> dict[str, Any]:
    manifest, floor_ns, bound = totals.timeline.manifest, totals.floor_ns, mean_bound(totals)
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
        "bound_us": bound and bound.ns / 1e3,
        "bound_by": bound and bound.by,
        "ledger": _ledger_json(totals),
        "states_us": None if totals.hung else states,
        **(_ranks_json(totals) if manifest.ranks > 1 else {}),
    }


def _run_json(run: Run) -> dict[str, Any]:
    fullest = run.fullest and run.fullest._asdict()
    return {"steps": run.steps, "mixed_steps": len(run.mixed), "fullest_mixed_step": fullest}


def _against_json(totals: Totals, other: Totals) -> dict[str, Any]:
    return _totals_json(other) | {
        "ops": compare(totals, other).as_json(),
        "causes": compare_ledgers(totals, other).as_json(),
        "differences": differences(totals.timeline, other.timeline),
    }


def report_json(report: Report) -> dict[str, Any]:
    totals, timeline, tasks = report.totals, report.totals.timeline, report.totals.timeline.tasks
    tables = {
        name: build for name, build in TABLES.items() if name != "exchanges" or tasks.ranks > 1
    }
    texts = report.finding_texts()
    found = [
        {
            "kind": finding.kind,
            "cause": None if finding.cause is None else finding.cause.label,
            "cost_us": finding.cost_ns / 1e3,
            "text": text,
            "task": finding.task,
            "op": (op := timeline.op_of(finding.task)).name,
            "layer": op.layer,
            **({"rank": int(tasks.rank[finding.task])} if tasks.ranks > 1 else {}),
            "sm": int(tasks.sm[finding.task]) % tasks.rank_sms,
            "line": timeline.manifest.cite(op.place),
            "what_if": _answer_json(report.simulated(finding.remedy)),
            "try": {"text": _advice_text(finding, trial), "what_if": _answer_json(trial)},
        }
        for finding, trial, text in zip(report.findings, report.trials, texts, strict=True)
    ]
    return {
        **_totals_json(totals),
        "run": _run_json(report.run) if report.run and report.run.steps else None,
        "untimed": [own._asdict() for own in report.run.untimed] if report.run else [],
        "hang": hang_lines(timeline) or None,
        "findings": found,
        **{name: [] if totals.hung else build(totals).as_json() for name, build in tables.items()},
        "simulated_for": report.oracle.profile.device,
        "what_if": list(map(_answer_json, report.answers)),
        "against": report.other and _against_json(totals, report.other),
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


def _wrapped(text: str, lead: str = "") -> str:
    indent = " " * len(lead)
    return textwrap.fill(
        text, _WIDTH, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False
    )


def _against_lines(totals: Totals, other: Totals) -> Iterator[str]:
    yield from _table_lines(compare(totals, other))
    yield f"  The other is {other.timeline.manifest.title}:"
    yield f"  {headline(other)}"
    if break_even := break_even_text(totals, other):
        yield f"  {break_even}"
    if (causes := compare_ledgers(totals, other)).rows:
        yield from _table_lines(causes)
    lines = differences(totals.timeline, other.timeline)
    yield "\nFrom the other's spec to this one" + ": no change, nor in its settings" * (not lines)
    yield from (f"  {line}" for line in lines[:_DIFFERENCES_SHOWN])
    if len(lines) > _DIFFERENCES_SHOWN:
        yield f"  and {len(lines) - _DIFFERENCES_SHOWN:,} more lines, which `--json` has"


def _what_if_lines(report: Report) -> Iterator[str]:
    if report.answers:
        before, device = microseconds(report.oracle.before_ns), report.oracle.profile.device
        yield f"\nWhat if, from {before} a step on a simulated {device}"
        yield from (f"  {answer.text}" for answer in report.answers)


def report_lines(report: Report, tables: Sequence[str]) -> Iterator[str]:
    totals, timeline = report.totals, report.totals.timeline
    yield timeline.manifest.title
    first, *others = report.summary()
    yield first
    yield from (_wrapped(sentence) for sentence in others)
    if hang := hang_lines(timeline):
        yield from ("", f"Hang: {hang[0]}", *hang[1:])
    if totals.hung:
        yield f"\n{NO_TOTALS}"
        yield from _what_if_lines(report)
        return
    yield "\nFindings"
    for number, text in enumerate(report.finding_texts(), 1):
        yield _wrapped(text, f"  {number}. ")
    yield from (_wrapped(note, "  ") for note in report.notes())
    if ledger(totals):
        yield from _table_lines(by_cause(totals))
    yield "\nWhere an SM's time goes, on average"
    states = shown(State, timeline)
    width = max(len(state.label) for state in states) + 1
    for state in sorted(states, key=lambda state: -totals.by_sm[:, state].sum()):
        ns = totals.by_sm[:, state].mean()
        yield f"  {state.label:<{width}}{microseconds(ns):>14}{ns / totals.step_ns:>8.1%}"
    if has_ranks := timeline.manifest.ranks > 1:
        yield "\nOverlap"
        yield _wrapped(exchanges_text(totals), "  ")
    has_many_rows = timeline.is_logged and timeline.kind.rows > 1
    has_experts = bool(timeline.steps.experts.size)
    wanted = {"exchanges": has_ranks, "experts": has_experts, "contents": has_many_rows}
    for name in tables or ("ops", "stalls", *filter(wanted.get, wanted)):
        yield from _table_lines(
            TABLES[name](totals), None if tables or name == "ops" else _ROWS_SHOWN
        )
    if other := report.other:
        yield from _against_lines(totals, other)
    yield from _what_if_lines(report)
