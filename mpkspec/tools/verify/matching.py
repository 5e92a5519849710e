"""Pairs a spec's values with what transformers computed, by their weights and by content."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np

from mpkspec.checkpoint.weights import Weights
from mpkspec.ir import expr
from mpkspec.ir.graph import Graph
from mpkspec.ir.selection import Selection
from mpkspec.ir.values import Array, Tensor, Value, View
from mpkspec.lower.graph.experts import SHARE
from mpkspec.tools.verify.observed import Call, Fingerprint, Observed, Readings, fingerprint
from mpkspec.tools.verify.sketch import Pool, Sketch, error

_CLOSE = 1e-3


def _routes(graph: Graph, values: Mapping[Value, object]) -> list[Value]:
    return [value for value in graph.definitions if value.op == "route" and value in values]


def chosen_experts(graph: Graph, values: Mapping[Value, Array]) -> dict[Value, Array]:
    """[tokens, k] for each route in turn."""
    ids = {route: values[route][:, : route.size // 2] for route in _routes(graph, values)}
    return {route: np.nan_to_num(chosen, nan=-1).astype(np.int64) for route, chosen in ids.items()}


def sketches(values: Mapping[Value, Array]) -> dict[Value, Sketch]:
    """A route is sketched by its weights, without the ids of its experts."""
    return {
        value: Sketch.of(data[:, value.size // 2 :] if value.op == "route" else data)
        for value, data in values.items()
    }


def parts_of_wider_tensors(graph: Graph) -> set[Selection]:
    """transformers convolves several values as one, and repeats a key for each of its heads."""
    parts = set()
    convolved: dict[int | None, list[int]] = defaultdict(list)  # sizes, by layer
    for value, root in graph.definitions.items():
        if value.op == "convolution":
            convolved[value.origin.layer].append(value.size)
        for node in expr.walk(root):
            if isinstance(node, expr.Recur):
                dim, total = node.state.key_dim, node.state.heads * node.state.key_dim
                parts.add(Selection(0, dim, dim * total // node.key.size, total))
            elif isinstance(node, expr.Vector) and node.tensor.role == "filter":
                assert isinstance(node.tensor, View)
                parts.add(node.tensor.selections[-1])
    for sizes in convolved.values():
        *starts, total = accumulate(sizes, initial=0)
        parts.update(Selection(*own, total, total) for own in zip(starts, sizes, strict=True))
    return parts


def weight_of(graph: Graph, value: Value) -> Tensor | None:
    """The one matrix or norm weight that the step has to itself."""
    fields = (field for node in expr.walk(graph.definitions[value]) for field in node.fields)
    stored = {part for field in fields if isinstance(field, Tensor) for part in field.stored}
    own = [t for t in stored if t.role != "bias" and t.name in graph.tensors]
    return own[0] if len(own) == 1 else None


def weighing_route(graph: Graph, value: Value) -> Value | None:
    """Where the value is an expert's result times its weight, the route that gave the weight."""
    return next(iter(expr.gathers(graph.definitions[value])), None) if value.op == SHARE else None


def _is_stored(root: expr.Expr, stored: set[Value]) -> bool:
    """Whether it comes of stored vectors alone, and so is the same for every token of an expert."""
    if isinstance(root, expr.Vector):
        return True
    varies = (
        isinstance(node, expr.Lookup | expr.Position | expr.Stateful) for node in expr.walk(root)
    )
    return not any(varies) and stored.issuperset(expr.sources(root))


def _shared_ending(one: str, other: str) -> int:
    pairs = list(zip(one.split(".")[::-1], other.split(".")[::-1], strict=False))
    return next((count for count, (a, b) in enumerate(pairs) if a != b), len(pairs))


def _module_calls(graph: Graph, weights: Weights, seen: Observed) -> Iterator[tuple[Value, Call]]:
    """transformers renames weights as it loads, so names only choose among equal contents."""
    by_weight: dict[Fingerprint | None, list[Call]] = defaultdict(list)
    for call in seen.modules:
        by_weight[call.weight].append(call)
    for value, root in graph.definitions.items():
        # transformers gives the matrix of a `head_linear` another input: see absorbed.py.
        if value.op != "head_linear" and (tensor := weight_of(graph, value)):
            start = weights.read(tensor, 0, 1 if len(tensor.shape) > 1 else tensor.shape[0])
            ranked: dict[int, list[Call]] = defaultdict(list)
            for call in by_weight[fingerprint(tensor.shape, start)]:
                if len(call.inputs) == len(expr.sources(root)):  # a tied head is not the embedding
                    ranked[_shared_ending(f"{call.name}.weight", tensor.name)].append(call)
            if ranked and len(best := ranked[max(ranked)]) == 1:
                yield value, best[0]


class Matching:
    """`errors` holds each value's distance from the nearest thing that transformers computed."""

    def __init__(
        self, graph: Graph, weights: Weights, ours: Mapping[Value, Sketch], seen: Observed
    ) -> None:
        self.graph, self.ours, self._their_logits = graph, ours, Sketch.of(seen.logits)
        self.calls = dict(_module_calls(graph, weights, seen))
        attentions = [v for v in graph.definitions if v.op == "attention" and v in ours]
        if len(attentions) == len(seen.attentions):
            self.calls.update(zip(attentions, seen.attentions, strict=True))
        routes = _routes(graph, ours)
        pools = dict(zip(routes, seen.routed, strict=False))
        self.other_experts = set(routes) - set(pools)
        self.errors: dict[Value, float] = {}
        self.stored: set[Value] = set()  # transformers forms no row of these for each token
        self.factors: dict[Value, float] = {}  # by which its sums of experts exceed the spec's
        route_of: dict[Value, Value] = {route: route for route in routes}  # and of experts' steps
        for value in (value for value in graph.definitions if value in ours):
            route = next((route_of[v] for v in self.inputs(value) if v in route_of), None)
            if route and value.op != SHARE:
                route_of[value] = route
            if value in self.other_experts or route in self.other_experts:
                self.errors[value] = math.inf
            elif _is_stored(graph.definitions[value], self.stored):
                self.stored.add(value)
                self.errors[value] = 0
            elif route:
                self.errors[value] = self._error_in_expert(value, pools[route])
            else:
                if value.op == "experts" and (factor := self.factors.get(self.inputs(value)[0])):
                    self.factors[value] = factor
                self.errors[value] = seen.tensors.error(ours[value] * self.factors.get(value, 1))

    def _error_in_expert(self, value: Value, pool: Pool) -> float:
        """transformers may scale a route's weights, where a spec scales the sum of its experts."""
        ours = self.ours[value]
        distance = pool.error_of_rows(ours)
        if value.op != SHARE or distance <= _CLOSE:
            return distance
        if all(self.errors[source] <= _CLOSE for source in self.inputs(value)):
            factor = pool.factor_of_rows(ours)
            if (scaled := pool.error_of_rows(ours * factor)) <= _CLOSE:
                self.factors[value] = factor
                return scaled
        return distance

    def inputs(self, value: Value) -> list[Value]:
        return expr.sources(self.graph.definitions[value])

    def given(self, value: Value) -> list[tuple[Value, Readings]]:
        """Each input of a step, with what transformers gives the same weight or attention."""
        call, inputs = self.calls.get(value), self.inputs(value)
        if call is None or len(call.inputs) != len(inputs):
            return []
        return [pair for pair in zip(inputs, call.inputs, strict=True) if pair[1]]

    def counterpart(self, value: Value) -> tuple[float, str] | None:
        """The distance from the tensor that stands in the value's place, and what that is."""
        places: list[tuple[Readings, str]] = []
        if value is self.graph.logits:
            places.append(((self._their_logits,), "the logits"))
        if own := self.calls.get(value):
            places.append((own.output, f"the output of {own.name}"))
        for reader, call in self.calls.items():
            given = (theirs for source, theirs in self.given(reader) if source is value)
            places += [(theirs, f"the input of {call.name}") for theirs in given]
        for theirs, name in places:
            if value in self.ours and any(sketch.width == value.size for sketch in theirs):
                return error(self.ours[value], theirs), name
        return None
