"""Ends streamed text before a stop string."""

from bisect import bisect_left
from collections.abc import Collection, Sequence


def _possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts; `len(text)` if there is none."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at


class StopFilter:
    """Passes text on, holding back whatever may turn out to begin a stop string.

    Special tokens are never passed on. Only a stop string that spells one out can match them.
    """

    def __init__(self, stops: Sequence[str], special_tokens: Collection[str] = ()) -> None:
        self._stops = stops
        self._special_stops = [s for s in stops if any(token in s for token in special_tokens)]
        self._held = ""  # with the text of special tokens
        self._is_visible: list[bool] = []  # for each character of that
        self.stopped = False
        self.is_armed = True  # a match that ends while this is false does not count

    def push(self, piece: str, last: bool = False, special: bool = False) -> str:
        """The text that is now safe to show. Nothing is held back after the `last` piece."""
        if self.stopped:
            return ""
        if not self._stops:  # most requests have none, and each token's time counts
            return "" if special else piece
        whole, is_visible = self._held + piece, self._is_visible + [not special] * len(piece)
        visible_places = [place for place, visible in enumerate(is_visible) if visible]
        visible_text = "".join(whole[place] for place in visible_places)
        # A stop string, the text to search, and where that text's characters and end are in `whole`
        searches = [(stop, visible_text, [*visible_places, len(whole)]) for stop in self._stops]
        searches += [(stop, whole, [*range(len(whole) + 1)]) for stop in self._special_stops]
        ends = []
        for stop, text, places in searches if self.is_armed else ():
            searched = bisect_left(places, len(self._held))  # a new match must end past these
            if (at := text.find(stop, max(0, searched - len(stop) + 1))) >= 0:
                ends.append(places[at])
        self.stopped = bool(ends)
        if not (ends or last):
            ends = [places[_possible_start(text, stop)] for stop, text, places in searches]
        safe = min(ends, default=len(whole))
        self._held, self._is_visible = whole[safe:], is_visible[safe:]
        return visible_text[: sum(is_visible[:safe])]
