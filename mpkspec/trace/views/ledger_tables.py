"""The ledger as tables, and as the sentences that go with them."""

from mpkspec.trace.ledger.accounts import ledger
from mpkspec.trace.ledger.bound import mean_bound
from mpkspec.trace.ledger.causes import Account, Cause
from mpkspec.trace.totals import Totals
from mpkspec.trace.views.sentences import microseconds
from mpkspec.trace.views.table import Column, Table

_OPS_NAMED = 2
_CAUSE, _US, _PERCENT = (
    Column("cause", "cause", None),
    Column("us", "µs", "z,.1f"),
    Column("percent", "%", "z,.1f"),
)


def _where(totals: Totals, account: Account) -> str:
    cite = totals.timeline.manifest.cite
    named = (f"{e.op.name} ({cite(e.op.place)}) {e.ns / 1e3:,.1f}" for e in account.largest)
    return ", ".join(list(named)[:_OPS_NAMED])


def by_cause(totals: Totals) -> Table:
    columns = _CAUSE, _US, _PERCENT, Column("where", "most of it in", None)
    if not (lost := ledger(totals)):
        return Table("Ledger", columns, [], [])
    rows = [
        (own.cause.label, own.ns / 1e3, 100 * lost.share(own.ns), _where(totals, own))
        for own in lost.shown
    ]
    tasks = [own.entries[0].task if own.entries else None for own in lost.shown]
    return Table(
        f"Ledger of the {microseconds(lost.lost_ns)} above the floor", columns, rows, tasks
    )


def by_cause_and_op(totals: Totals) -> Table:
    """The largest first."""
    lost, cite = ledger(totals), totals.timeline.manifest.cite
    columns = _CAUSE, Column("op", "op", None), _US, _PERCENT, Column("line", "line", None)
    if not lost:
        return Table("Causes, op by op", columns, [], [])
    entries = sorted((e for own in lost.accounts for e in own.entries), key=lambda e: -e.ns)
    rows = [
        (e.cause.label, e.op.name, e.ns / 1e3, 100 * lost.share(e.ns), cite(e.op.place))
        for e in entries
    ]
    return Table("Causes, op by op", columns, rows, [entry.task for entry in entries])


def compare_ledgers(ours: Totals, other: Totals) -> Table:
    """The changes add up to that of the step. A positive one means that ours is slower."""
    rows = []
    if (mine := ledger(ours)) and (theirs := ledger(other)):
        pairs = {"floor": (mine.floor_ns, theirs.floor_ns)}
        pairs |= {cause.label: (mine.ns(cause), theirs.ns(cause)) for cause in Cause}
        rows = [(name, a / 1e3, b / 1e3, (a - b) / 1e3) for name, (a, b) in pairs.items() if a or b]
    rows.sort(key=lambda row: -abs(row[-1]))
    columns = Column("us", "this"), Column("other_us", "other")
    change = Column("change_us", "change", "+z,.1f")
    return Table("Against the other's ledger", (_CAUSE, *columns, change), rows, [None] * len(rows))


def bound_text(totals: Totals) -> str:
    """Empty for steps that have no bound, and for those of one row, whose bound is the floor."""
    if totals.timeline.kind.rows == 1 or not (bound := mean_bound(totals)):
        return ""
    if bound.flops_ns is None:
        return "This GPU's peak FLOP/s is not known, so the floor is the step's only bound."
    return (
        f"Its bytes need {microseconds(bound.floor_ns)} and its FLOPs "
        f"{microseconds(bound.flops_ns)}, so it takes {totals.step_ns / bound.ns:.2f} x its bound "
        f"of {microseconds(bound.ns)}."
    )
