"""Draws groups of times as horizontal bars in an SVG."""

from typing import NamedTuple
from xml.sax.saxutils import escape

# The page shows through, so each colour must stand out from both white and near black.
_INK, _FLOOR, _BARS = "#737c87", "#e5484d", ("#2f81f7", "#8fa3b8", "#d4a03c")
_WIDTH, _LEFT, _RIGHT, _TOP = 760, 180, 56, 64  # px, as are all lengths
_BAR, _PITCH, _GAP = 14, 17, 30


class Group(NamedTuple):
    name: str
    times: dict[str, float]  # by series
    floor: float = 0  # for none


def _text(x, y, words, more=""):
    """`y` is the middle of the line."""
    return f'<text x="{x:.1f}" y="{y + 4:.1f}" {more}>{escape(words)}</text>'


def _box(x, y, width, colour):
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{_BAR}" rx="2" fill="{colour}"/>'


def _floor_mark(x, top, bottom):
    return f'<path d="M{x:.1f} {top}V{bottom}" stroke="{_FLOOR}" stroke-width="2"/>'


def _legend(title, colours, has_floors):
    yield _text(_LEFT, 14, title, 'font-size="14" font-weight="600"')
    x = _LEFT
    for name, colour in colours.items():
        yield _box(x, 32, _BAR, colour)
        yield _text(x + _BAR + 6, 32 + _BAR / 2, name)
        x += _BAR + 28 + 6.5 * len(name)  # about a letter's width
    if has_floors:
        yield _floor_mark(x + 1, 30, 34 + _BAR)
        yield _text(x + 9, 32 + _BAR / 2, "The floor that bandwidth sets")


def _group(group, top, longest, colours):
    bottom, scale = (
        top + _PITCH * (len(group.times) - 1) + _BAR,
        (_WIDTH - _LEFT - _RIGHT) / longest,
    )
    yield _text(_LEFT - 10, (top + bottom) / 2, group.name, 'text-anchor="end" font-weight="600"')
    for number, (series, time) in enumerate(group.times.items()):
        yield _box(_LEFT, y := top + number * _PITCH, time * scale, colours[series])
        yield _text(_LEFT + time * scale + 6, y + _BAR / 2, f"{time:.2f}")
    if group.floor:
        yield _floor_mark(x := _LEFT + group.floor * scale, top - 3, bottom + 3)
        style = f'text-anchor="middle" font-size="11" fill="{_FLOOR}"'
        yield _text(x, bottom + 11, f"{group.floor:.2f}", style)


def draw(title, groups, series, share_scale=True):
    """`series` names the bars, in the order of the legend."""
    colours, has_floors = dict(zip(series, _BARS, strict=False)), any(g.floor for g in groups)
    longest = [max(group.floor, *group.times.values()) for group in groups]
    shapes, top = list(_legend(title, colours, has_floors)), _TOP
    for group, own in zip(groups, longest, strict=True):
        shapes += _group(group, top, max(longest) if share_scale else own, colours)
        top += _PITCH * len(group.times) + (_GAP if has_floors else _GAP // 2)
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {top}" width="{_WIDTH}" '
        f'role="img" font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{_INK}">'
    )
    return "\n".join([head, f"<title>{escape(title)}</title>", *shapes, "</svg>", ""])
