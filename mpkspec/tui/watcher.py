"""The lines that appear once a spec's file is saved: what the edit changed, or what is wrong."""

from typing import TYPE_CHECKING

from rich.text import Text
from textual.message import Message
from textual.widgets import Static

from mpkspec.errors import MpkspecError
from mpkspec.trace.format import Trace
from mpkspec.trace.totals import Totals
from mpkspec.trace.views.edits import changed_lines, effect_text
from mpkspec.tui.look import plain

if TYPE_CHECKING:  # a trace opens faster without the compiler
    from mpkspec.tools.watched_spec import WatchedSpec

_POLL_S = 0.3
_CHANGES_LISTED = 2


def _edit_text(before: Trace, after: Trace) -> Text:
    totals = Totals(before.timelines[0]), Totals(after.timelines[0])
    effect, lines = effect_text(*totals), changed_lines(*totals, _CHANGES_LISTED)
    return Text("\n").join([plain(f"Saved: {effect}", "bold"), *map(plain, lines)])


class Reloaded(Message):
    def __init__(self, before: Trace, after: Trace) -> None:
        super().__init__()
        self.before, self.after = before, after


class Watcher(Static):
    DEFAULT_CSS = """
    Watcher { display: none; max-height: 8; background: $panel; }
    Watcher { text-wrap: nowrap; text-overflow: ellipsis; }
    Watcher.wrong { color: $text-error; text-wrap: wrap; }
    """

    def __init__(self, spec: "WatchedSpec") -> None:
        super().__init__()
        self._spec, self._is_busy = spec, False
        self._last_edit = Text()

    def on_mount(self) -> None:
        self.set_interval(_POLL_S, self.look)

    def _say(self, words: Text, is_wrong: bool = False) -> None:
        self.display = bool(words)
        self.set_class(is_wrong, "wrong").update(words)

    def look(self) -> None:
        """One reload runs at a time. A save during it is seen afterwards."""
        if not self._is_busy and self._spec.was_saved():
            self._is_busy = True
            self._say(plain("Saved: simulating..."))
            self.run_worker(self._reload, thread=True)

    def _reload(self) -> None:
        before, problem = self._spec.trace, None
        try:
            after = self._spec.reload()
        except MpkspecError as error:
            problem = plain(f"Still showing the last version that was valid.\n{error.report()}")
        else:
            if after.manifest.sources != before.manifest.sources:
                self._last_edit = _edit_text(before, after)
                self.post_message(Reloaded(before, after))
        if self.app.is_running:
            self.app.call_from_thread(self._say, problem or self._last_edit, bool(problem))
        self._is_busy = False
