"""Turns a split of a product into a product for each part, by dividing the weights at packing."""

from dataclasses import replace

from mpkspec.ir import expr
from mpkspec.ir.expr import Dot, Expr, Pick, Read, Vector
from mpkspec.ir.graph import Graph
from mpkspec.ir.values import Tensor, Value


class _Folder:
    def __init__(self, graph: Graph) -> None:
        self.definitions: dict[Value, Expr] = {}
        self.read_whole = {graph.logits, *expr.reads(*graph.definitions.values())}
        self.parts: dict[tuple[Tensor, int, int, int], Tensor] = {}  # the same for every slot

    def rows_of(self, tensor: Tensor, pick: Pick, name: str) -> Tensor:
        if (key := (tensor, pick.start, pick.run, pick.period)) not in self.parts:
            stem, _, last = tensor.name.rpartition(".")
            self.parts[key] = tensor.select(f"{stem}_{name}.{last}", pick.size, pick.selection)
        return self.parts[key]

    def fold(self, value: Value, pick: Pick) -> Expr:
        source = pick.value
        if source.op != "linear" or source in self.read_whole:
            return pick
        root = self.definitions[source]
        parts: dict[Expr, Expr] = {}
        for node in expr.down_to_heavy(root):
            if isinstance(node, Dot):
                rows = self.rows_of(node.tensor, pick, value.name)
                parts[node] = Dot(rows, node.arg, node.expert)
            elif isinstance(node, Vector):
                rows = self.rows_of(node.tensor, pick, value.name)
                parts[node] = Vector(rows, pick.size, node.expert)
        part = replace(source, size=pick.size)
        self.definitions[part] = expr.substitute(root, parts)
        return Read(part)


def fold_splits(graph: Graph) -> Graph:
    folder = _Folder(graph)
    for value, root in graph.definitions.items():
        folder.definitions[value] = folder.fold(value, root) if isinstance(root, Pick) else root
    return replace(graph, definitions=folder.definitions)
