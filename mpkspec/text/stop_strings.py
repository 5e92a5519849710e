"""Ends streamed text before a stop string."""

from collections.abc import Sequence


def _possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts; `len(text)` if there is none."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at


class StopFilter:
    """Passes text on, holding back whatever may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.stopped = False

    def push(self, piece: str, last: bool = False) -> str:
        """The text that is now safe to show. Nothing is held back after the `last` piece."""
        if self.stopped:
            return ""
        text = self._held + piece
        if matches := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(matches)]
        starts = () if last else (_possible_start(text, stop) for stop in self._stops)
        safe = min(starts, default=len(text))
        self._held = text[safe:]
        return text[:safe]
