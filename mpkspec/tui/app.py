"""The viewer: its tabs, and the step that they all show."""

import gc
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Static, TabbedContent, TabPane

from mpkspec.trace.analysis import search
from mpkspec.trace.analysis.selection import choose_timeline, counterpart
from mpkspec.trace.findings import Finding, findings
from mpkspec.trace.format import Timeline, Trace
from mpkspec.trace.ledger.accounts import ledger
from mpkspec.trace.ledger.causes import Ledger
from mpkspec.trace.run.steps import has_run
from mpkspec.trace.step import Step
from mpkspec.trace.totals import Totals
from mpkspec.trace.views import tables
from mpkspec.trace.views.sentences import NO_TOTALS, exchanges_text, hang_lines, headline
from mpkspec.tui import captions
from mpkspec.tui.compare_view import CompareView
from mpkspec.tui.dialogs import Help, Prompt, Source
from mpkspec.tui.findings_view import FindingsView
from mpkspec.tui.ledger_view import LedgerView
from mpkspec.tui.legend import Legend, op_entries, state_entries
from mpkspec.tui.look import DARK, LIGHT, Palette, plain, terminal_theme
from mpkspec.tui.run_tab import RunTab
from mpkspec.tui.run_view import OpenStep
from mpkspec.tui.table_view import GoTo, TableView
from mpkspec.tui.timeline import TimelineView
from mpkspec.tui.watcher import Reloaded, Watcher
from mpkspec.tui.what_if_view import WhatIfView

if TYPE_CHECKING:
    from mpkspec.tools.watched_spec import WatchedSpec

_SORTING = "s sort  r reverse  enter show  m mean or one step"
_KEYS = {
    "Timeline": "wasd move  o lanes  b blame  c critical  y source  [ ] step  / find",
    "Findings": "enter show  m mean or one step",
    "Ops": f"{_SORTING}  g group",
    "Stalls": _SORTING,
    "SMs": _SORTING,
    "Compare": _SORTING,
    "What-if": "enter ask your own  s sort",
    "Puts": _SORTING,
    "Ledger": "enter show  m mean or one step",
    "Run": "wasd move  ↑↓ request  n slowest  f its wait  , . step  enter its SMs",
}
_TAB_KEYS = dict(zip(_KEYS, "12345678LR", strict=True))
_PICTURES = ("Timeline", "Run")
_GROUPINGS = (tables.by_op, tables.by_line, tables.by_layer)


class Viewer(App[None]):
    ENABLE_COMMAND_PALETTE = False
    TITLE = "mpkspec"
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (96, "wide")]  # noqa: RUF012
    CSS = """
    #title, #keys { height: 1; text-wrap: nowrap; text-overflow: ellipsis; }
    #title, #keys { background: $panel; }
    TabbedContent, TabPane, ContentSwitcher, Zoomable, DataTable, FindingsView { height: 1fr; }
    ContentTabs, ContentTabs #tabs-list { height: 1; }
    .narrow ContentTabs ContentTab { padding: 0 1 0 0; }
    ContentTabs Underline { display: none; }
    ContentTabs ContentTab.-active { text-style: bold reverse; }
    #details { height: 5; background: $surface; text-overflow: ellipsis; }
    #details.task { text-wrap: nowrap; }
    .caption { color: $text-muted; max-height: 3; }
    OptionList, OptionList:focus { height: auto; max-height: 99; border: none; margin-top: 1; }
    * { scrollbar-size: 1 1; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(key, f"tab('{name}')") for name, key in _TAB_KEYS.items()),
        Binding("left_square_bracket", "step(-1)"),
        Binding("right_square_bracket", "step(1)"),
        Binding("slash", "search"),
        Binding("n", "match(1)"),
        Binding("N", "match(-1)"),
        Binding("y", "source"),
        Binding("g", "group"),
        Binding("m", "mean"),
        Binding("t", "toggle_dark"),
        Binding("question_mark", "help"),
        Binding("q,ctrl+c", "quit"),
    ]

    def __init__(
        self,
        trace: Trace,
        other: Trace | None = None,
        watched: "WatchedSpec | None" = None,
        first_tab: str = "Timeline",
    ) -> None:
        """Without `other`, a watched spec is compared with its version before."""
        super().__init__()
        self.other, self._has_own_other, self._first_tab = other, other is not None, first_tab
        self.view = TimelineView(self._take(trace))
        self.run_tab = RunTab(trace) if has_run(trace) else None
        self.watcher = Watcher(watched) if watched else None
        self.states_legend, self.ops_legend = Legend(gap="  "), Legend(gap=" ")
        self.totals: Totals | None = None
        self.other_totals: Totals | None = None
        self.found: list[Finding] = []
        self.ledger: Ledger | None = None
        self.shows_mean, self.grouping = True, 0
        self.matches: list[int] = []

    def _take(self, trace: Trace) -> Step:
        """Lists the trace's steps in order of time, and returns the one to open on."""
        self.has_ranks = trace.manifest.ranks > 1
        steps = [(t, index) for t in trace.timelines for index in range(len(t.steps))]
        self.steps = sorted(steps, key=lambda step: step[0].end_ns(step[1]))
        first = choose_timeline(trace)
        return Step(first, len(first.steps) - 1)

    @property
    def step(self) -> Step:
        return self.view.step

    @property
    def palette(self) -> Palette:
        return DARK if self.current_theme.dark else LIGHT

    def compose(self) -> ComposeResult:
        yield Static(id="title")
        bodies = {
            "Timeline": (self.view, self.states_legend, self.ops_legend, Static(id="details")),
            "Findings": (FindingsView(),),
            **{name: (TableView(name.lower()),) for name in ("Ops", "Stalls", "SMs")},
            "Compare": (CompareView(),),
            "What-if": (WhatIfView("what-if"),),
            "Puts": (TableView("puts"),),
            "Ledger": (LedgerView("ledger"),),
            **({"Run": (self.run_tab,)} if self.run_tab else {}),
        }
        with TabbedContent(initial=self._first_tab):
            for name, body in bodies.items():
                caption = () if name in _PICTURES else (Static("Adding up...", classes="caption"),)
                yield TabPane(f"{_TAB_KEYS[name]} {name}", *caption, *body, id=name)
        if self.watcher:
            yield self.watcher
        yield Static(id="keys")

    def on_mount(self) -> None:
        self.main = self.screen
        self.theme = terminal_theme()
        self.theme_changed_signal.subscribe(self, lambda _: self._recolour())
        self._offer_puts()
        self._recolour()
        self._frame_at_first()
        self._analyse()
        gc.freeze()  # or a full collection would now and then stall a frame for 80 ms

    @property
    def tab(self) -> str:
        return self.main.query_one(TabbedContent).active or self._first_tab

    def _offer_puts(self) -> None:
        tabs = self.main.query_one(TabbedContent)
        if self.tab == "Puts" and not self.has_ranks:
            self.action_tab("Timeline")
        (tabs.show_tab if self.has_ranks else tabs.hide_tab)("Puts")

    def on_reloaded(self, message: Reloaded) -> None:
        self.other = self.other if self._has_own_other else message.before
        self._show_step(self._take(message.after))
        self._offer_puts()

    def _say(self, selector: str, words: Text) -> None:
        self.main.query_one(selector, Static).update(words)

    # ---- The timeline

    def _frame_at_first(self) -> None:
        """On the hang if there was one, and else on a layer from the middle."""
        timeline, step = self.step.timeline, self.step
        layers = [op.layer for op in timeline.manifest.ops if op.layer is not None]
        if timeline.hang and timeline.hang.waits:
            task = min(wait.task for wait in timeline.hang.waits)
            self.view.frame(float(step.free[task]), step.length_ns, margin=1)
        elif layers:
            middle = np.array(
                [op.layer == layers[len(layers) // 2] for op in timeline.manifest.ops]
            )
            own = middle[timeline.tasks.op]
            self.view.frame(
                float(step.runnable[own].min()), float(step.ended[own].max()), margin=0.05
            )

    def _recolour(self) -> None:
        self.view.set_palette(self.palette)
        if self.run_tab:
            self.run_tab.set_palette(self.palette)
        self.on_zoomable_selected()
        self._fill_tab()

    def _entitle(self) -> None:
        run_tab = self.run_tab if self.tab == "Run" else None
        self._say("#title", run_tab.title if run_tab else captions.title(self.step))

    def on_zoomable_selected(self) -> None:
        task, step = self.view.selected, self.step
        self._entitle()
        self.states_legend.show(state_entries(step, self.palette, self.view.shows_critical))
        self.ops_legend.show(op_entries(step.timeline.manifest, self.palette))
        self.main.query_one("#details").set_class(task is not None, "task")
        if task is not None:
            self._say("#details", captions.task_details(step, task, self.palette))
        elif step.hung:
            self._say("#details", plain("Hang: " + "\n".join(hang_lines(step.timeline))))
        else:
            finding = "".join(f"{finding.text}\n" for finding in self.found[:1])
            hint = "Click a task or press enter to select one. Tab 2 has more findings."
            hint += "\nR shows the whole run, with its requests." * bool(self.run_tab)
            self._say("#details", plain(finding) + plain(hint, self.palette.muted))

    def on_go_to(self, message: GoTo) -> None:
        self.action_tab("Timeline")
        self.view.go_to(message.task)

    def action_step(self, direction: int) -> None:
        before = self.step
        at = self.steps.index((before.timeline, before.index)) + direction
        if 0 <= at < len(self.steps):
            self._show_step(Step(*self.steps[at]))

    def on_open_step(self, message: OpenStep) -> None:
        """The tables are then of that step alone."""
        self.shows_mean, before = False, self.step
        self._show_step(Step(message.timeline, message.index))
        if self.step.timeline is not before.timeline:
            self._frame_at_first()
        self.action_tab("Timeline")

    def _show_step(self, step: Step) -> None:
        is_other_bucket = step.timeline is not self.step.timeline
        self.view.show_step(step)
        if self.run_tab and self.tab != "Run":
            self.run_tab.follow(step)
        if is_other_bucket:
            self.matches = []
        if is_other_bucket or not self.shows_mean:
            self._analyse()

    def action_search(self) -> None:
        def find(query: str | None) -> None:
            if query:
                self.matches = search.search(self.step, query).tolist()
                self.view.selected = None
                self.action_match(1)

        self.push_screen(Prompt("Find", search.HINT), find)

    def action_match(self, direction: int) -> None:
        if not self.matches:
            self.notify("Nothing matches. Press / to search.", severity="warning")
            return
        selected = self.view.selected
        at = self.matches.index(selected) + direction if selected in self.matches else 0
        self.on_go_to(GoTo(self.matches[at % len(self.matches)]))

    def action_source(self) -> None:
        if self.view.selected is None:
            self.view.action_select_middle()
        if (task := self.view.selected) is not None:
            self.push_screen(Source(self.step.timeline, task))

    def action_help(self) -> None:
        self.push_screen(Help(self.has_ranks, self.tab == "Run"))

    # ---- The other tabs

    def _analyse(self) -> None:
        self.totals, self.found = None, []
        self._wanted = self.step.timeline, None if self.shows_mean else [self.step.index]
        self.run_worker(partial(self._add_up, self._wanted), thread=True)

    def _add_up(self, wanted: tuple[Timeline, list[int] | None]) -> None:
        totals = Totals(*wanted)
        theirs = counterpart(self.other, wanted[0].kind.name) if self.other else None
        other_totals = Totals(theirs) if theirs else None
        found, accounts = findings(totals), ledger(totals)

        def deliver() -> None:
            if wanted is self._wanted:
                self.totals, self.other_totals, self.found = totals, other_totals, found
                self.ledger = accounts
                self.on_zoomable_selected()
                self._fill_tab()

        if self.is_running:
            self.call_from_thread(deliver)

    def _fill_table(self, name: str, totals: Totals) -> str:
        """Returns the caption."""
        view = self.main.query_one(f"#{name.lower()}", TableView)
        if isinstance(view, WhatIfView):
            return view.show_answers(totals)
        if isinstance(view, LedgerView):
            return view.show_ledger(totals, self.ledger)
        if name == "Compare":
            return self.main.query_one(CompareView).show(totals, self.other_totals)
        if totals.hung:
            view.show_nothing()
            return NO_TOTALS
        if name == "Puts":
            view.show(tables.exchanges(totals))
            return f"In µs a step. {exchanges_text(totals)}"
        build = {"Ops": _GROUPINGS[self.grouping], "Stalls": tables.stalls, "SMs": tables.by_sm}
        view.show(build[name](totals))
        return f"{view.table.title}, in µs. {headline(totals)}"

    def _fill_tab(self) -> None:
        name = self.tab
        self._entitle()
        self._say("#keys", plain("? help  ", "bold") + plain(_KEYS[name], "not bold"))
        if name in _PICTURES or self.totals is None:
            return
        if name == "Findings":
            self.main.query_one(FindingsView).show(self.totals, self.found, self.palette)
        caption = (
            headline(self.totals) if name == "Findings" else self._fill_table(name, self.totals)
        )
        self._say(f"#{name} .caption", plain(caption))

    def on_tabbed_content_tab_activated(self, event: TabbedContent.TabActivated) -> None:
        self._fill_tab()
        event.pane.query("Zoomable, TableView, OptionList").first().focus()

    def action_tab(self, name: str) -> None:
        tabs = self.main.query_one(TabbedContent)
        if name == "Run" and not self.run_tab:
            self.notify("A simulation has no requests, and nor has a trace of version 1.")
        elif tabs.active != name and (self.has_ranks or name != "Puts"):
            self.main.set_focus(None)  # or the focused widget would bring its own tab back
            tabs.active = name

    def action_group(self) -> None:
        self.grouping = (self.grouping + 1) % len(_GROUPINGS)
        self._fill_tab()

    def action_mean(self) -> None:
        self.shows_mean = not self.shows_mean
        self._analyse()
