"""Packs the layers' states into pages of one size, so that a single pool serves them all.

States with one window need the same tokens at the same time, so they can share pages. Each such
kind is cut into groups that fill a page, and each group has a page table for every sequence.
States of a fixed size have one more page table between them.
"""

from collections.abc import Iterable, Sequence

from mpkspec.ir.layout import ceil_div
from mpkspec.ir.state import FixedState, KvCache, StatePlace

_MOST_WASTE = 0.15  # of any kind's pages
_MOST_FIXED_PAGES = 1024  # about, of a sequence; each is an entry of the command that admits it


def _filled(states: Sequence[KvCache], page_bytes: int) -> list[list[KvCache]]:
    groups: list[list[KvCache]] = []
    room = 0
    for state in states:
        if state.page_bytes > room:
            groups.append([])
            room = page_bytes
        groups[-1].append(state)
        room -= state.page_bytes
    return groups


def _page_bytes(kinds: list[list[KvCache]]) -> int:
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
    states: Iterable[KvCache], least_page_bytes: int = 0
) -> tuple[dict[KvCache, StatePlace], tuple[int | None, ...], int]:
    """Gives each state's place, each group's window, and the bytes of a page."""
    by_window: dict[int | None, list[KvCache]] = {}
    for state in dict.fromkeys(states):
        by_window.setdefault(state.window, []).append(state)
    if not by_window:
        return {}, (), least_page_bytes
    page_bytes = max(least_page_bytes, _page_bytes(list(by_window.values())))
    groups = [group for kind in by_window.values() for group in _filled(kind, page_bytes)]
    places = {}
    for number, group in enumerate(groups):
        offset_bytes = 0
        for state in group:
            places[state] = StatePlace(number, offset_bytes)
            offset_bytes += state.page_bytes
    return places, tuple(group[0].window for group in groups), page_bytes


def least_page_bytes(states: Sequence[FixedState]) -> int:
    """That holds any of their blocks, and all of them in few enough pages."""
    if not states:
        return 0
    largest = max(state.block_bytes for state in states)
    total = sum(state.blocks * state.block_bytes for state in states)
    return ceil_div(total, _MOST_FIXED_PAGES * largest) * largest


def place_fixed(states: Sequence[FixedState], page_bytes: int) -> tuple[dict[FixedState, int], int]:
    """Gives each state's first block, and a sequence's pages. A page has blocks of one size."""
    first_blocks, pages = {}, 0
    for block_bytes in dict.fromkeys(state.block_bytes for state in states):
        in_a_page = page_bytes // block_bytes
        block = pages * in_a_page
        for state in (state for state in states if state.block_bytes == block_bytes):
            first_blocks[state], block = block, block + state.blocks
        pages = ceil_div(block, in_a_page)
    return first_blocks, pages
