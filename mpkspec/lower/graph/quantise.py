"""Marks the matrices that a spec's `quantize` section covers, by what each does in the graph."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from mpkspec.ir import expr
from mpkspec.ir.graph import Graph
from mpkspec.ir.values import Stack, Tensor, View
from mpkspec.lower.graph.name_patterns import excepted
from mpkspec.schema.yaml_tree import Node


def _last_matrices(graph: Graph, roots: list[expr.Expr]) -> Iterator[Tensor]:
    """Those whose products reach `roots` through no other product, attention or route."""
    seen = set()
    while roots:
        for node in expr.walk(roots.pop(), stop=_ends_the_search):
            if isinstance(node, expr.Dot):
                yield from node.tensor.stored
            elif isinstance(node, expr.Read | expr.Pick | expr.Column) and node.value not in seen:
                seen.add(node.value)
                roots.append(graph.definitions[node.value])


def _ends_the_search(node: expr.Expr) -> bool:
    return isinstance(node, expr.Dot | expr.Attend | expr.Route)


def _eligible(graph: Graph) -> set[str]:
    """An error in a logit or in a router's score changes a choice outright, so those stay exact."""
    nodes = expr.walk(*graph.definitions.values())
    scores = [x for node in nodes if isinstance(node, expr.Route) for x in node.args]
    exact = {node.tensor for node in nodes if isinstance(node, expr.Lookup)}
    exact.update(_last_matrices(graph, [graph.definitions[graph.logits], *scores]))
    return {name for name, t in graph.tensors.items() if t.role == "matrix" and t not in exact}


def with_quantised(graph: Graph, names: set[str]) -> Graph:
    """The same graph, in which the stored matrices that have these names are FP8."""
    if not names:
        return graph
    tensors = {
        name: replace(tensor, is_quantised=True) if name in names else tensor
        for name, tensor in graph.tensors.items()
    }

    @cache  # what was one tensor stays one
    def marked(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Stack):
            return replace(tensor, experts=tuple(map(marked, tensor.experts)))
        if isinstance(tensor, View):
            return replace(tensor, source=marked(tensor.source))
        return tensors[tensor.name]

    dots: dict[expr.Expr, expr.Expr] = {
        node: expr.Dot(marked(node.tensor), node.arg, node.expert)
        for node in expr.walk(*graph.definitions.values())
        if isinstance(node, expr.Dot)
    }
    definitions = {value: expr.substitute(root, dots) for value, root in graph.definitions.items()}
    return replace(graph, definitions=definitions, tensors=tensors)


def quantise(graph: Graph, section: Node | None) -> Graph:
    if section is None:
        return graph
    return with_quantised(graph, _eligible(graph) - excepted(graph, section.get("except")))
