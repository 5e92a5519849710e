"""What the debugger makes of the traces of benchmarks/planted_runs.py. It needs no GPU."""

from typing import NamedTuple

from benchmarks.planted import LEDGERS, MOST_UNEXPLAINED, PROBLEMS, Problem
from benchmarks.planted_runs import PLANTED
from mpkspec.trace.analysis.selection import choose_timeline
from mpkspec.trace.file import load_trace
from mpkspec.trace.findings import findings
from mpkspec.trace.ledger.accounts import ledger
from mpkspec.trace.ledger.causes import Cause
from mpkspec.trace.totals import Totals

_CAUSES_NAMED = 3


class FirstFinding(NamedTuple):
    cause: str
    op: str
    key: str | None  # of `schedule:`, that it says to try
    task: int
    us: float

    @staticmethod
    def of(totals):
        first, *_ = findings(totals)
        key = first.advice.what_if and first.advice.what_if.partition("=")[0]
        op = totals.timeline.op_of(first.task).name
        return FirstFinding(first.cause.label, op, key, first.task, first.cost_ns / 1e3)

    def names(self, problem: Problem, delayed_task=None):
        wanted = problem.cause, problem.op, problem.key, delayed_task
        return all(own in (None, found) for own, found in zip(wanted, self, strict=False))

    def __str__(self):
        advice = f"; try `{self.key}`" if self.key else ""
        return f"{self.cause}, {self.us:,.0f} µs, in `{self.op}`{advice}"


class Verdicts:
    """Each table is its header and its rows. `misses` has what fell short in those drawn so far."""

    def __init__(self, results):
        self._folder, self.misses = results.folder, []
        self._rows = {row["run"]: row for row in results.rows(PLANTED)}

    def _totals(self, run, bucket=None):
        trace = load_trace(self._folder / self._rows[run.name]["trace"])
        return Totals(choose_timeline(trace, bucket or run.bucket))

    def problems(self):
        yield "Planted", "Step, µs", "First finding", "Names it", "Without it, µs", "First finding"
        for problem in PROBLEMS:
            if not {problem.planted.name, problem.healthy.name} <= self._rows.keys():
                continue
            planted, healthy = self._totals(problem.planted), self._totals(problem.healthy)
            first = FirstFinding.of(planted)
            is_named = first.names(problem, self._rows[problem.planted.name].get("task"))
            self.misses += [f"the first finding misses {problem.planted.name}"] * (not is_named)
            twin = f"{healthy.step_ns / 1e3:,.0f}", FirstFinding.of(healthy)
            title = f"{problem.title} ({planted.timeline.manifest.spec})"
            yield (
                title,
                f"{planted.step_ns / 1e3:,.0f}",
                first,
                "yes" if is_named else "**no**",
                *twin,
            )

    def ledgers(self):
        yield "Spec", "Steps", "Step, µs", "Above the floor", "Largest causes", "Unexplained"
        for run in (run for run in LEDGERS if run.name in self._rows):
            for bucket in (run.bucket, *run.also_timed):
                lost = ledger(totals := self._totals(run, bucket))
                share = lost.share(lost.ns(Cause.UNEXPLAINED))
                if abs(share) > MOST_UNEXPLAINED:
                    self.misses.append(f"the ledger of {run.name} does not close in {bucket}")
                largest = lost.accounts[:_CAUSES_NAMED]
                causes = ", ".join(f"{a.cause.label} {lost.share(a.ns):.0%}" for a in largest)
                times = f"{lost.step_ns / 1e3:,.0f}", f"{lost.lost_ns / 1e3:,.0f}"
                yield run.subject.spec, totals.contents, *times, causes, f"{share:.1%}"
