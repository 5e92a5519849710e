"""Finds the tensors that the patterns under `quantize: except` name.

A pattern matches a run of the parts of a name, which lie between dots. It is compared only with the
names that have its rarest whole part, so a config that lists every layer's modules costs little.
"""

import logging
import re
from collections import Counter
from collections.abc import Collection
from fnmatch import fnmatchcase
from itertools import chain

from mpkspec.errors import suggest
from mpkspec.ir.graph import Graph
from mpkspec.schema import limits
from mpkspec.schema.diagnostics import spec_error
from mpkspec.schema.yaml_tree import Node

_PATTERNS_SHOWN = 3
_WILD = re.compile(r"[*?]|\[.*\]", re.DOTALL)
_IN_EVERY_NAME = ""  # the part before the first dot

log = logging.getLogger("mpkspec")


def _whole_parts(run: str) -> list[str]:
    """Those that a name must have for `run` to match."""
    parts = (part for text in _WILD.split(run) for part in text.split(".")[1:-1])
    return [*parts, _IN_EVERY_NAME]


def _candidates(runs: list[str], names: Collection[str], listed: Node) -> list[list[str]]:
    """For each run, the names that it may match."""
    counts = Counter(chain.from_iterable(set(name.split(".")) for name in names))
    rarest = [min(_whole_parts(run), key=counts.__getitem__) for run in runs]
    if sum(counts[part] for part in rarest) * max(map(len, names)) > limits.MATCHED_CHARACTERS:
        message = (
            f"these patterns must be compared with more than {limits.MATCHED_CHARACTERS:,} "
            "characters of names"
        )
        raise spec_error("limit", listed.key_span, message, "use fewer, or fewer wildcards")
    having: dict[str, list[str]] = {part: [] for part in rarest}
    for name in names:
        for part in having.keys() & name.split("."):
            having[part].append(name)
    return [having[part] for part in rarest]


def _matches(run: str, names: list[str]) -> list[str]:
    longest = max(_WILD.split(run), key=len)  # far faster to look for than the pattern
    likely = [name for name in names if longest in name]
    return likely if longest == run else [name for name in likely if fnmatchcase(name, f"*{run}*")]


def _warn_of_idle(patterns: list[Node], graph: Graph) -> None:
    """They are no error, since a spec that is cut to fewer layers must still run."""
    parts = {part for name in graph.tensors for part in name.split(".") if not part.isdigit()}
    for pattern in patterns[:_PATTERNS_SHOWN]:
        odd = (p for p in pattern.value.split(".") if p.isidentifier() and p not in parts)
        hint = f"; {suggest(part, sorted(parts), 'parts')}" if (part := next(odd, None)) else ""
        log.warning("%s: `%s` matches no weight%s", pattern.span, pattern.value, hint)
    if more := len(patterns[_PATTERNS_SHOWN:]):
        log.warning("the same goes for %d more under `quantize: except`", more)


def excepted(graph: Graph, listed: Node | None) -> set[str]:
    """A tied tensor goes by either of its names. Warns of patterns that match nothing."""
    if listed is None or not (patterns := list(listed.children)):
        return set()
    names = {f".{name}.": name for name in graph.tensors}
    names |= {f".{name}.": target for name, target in graph.ties.items()}
    runs = [f".{pattern.value.strip('.')}." for pattern in patterns]
    found: set[str] = set()
    idle = []
    for pattern, run, likely in zip(patterns, runs, _candidates(runs, names, listed), strict=True):
        if not (matches := _matches(run, likely)):
            idle.append(pattern)
        found.update(matches)
    if idle:
        _warn_of_idle(idle, graph)
    return {names[name] for name in found}
