"""The tab that says where the time went."""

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
    found: tuple[Finding, ...] = ()

    def compose(self) -> ComposeResult:
        yield Static(id="hang")
        yield OptionList()
        yield Static(id="limits")
        yield Static(id="states")

    def show(self, totals: Totals, found: list[Finding], palette: Palette) -> None:
        self.found, hang = tuple(found), self.query_one("#hang", Static)
        hang.display = bool(lines := hang_lines(totals.timeline))
        hang.update(plain("Hang: ", f"bold {palette.alert}") + plain("\n".join(lines)))
        options = self.query_one(OptionList).clear_options()
        options.add_options(plain(f"{n}. {finding.text}\n") for n, finding in enumerate(found, 1))
        options.highlighted = 0 if found else None
        on_the_floor, limits = advice_on_the_floor(totals), self.query_one("#limits", Static)
        notes = [bound_text(totals), on_the_floor.text if on_the_floor else ""]
        limits.display = any(notes)
        limits.update(plain(" ".join(filter(None, notes)) + "\n"))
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
