"""What opens over the viewer: the help, a task's source, and a line to type in."""

from typing import ClassVar

from rich.syntax import Syntax
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, Static

from mpkspec.trace.format import Op, Timeline
from mpkspec.tui.look import plain

_HELP = """\
Timeline                             Tasks
  w s, wheel     zoom in, out          click, enter  select; escape clears
  a d ← →, drag  pan                   , .  ↑ ↓      along the SM; other SMs
  ↑ ↓ page keys  scroll the SMs        b, backspace  to the blamed; and back
  0, f           fit step, task        y             its YAML and its CUDA
  o              all SMs, or lanes     /, n N        search; next, previous
  c              the critical path   Tables
  [ ]            step before, after    s S r, click  sort, and reverse
Anywhere                               enter         show in the timeline
  1 to 7, L, R   tabs                  g             ops, lines or layers
  t, q           light or dark; quit   m             mean, or this step alone
What an SM is doing
  ▇ working   on a task. A lower bar means that fewer of the row's SMs are
  ░ starved   of weights. Measured as a total, and drawn at the task's end
  · waiting   for a producer; the last one to end takes the blame
  » hand-off  the producers have ended, and their signal is on its way
    idle      with no task left in the step
  mem         is memory's estimated rate; a full bar is a streaming read's
Columns, in µs a step and as means over the SMs
  cost        working, starved and hand-off, plus the waits `blamed` on it
  floor       its bytes at full bandwidth. Look-ahead can bring cost below it
  critical    its part of the critical path"""
_RANKS_HELP = """
With several ranks
  ≈ communication   its own rank's producers have ended, and it awaits others'
  ↑ put             a task has stored its last result in every rank's memory
  8                 the tab of exchanges, with how much of each work hid"""
_RUN_HELP = """\
Moving about
  w s, wheel     zoom in, out          ↑ ↓, click    select a request
  a d ← →, drag  pan                   n N           the next slowest to start
  0, f           fit run, its wait     , .           the step before, after
  enter          the step's SMs        R             back here from any tab
What a request is doing
  · queued       it has no slot or no KV pages yet
  ░ waiting      it has them, but no rows in a running step
  ▇ prompt       a step runs its prompt, or after a preemption all its tokens
  ━ decoding     a step runs its latest token
  x preempted    it gave up its pages to an older request
  ◆ cache hit    the prefix cache had its first tokens
  ! cut short    it was cancelled, or failed
Beneath the requests
  prompt         the most rows of prompts in any step of the column
  decoding       likewise, the sequences that decode
  steps          ▇ has times for its SMs, ░ has none, and ▲ is selected"""


class _Sheet(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,y,question_mark", "dismiss")]
    DEFAULT_CSS = """
    _Sheet { align: center middle; }
    _Sheet > VerticalScroll {
        border: round $primary; background: $surface; height: auto; max-height: 100%;
        scrollbar-size: 1 1;
    }
    """


class Help(_Sheet):
    DEFAULT_CSS = "Help > VerticalScroll { width: 80; }"

    def __init__(self, has_ranks: bool, is_of_run: bool) -> None:
        super().__init__()
        self._words = _RUN_HELP if is_of_run else _HELP + _RANKS_HELP * has_ranks

    def compose(self) -> ComposeResult:
        words = Text(self._words)
        words.highlight_regex(r"(?m)^\S[^\n]*?(?= {3}|$)|(Tasks|Tables)$", "bold")
        box = VerticalScroll(Static(words))
        box.border_title = "Keys (escape closes)"
        yield box


def _spec_lines(timeline: Timeline, op: Op) -> Text:
    manifest, main = timeline.manifest, op.members[op.main]
    places = {m.place: ">" if m is main else " " for m in op.members} | dict.fromkeys(
        main.callers, "^"
    )
    width = max(len(manifest.cite(place)) for place in places)
    return Text("\n").join(
        plain(
            f"{mark} {manifest.cite(place):<{width}}  {manifest.line_text(place)}",
            {">": "bold", "^": "dim"}.get(mark, ""),
        )
        for place, mark in places.items()
    )


class Source(_Sheet):
    """The steps that fused into a task's op, the `use` that called them, and the code."""

    def __init__(self, timeline: Timeline, task: int) -> None:
        super().__init__()
        self.timeline, self.number = timeline, int(timeline.tasks.op[task])

    def compose(self) -> ComposeResult:
        kind, op = self.timeline.kind, self.timeline.manifest.ops[self.number]
        first, last = kind.op_lines[self.number]
        code = Syntax(
            plain("\n".join(kind.cuda.split("\n")[first - 1 : last])).plain,
            "cuda",
            theme="ansi_dark" if self.app.current_theme.dark else "ansi_light",
            line_numbers=True,
            start_line=first,
            word_wrap=True,
            highlight_lines={line for line, place in kind.line_map.items() if place == op.place},
        )
        box = VerticalScroll(Static(_spec_lines(self.timeline, op)), Static(), Static(code))
        box.border_title = plain(
            f"{op.name}: its YAML, and its lines of {kind.name}.cu (escape closes)"
        )
        box.border_subtitle = plain(self.timeline.manifest.provenance)
        yield box


class Prompt(ModalScreen[str | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss")]
    DEFAULT_CSS = "Prompt { align: center bottom; background: transparent; }"

    def __init__(self, title: str, hint: str) -> None:
        super().__init__()
        self._entry = Input(placeholder=hint, max_length=200)
        self._entry.border_title = title

    def compose(self) -> ComposeResult:
        yield self._entry

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value.strip() or None)
