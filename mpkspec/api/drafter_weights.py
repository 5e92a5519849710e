"""Finds a drafter's weights, and fits its graph to how they are stored."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from mpkspec.checkpoint.open import Checkpoint, open_weights, random_seed
from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.checkpoint.weights import Weights
from mpkspec.ir.drafter import DraftModel
from mpkspec.ir.expr import Dot, walk
from mpkspec.ir.formats import BF16
from mpkspec.ir.graph import Graph
from mpkspec.lower.draft.model import elaborated
from mpkspec.lower.graph.quantise import with_formats
from mpkspec.lower.pipeline import Lowered
from mpkspec.schema.diagnostics import Report

log = logging.getLogger("mpkspec")


def _in_bf16(graph: Graph, names: Collection[str]) -> Graph:
    """A drafter's graph lists none of the matrices that it takes from its target."""
    products = (node for node in walk(*graph.definitions.values()) if isinstance(node, Dot))
    read = {tensor.name: tensor for node in products for tensor in node.tensor.stored}
    whole = with_formats(
        replace(graph, tensors=read | {**graph.tensors}), dict.fromkeys(names, BF16)
    )
    return replace(whole, tensors={name: whole.tensors[name] for name in graph.tensors})


def _as_stored(model: DraftModel, weights: Weights) -> DraftModel:
    if weights.untied:
        model = elaborated(model.spec.untied(weights.untied), Report(), model.is_in_target)
    return replace(model, graph=_in_bf16(model.graph, weights.unquantised))


def drafter_weights(
    lowered: Lowered, target: Checkpoint, source: str | Path | None
) -> tuple[Lowered, Weights]:
    """`source` is what the target's weights were given as. If those are random, so are these.

    The model comes back changed if they have values of their own for a tensor that the spec ties,
    or are quantised but for some matrices.
    """
    assert lowered.drafter and lowered.drafter.model
    drafter, model = lowered.drafter, lowered.drafter.model
    has_own_seed = not model.is_in_target and random_seed(model.spec.checkpoint) is not None
    if random_seed(target.name) is not None and not has_own_seed:
        return lowered, target.weights
    if model.spec.checkpoint is None and not model.is_in_target:
        log.warning(
            "the drafter %s names no `checkpoint`, so its weights are random; "
            "the answer stays the same, but comes more slowly",
            drafter.name,
        )
        return lowered, RandomWeights(0)
    weights = open_weights(source if model.is_in_target else None, model.spec, model.graph)
    if weights.untied or weights.unquantised:
        lowered = lowered.drafted_by(replace(drafter, model=_as_stored(model, weights)))
    return lowered, weights
