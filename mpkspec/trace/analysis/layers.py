"""When a step was in each layer."""

import itertools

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
