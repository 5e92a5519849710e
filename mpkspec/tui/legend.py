"""What the timeline's glyphs and colours stand for."""

from rich.text import Text
from textual.geometry import Size
from textual.widget import Widget

from mpkspec.trace.colours import op_colour
from mpkspec.trace.format import Manifest
from mpkspec.trace.step import State, Step, shown
from mpkspec.tui.look import GLYPHS, PUT, Palette, plain

_MOST_LINES, _MORE = 2, "…"


class Legend(Widget):
    """Breaks lines only between entries. Wrapped text would break even at a no-break space."""

    DEFAULT_CSS = "Legend { height: auto; text-wrap: nowrap; }"

    def __init__(self, gap: str) -> None:
        super().__init__()
        self._gap, self._entries = Text(gap), list[Text]()

    def show(self, entries: list[Text]) -> None:
        if entries != self._entries:
            self._entries = entries
            self.refresh(layout=True)

    def _lines(self, width: int) -> list[Text]:
        rows: list[list[Text]] = []
        for entry in self._entries:
            if rows and self._gap.join([*rows[-1], entry]).cell_len <= width:
                rows[-1].append(entry)
            elif len(rows) < _MOST_LINES:
                rows.append([entry])
            else:
                has_room = self._gap.join([*rows[-1], Text(_MORE)]).cell_len <= width
                rows[-1][len(rows[-1]) - (not has_room) :] = [Text(_MORE)]
                break
        return [self._gap.join(row) for row in rows]

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return max(1, len(self._lines(width)))

    def render(self) -> Text:
        return Text("\n").join(self._lines(self.size.width))


def state_entries(step: Step, palette: Palette, shows_critical: bool) -> list[Text]:
    """With each state's share of the step."""
    shares, entries = step.by_sm.mean(axis=0) / step.length_ns, []
    for state in shown(GLYPHS, step.timeline):
        colour = palette.ink if state >= State.WORKING else palette.stall(state)
        swatch = f"{GLYPHS[state]} ".lstrip()
        entries.append(Text.assemble((swatch, colour), f"{state.label} {shares[state]:.0%}"))
    if step.timeline.manifest.ranks > 1:
        entries.append(Text.assemble((PUT, palette.link), " put"))
    return entries + [Text.assemble((" critical ", "reverse"))] * shows_critical


def op_entries(manifest: Manifest, palette: Palette) -> list[Text]:
    return [
        Text.assemble((GLYPHS[State.WORKING], palette.op(op_colour(name))), plain(f" {name}"))
        for name in manifest.op_names
    ]
