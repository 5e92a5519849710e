"""Packs the layers' states into pages of one size, so that a single pool serves them all.

States with one window need the same tokens at the same time, so they can share pages. Each such
kind is cut into groups that fill a page, and each group has a page table for every sequence.
"""

from collections.abc import Iterable, Sequence

from mpkspec.ir.layout import ceil_div
from mpkspec.ir.state import State, StatePlace

_MOST_WASTE = 0.15  # of any kind's pages


def _filled(states: Sequence[State], page_bytes: int) -> list[list[State]]:
    groups: list[list[State]] = []
    room = 0
    for state in states:
        if state.page_bytes > room:
            groups.append([])
            room = page_bytes
        groups[-1].append(state)
        room -= state.page_bytes
    return groups


def _page_bytes(kinds: list[list[State]]) -> int:
    """The largest that wastes little, as fewer pages are less work for the host."""

    def waste(page_bytes: int) -> float:
        used = (sum(s.page_bytes for s in kind) / len(_filled(kind, page_bytes)) for kind in kinds)
        return 1 - min(used) / page_bytes

    least = max(state.page_bytes for kind in kinds for state in kind)
    sizes = {
        max(least, sum(state.page_bytes for state in kind[: ceil_div(len(kind), groups)]))
        for kind in kinds
        for groups in range(1, len(kind) + 1)
    }
    return min(sizes, key=lambda size: (max(waste(size), _MOST_WASTE), -size))


def place_states(
    states: Iterable[State],
) -> tuple[dict[State, StatePlace], tuple[int | None, ...], int]:
    """Gives each state's place, each group's window, and the bytes of a page."""
    by_window: dict[int | None, list[State]] = {}
    for state in dict.fromkeys(states):
        by_window.setdefault(state.window, []).append(state)
    if not by_window:
        return {}, (), 0
    page_bytes = _page_bytes(list(by_window.values()))
    groups = [group for kind in by_window.values() for group in _filled(kind, page_bytes)]
    places = {}
    for number, group in enumerate(groups):
        offset_bytes = 0
        for state in group:
            places[state] = StatePlace(number, offset_bytes)
            offset_bytes += state.page_bytes
    return places, tuple(group[0].window for group in groups), page_bytes
