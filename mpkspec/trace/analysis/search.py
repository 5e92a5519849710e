"""Finds tasks by what a person would type."""

import re

import numpy as np

from mpkspec.ir.values import Array
from mpkspec.trace.format import Manifest, Op
from mpkspec.trace.step import Step

HINT = "an op, value, weight or line, as in: attention layer 5 sm 17"
_NUMBERED = re.compile(r"\b(layer|sm|task|event|rank|gpu)\s*([0-9]{1,9})\b")


def _words_of(manifest: Manifest, op: Op) -> list[str]:
    steps = [word for m in op.members for word in (m.name, m.op, manifest.cite(m.place))]
    steps += ["put"] * bool(op.put_bytes)
    return [word.lower() for word in (op.name, *steps, *(weight.name for weight in op.weights))]


def search(step: Step, query: str) -> Array:
    """Tasks in the order that they ended. Where only ops are named, the last task of each."""
    timeline, query = step.timeline, query.lower()
    tasks, manifest = timeline.tasks, timeline.manifest
    known = [_words_of(manifest, op) for op in manifest.ops]
    chosen = np.ones(len(tasks), bool)
    for word in _NUMBERED.sub(" ", query).split():
        exactly = [word in words for words in known]
        in_name = [word in words[0] for words in known]
        anywhere = [any(word in own for own in words) for words in known]
        matches = next(filter(any, (exactly, in_name)), anywhere)
        chosen &= np.array(matches)[tasks.op]
    layers = np.array([-1 if op.layer is None else op.layer for op in manifest.ops])[tasks.op]
    numbers = {
        "layer": layers,
        "sm": tasks.sm % tasks.rank_sms,
        "rank": tasks.rank,
        "gpu": tasks.rank * (not manifest.shared_gpu),
        "task": np.arange(len(tasks)),
        "event": timeline.events.wait,
    }
    filters = dict(_NUMBERED.findall(query))
    for name, number in filters.items():
        chosen &= numbers[name] == int(number)
    found = np.flatnonzero(chosen)
    found = found[np.argsort(step.ended[found], kind="stable")]
    if filters.keys() <= {"layer", "rank", "gpu"}:
        _, from_the_end = np.unique(tasks.op[found[::-1]], return_index=True)
        found = found[np.sort(len(found) - 1 - from_the_end)]
    return found
