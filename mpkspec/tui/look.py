"""Colours and glyphs. A state has a glyph of its own, so that it shows without colour."""

import os
from dataclasses import dataclass

from rich.text import Text

from mpkspec.errors import printable
from mpkspec.trace.colours import ON_DARK, ON_LIGHT
from mpkspec.trace.step import State

GLYPHS = {
    State.WORKING: "▇",
    State.STARVED: "░",
    State.WAITING: "·",
    State.HANDOFF: "»",
    State.COMMUNICATION: "≈",
    State.IDLE: " ",
}
PUT = "↑"  # where a task that puts has ended
HEIGHTS = "▁▂▃▄▅▆▇"  # the share of a row's SMs that are running


@dataclass(frozen=True)
class Palette:
    ops: tuple[str, ...]
    ink: str
    muted: str
    faint: str
    alert: str
    link: str

    def op(self, colour: int) -> str:
        return self.ops[colour]

    def stall(self, state: State) -> str:
        return {State.HANDOFF: self.alert, State.COMMUNICATION: self.link}.get(state, self.muted)


DARK = Palette(
    ON_DARK,
    ink="#ffffff",
    muted="#8b94a1",
    faint="#454c57",
    alert="#ff5f5f",
    link="#ff4dff",
)
LIGHT = Palette(
    ON_LIGHT,
    ink="#000000",
    muted="#5d6673",
    faint="#b4b9c0",
    alert="#d11a1a",
    link="#b800b8",
)


def terminal_theme() -> str:
    """Some terminals put their colours' numbers in COLORFGBG, the background's last."""
    is_light = os.environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15")
    return "textual-light" if is_light else "textual-dark"


def plain(words: str, look: str = "") -> Text:
    """Whatever a trace holds stays text: no markup, and no control characters."""
    return Text(printable(words).encode(errors="replace").decode(), look)
