"""The tab that says where the time went."""

from functools import partial
from threading import Lock

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import OptionList, Static

from mpkspec.trace.findings import Finding
from mpkspec.trace.ledger.advice import advice_on_the_floor
from mpkspec.trace.step import State, shown
from mpkspec.trace.totals import Totals
from mpkspec.trace.views.ledger_tables import bound_text
from mpkspec.trace.views.sentences import exchanges_text, hang_lines, microseconds
from mpkspec.tui.look import GLYPHS, Palette, plain
from mpkspec.tui.table_view import GoTo

_LINE_COLUMNS = 57  # for a label and its bar


class FindingsView(VerticalScroll, can_focus=False):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[Finding] = []
        self._totals: Totals | None = None
        self._simulating = Lock()

    def compose(self) -> ComposeResult:
        yield Static(id="hang")
        yield OptionList()
        yield Static(id="limits")
        yield Static(id="states")

    def show(self, totals: Totals, found: list[Finding], palette: Palette) -> None:
        hang = self.query_one("#hang", Static)
        hang.display = bool(lines := hang_lines(totals.timeline))
        hang.update(plain("Hang: ", f"bold {palette.alert}") + plain("\n".join(lines)))
        if totals is not self._totals:
            self._totals, self.found = totals, found
            texts = [f.text + " Simulating what to try..." * bool(f.advice.what_if) for f in found]
            on_the_floor = advice_on_the_floor(totals)
            self._list(totals, texts, [on_the_floor.text] if on_the_floor else [], highlighted=0)
            if any(finding.advice.what_if for finding in found):
                self.run_worker(partial(self._simulate_advice, totals), thread=True)
        self._show_states(totals, palette)

    def _list(
        self, totals: Totals, texts: list[str], notes: list[str], highlighted: int | None
    ) -> None:
        options = self.query_one(OptionList).clear_options()
        options.add_options(plain(f"{number}. {text}\n") for number, text in enumerate(texts, 1))
        options.highlighted = highlighted if texts else None
        sentences = " ".join(filter(None, [bound_text(totals), *notes]))
        limits = self.query_one("#limits", Static)
        limits.display = bool(sentences)
        limits.update(plain(f"{sentences}\n"))

    def _simulate_advice(self, totals: Totals) -> None:
        """Puts the report's words in the list. Steps that the user has passed by are skipped."""
        from mpkspec.tools.report import make_report  # a trace opens faster without the compiler

        with self._simulating:
            if totals is not self._totals or not self.app.is_running:
                return
            report = make_report(totals, (), None)
            texts, notes = report.finding_texts(), report.notes()

        def deliver() -> None:
            if totals is self._totals:
                self._list(totals, texts, notes, self.query_one(OptionList).highlighted)

        if self.app.is_running:
            self.app.call_from_thread(deliver)

    def _show_states(self, totals: Totals, palette: Palette) -> None:
        bars = Text.assemble(("Where an SM's time goes, on average", "bold"))
        states = shown(GLYPHS, totals.timeline)
        width = max(len(state.label) for state in states) + 1
        for state in states:
            glyph, ns = GLYPHS[state], totals.by_sm[:, state].mean()
            share = ns / totals.step_ns
            bars.append(f"\n{state.label:<{width}}{microseconds(ns):>12}{share:>7.1%} ")
            colour = (
                palette.op(0) if state in (State.WORKING, State.STARVED) else palette.stall(state)
            )
            bars.append((glyph.strip() or "_") * round(share * (_LINE_COLUMNS - width)), colour)
        if totals.exchanges:
            bars.append(f"\n\n{exchanges_text(totals)}")
        self.query_one("#states", Static).update("" if totals.hung else bars)

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        """The list takes the arrow keys, so its ends scroll the rest of the tab into view."""
        if event.option_index == 0:
            self.scroll_home(animate=False)
        elif event.option_index == len(self.found) - 1:
            self.scroll_end(animate=False)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.post_message(GoTo(self.found[event.option_index].task))
