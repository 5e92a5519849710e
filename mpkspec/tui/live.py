"""The screen of a running server: its load, and a key that captures its next steps."""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, TypeVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Static

from mpkspec.errors import MpkspecError
from mpkspec.tools.attach import Attachment
from mpkspec.trace import remote
from mpkspec.trace.file import save_trace
from mpkspec.trace.format import Trace
from mpkspec.tui.look import DARK, HEIGHTS, LIGHT, plain, terminal_theme

T = TypeVar("T")

_POLL_S, _SAMPLES_KEPT = 1, 400
_LENGTHS_S = (0.2, 0.5, 1, remote.DEFAULT_S, 5, remote.MOST_S)
_NAME_COLUMNS, _NUMBER_COLUMNS = 17, 9
_KEYS = "c capture {:g} s  + - longer, shorter  {}t light or dark  q quit"


def readings(before: remote.Load, now: remote.Load) -> dict[str, float | None]:
    """None where nothing has happened to measure."""
    seconds = now.clock_s - before.clock_s
    prompt_tokens = now.prompt_tokens - before.prompt_tokens
    cached_tokens = now.cached_tokens - before.cached_tokens
    firsts, firsts_s = (
        now.first_tokens - before.first_tokens,
        now.first_tokens_s - before.first_tokens_s,
    )
    return {
        "running": now.running,
        "queued": now.waiting,
        "KV pages used, %": 100 * now.kv_pages_used / now.kv_pages if now.kv_pages else None,
        "steps/s": (now.steps - before.steps) / seconds,
        "new tokens/s": (now.new_tokens - before.new_tokens) / seconds,
        "prompt tokens/s": prompt_tokens / seconds,
        "cache hits, %": 100 * cached_tokens / prompt_tokens if prompt_tokens else None,
        "first token, ms": 1e3 * firsts_s / firsts if firsts else None,
    }


@dataclass
class Attached:
    """What lasts while the viewer shows a capture."""

    server: Attachment
    load: remote.Load  # the latest
    history: deque[dict[str, float | None]] = field(
        default_factory=lambda: deque(maxlen=_SAMPLES_KEPT)
    )
    seconds: float = remote.DEFAULT_S
    capture: Trace | None = None

    def add(self, load: remote.Load) -> None:
        if load.clock_s > self.load.clock_s and load.steps >= self.load.steps:  # or it restarted
            self.history.append(readings(self.load, load))
        self.load = load


class Live(App[Trace]):
    """It ends with a trace to show, or with None to quit."""

    ENABLE_COMMAND_PALETTE = False
    TITLE = "mpkspec"
    CSS = """
    #title, #keys { height: 1; background: $panel; }
    #title, #keys, #charts { text-wrap: nowrap; text-overflow: ellipsis; }
    #charts { height: 1fr; padding-top: 1; }
    #status { height: 3; background: $surface; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("c", "capture"),
        Binding("plus,equals_sign", "length(1)"),
        Binding("minus", "length(-1)"),
        Binding("v", "view"),
        Binding("s", "save"),
        Binding("t", "toggle_dark"),
        Binding("q,ctrl+c", "quit"),
    ]

    def __init__(self, attached: Attached) -> None:
        super().__init__()
        self.attached, self.is_polling, self.is_capturing = attached, False, False
        self._status, self._problem = "", ""

    def compose(self) -> ComposeResult:
        yield from (Static(id=name) for name in ("title", "charts", "status", "keys"))

    def on_mount(self) -> None:
        self.theme = terminal_theme()
        self.theme_changed_signal.subscribe(self, lambda _: self._draw())
        self.set_interval(_POLL_S, self.poll)
        self.poll()

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def _chart(self, name: str, colour: str) -> Text:
        """The newest is on the right."""
        columns = max(1, self.size.width - _NAME_COLUMNS - 2 * _NUMBER_COLUMNS - 3)
        shown = [sample[name] for sample in self.attached.history][-columns:]
        most = max(filter(None, shown), default=0)
        heights = (math.ceil(n / most * len(HEIGHTS)) if n and n > 0 else 0 for n in shown)
        now = "" if not shown or shown[-1] is None else f"{shown[-1]:,.0f}"
        return Text.assemble(
            f" {name:<{_NAME_COLUMNS}}",
            (f"{now:>{_NUMBER_COLUMNS}} ", "bold"),
            ("".join(f" {HEIGHTS}"[height] for height in heights).rjust(columns), colour),
            (f"≤{most:,.0f}".rjust(_NUMBER_COLUMNS), "dim"),
        )

    def _draw(self) -> None:
        attached, palette = self.attached, DARK if self.current_theme.dark else LIGHT
        load, names = attached.load, attached.history[-1] if attached.history else {}
        title = " LIVE ", load.model, attached.server.url, load.device
        looks = "bold reverse", "bold", "", "dim"
        charts = [self._chart(name, palette.op(number)) for number, name in enumerate(names)]
        hint = "A column is a second. A capture opens in the viewer, and q there comes back."
        for name, words in {
            "title": Text("  ").join(map(plain, title, looks)),
            "charts": Text("\n" * (1 + (self.size.height >= 2 * len(charts) + 5))).join(charts),
            "status": Text.assemble(
                plain(self._problem, palette.alert), plain(self._status or hint)
            ),
            "keys": plain(
                _KEYS.format(attached.seconds, "v view  s save  " * bool(attached.capture))
            ),
        }.items():
            self.query_one(f"#{name}", Static).update(words)

    def _ask(self, question: Callable[[], T], then: Callable[[T | MpkspecError], None]) -> None:
        """In a daemon thread: quitting would wait for a Textual worker, and so for the server."""

        def run() -> None:
            try:
                answer: T | MpkspecError = question()
            except MpkspecError as error:
                answer = error
            with suppress(RuntimeError):  # the screen has closed
                self.call_later(then, answer)

        threading.Thread(target=run, daemon=True).start()

    def poll(self) -> None:
        def take(answer: remote.Load | MpkspecError) -> None:
            self.is_polling, self._problem = False, ""
            if isinstance(answer, MpkspecError):
                self._problem = f"{answer}\n"
            else:
                self.attached.add(answer)
            self._draw()

        if not self.is_polling:
            self.is_polling = True
            self._ask(self.attached.server.load, take)

    def _say(self, status: str) -> None:
        self._status = status
        self._draw()

    def action_capture(self) -> None:
        def take(answer: Trace | MpkspecError) -> None:
            self.is_capturing = False
            if isinstance(answer, MpkspecError):
                self._say(f"Nothing was captured: {answer}")
            else:
                self.attached.capture = answer
                self.action_view()

        if not self.is_capturing:
            self.is_capturing, seconds = True, self.attached.seconds
            self._say(f"Capturing {seconds:g} s from the server's next step...")
            self._ask(lambda: self.attached.server.capture(seconds), take)

    def action_length(self, direction: int) -> None:
        at = _LENGTHS_S.index(self.attached.seconds) + direction
        self.attached.seconds = _LENGTHS_S[min(max(at, 0), len(_LENGTHS_S) - 1)]
        self._draw()

    def action_view(self) -> None:
        if self.attached.capture:
            self.exit(self.attached.capture)

    def action_save(self) -> None:
        if self.attached.capture:
            paths = (Path(f"capture-{number}.mpktrace") for number in itertools.count(1))
            path = next(path for path in paths if not path.exists())
            try:
                save_trace(self.attached.capture, path)
                self._say(f"Saved {path}, which `mpkspec report` and `mpkspec view` open.")
            except MpkspecError as error:
                self._say(error.report())
