"""The tab that asks the simulator what changes would be worth."""

from functools import partial
from typing import TYPE_CHECKING, ClassVar

from textual.binding import Binding, BindingType
from textual.worker import get_current_worker

from mpkspec.errors import MpkspecError
from mpkspec.tools.what_if.question import USAGE
from mpkspec.trace.totals import Totals
from mpkspec.trace.views.sentences import headline
from mpkspec.trace.views.table import Column, Table
from mpkspec.tui.dialogs import Prompt
from mpkspec.tui.look import plain
from mpkspec.tui.table_view import TableView

if TYPE_CHECKING:  # a trace opens faster without the compiler
    from mpkspec.tools.what_if.oracle import Answer, Oracle

_MOST_OPS = 10
_COLUMNS = (
    Column("question", "what if", None),
    Column("after_us", "simulated, µs"),
    Column("per", "per", None),
    Column("change_us", "change, µs", "+z,.1f"),
    Column("change", "change", "+z.1%"),
)


def _usual_questions(totals: Totals) -> list[str]:
    timeline = totals.timeline
    costliest = sorted(totals.folds, key=lambda total: -total.cost_ns)[:_MOST_OPS]
    faster = dict.fromkeys(f"{total.ops[0].name}=2x" for total in costliest)
    links = ("link=free", "link=2x") * (timeline.manifest.gpus > 1)
    return ["handoffs=free", *links, *faster, f"sms={max(1, timeline.tasks.rank_sms // 2)}"]


class WhatIfView(TableView):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter,n", "ask")]

    oracle: "Oracle | None" = None

    def show_answers(self, totals: Totals) -> str:
        """Asks the usual questions, unless it has for these steps. Returns the caption."""
        from mpkspec.tools.what_if.oracle import Oracle

        oracle = Oracle(totals)
        if not (self.oracle and self.oracle.answers_as(oracle)):
            self.oracle = oracle
            self.show(Table("", _COLUMNS, [], []))
            if not oracle.refusal:
                self._ask(*_usual_questions(totals))
        simulated = f"SIMULATED for {oracle.profile.device}"
        return oracle.refusal or f"{simulated}. The trace: {headline(totals)}"

    def _ask(self, *questions: str | None) -> None:
        if self.oracle:
            self.run_worker(
                partial(self._answer, self.oracle, list(filter(None, questions))), thread=True
            )

    def _answer(self, oracle: "Oracle", questions: list[str]) -> None:
        for question in questions:
            try:
                answer = oracle.ask(question)
            except MpkspecError as error:
                self.notify(plain(error.report()).plain, severity="error", markup=False)
                continue
            if get_current_worker().is_cancelled or oracle is not self.oracle:
                return
            self.app.call_from_thread(self._add, answer)

    def _add(self, answer: "Answer") -> None:
        row = (
            answer.question,
            answer.after_ns / 1e3,
            "token" if answer.is_per_token else "step",
            answer.change_ns / 1e3,
            answer.change_ns / answer.before_ns,
        )
        self.show(Table("", _COLUMNS, [*self.table.rows, row], []))
        if answer.caveat:
            self.notify(answer.caveat, markup=False)

    def action_ask(self) -> None:
        self.app.push_screen(Prompt("What if (several with commas)", USAGE), self._ask)
