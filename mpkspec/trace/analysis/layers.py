"""When a step was in each layer."""

import itertools
from collections.abc import Sequence

import numpy as np

from mpkspec.trace.step import Step


def layer_spans(step: Step) -> list[tuple[int | None, int, int]]:
    """Each layer, or None between layers, from the end of the one before to its last task's."""
    ops, spans, start_ns = step.timeline.manifest.ops, [], 0
    firsts = np.searchsorted(step.timeline.tasks.op, range(len(ops)))
    ends_ns = np.maximum.reduceat(step.ended, firsts).tolist()
    # An op outside any layer may be listed among a layer's, and run beside them.
    last_of = {op.layer: number for number, op in enumerate(ops)}
    layers: list[int | None] = []
    for number, op in enumerate(ops):
        is_within = op.layer is None and layers and last_of[layers[-1]] > number
        layers.append(layers[-1] if is_within else op.layer)
    for layer, own in itertools.groupby(range(len(ops)), layers.__getitem__):
        end_ns = max(start_ns, *(ends_ns[n] for n in own if ops[n].layer == layer))
        spans.append((layer, start_ns, end_ns))
        start_ns = end_ns
    return spans


def same_moments(step: Step, other: Step, times_ns: Sequence[float]) -> list[float]:
    """The times in `other` that lie as far through the same layers."""
    ours, theirs = ({layer: span for layer, *span in layer_spans(own)} for own in (step, other))
    layers = [layer for layer in ours if layer is not None and layer in theirs]
    marks_ns, other_marks_ns = (
        np.maximum.accumulate([0, *(ns for layer in layers for ns in spans[layer]), own.length_ns])
        for spans, own in ((ours, step), (theirs, other))
    )
    return list(np.interp(times_ns, marks_ns, other_marks_ns).tolist())
