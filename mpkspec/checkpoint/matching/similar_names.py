"""Finds the tensor names that look most like a given one."""

import difflib
import heapq
import re
from collections import defaultdict
from collections.abc import Collection, Iterable

_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")
_PATTERNS_COMPARED = 40
_LEAST_SIMILARITY = 0.5
_UNUSED_BONUS = 0.15  # a tensor that no step reads is likelier to be the one meant


def pattern_of(name: str) -> str:
    """The same for a tensor in every layer and every expert."""
    return _NUMBER.sub("#", name)


def _trigrams(text: str) -> set[str]:
    return {text[i : i + 3] for i in range(len(text) - 2)}


class SimilarNames:
    """Compares patterns, which are few however many layers and experts there are."""

    def __init__(self, names: Iterable[str], unused: Collection[str]) -> None:
        self._unused = unused
        self._by_pattern: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_pattern[pattern_of(name)].append(name)
        self._trigrams = {pattern: _trigrams(pattern) for pattern in self._by_pattern}

    def to(self, name: str, count: int = 3) -> list[str]:
        """The nearest first, and one name of a pattern at most."""
        wanted, numbers = pattern_of(name), [int(n) for n in _NUMBER.findall(name)]
        trigrams = _trigrams(wanted)

        def overlap(pattern: str) -> float:
            theirs = self._trigrams[pattern]
            return len(theirs & trigrams) / (len(theirs | trigrams) or 1)

        def distance(other: str) -> list[int]:
            return [abs(int(n) - m) for n, m in zip(_NUMBER.findall(other), numbers, strict=False)]

        scores = {}
        for pattern in heapq.nlargest(_PATTERNS_COMPARED, self._by_pattern, key=overlap):
            similarity = difflib.SequenceMatcher(None, pattern, wanted).ratio()
            if similarity >= _LEAST_SIMILARITY:
                best = min(self._by_pattern[pattern], key=distance)
                scores[best] = similarity + _UNUSED_BONUS * (best in self._unused)
        return heapq.nlargest(count, scores, key=scores.__getitem__)
