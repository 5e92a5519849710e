"""Rolls a route's choices into one run of the experts' steps, for steps of many rows.

A spec's `experts` are unrolled once for each choice, which suits one row. With many, the (row,
choice) pairs are sorted by expert, and the steps run once, with a row for each pair. Each chosen
expert is then read once a step.
"""

from dataclasses import replace

from mpkspec.ir import expr, records
from mpkspec.ir.expr import Column, Expr, Route
from mpkspec.ir.graph import Graph
from mpkspec.ir.values import RowSet, Value
from mpkspec.lower.graph.many_rows import received_first

SHARE = "share"  # the op of an expert's result times its weight, which ends its steps


class _Roller:
    def __init__(self, graph: Graph) -> None:
        self.original = graph.definitions
        self.definitions: dict[Value, Expr] = {}
        self.choice: dict[Value, tuple[Value, int]] = {}  # the route and choice that it depends on
        self.of_pairs: dict[Value, Value] = {}  # what stands for a value of the first choice
        self.tables: dict[Value, Value] = {}  # by route
        self.gathered: dict[tuple[Value, Value], Value] = {}

    def define(self, value: Value, root: Expr) -> Value:
        self.definitions[value] = root
        return value

    def choice_of(self, root: Expr) -> tuple[Value, int] | None:
        for node in expr.walk(root):
            if isinstance(node, Column) and isinstance(route := self.original[node.value], Route):
                return node.value, node.index % route.top
            is_load = isinstance(node, expr.Activation)
            if is_load and node.value in self.choice and node.value.op != SHARE:  # type: ignore[attr-defined]
                return self.choice[node.value]  # type: ignore[attr-defined]
        return None

    def table_of(self, route: Value) -> Value:
        if route not in self.tables:
            node = self.original[route]
            assert isinstance(node, Route)
            rows = RowSet("pairs", top=node.top, experts=node.scores.size)
            table = Value("pairs", records.PAIR_COLUMNS, "sort", route.origin, rows=rows)
            self.tables[route] = self.define(table, expr.SortPairs(Column(route, 0)))
        return self.tables[route]

    def for_pairs(self, source: Value, table: Value) -> Value:
        if source in self.of_pairs and source.op != SHARE:
            return self.of_pairs[source]
        if (source, table) not in self.gathered:
            rows, row = replace(table.rows, table=table), Column(table, records.PAIR_ROW)
            copy = replace(source, op="dispatch", rows=rows)
            self.gathered[source, table] = self.define(copy, expr.Gather(source, row))
        return self.gathered[source, table]

    def roll(self, value: Value, root: Expr, route: Value) -> None:
        table, loads = self.table_of(route), dict[Expr, Expr]()
        for node in expr.walk(root):
            if isinstance(node, Column) and node.value is route:
                loads[node] = Column(
                    table, records.PAIR_WEIGHT if node.index else records.PAIR_EXPERT
                )
            elif isinstance(node, expr.Position):
                loads[node] = Column(table, records.PAIR_POSITION)
            elif isinstance(node, expr.Activation):
                is_gathered = node.value not in self.of_pairs
                load = received_first(node, self.definitions) if is_gathered else node
                loads[node] = expr.with_source(load, self.for_pairs(load.value, table))
        own = replace(value, rows=replace(table.rows, table=table))
        self.of_pairs[value] = self.define(own, expr.substitute(root, loads))
        if value.op == SHARE:  # the first choice's now stands for the sum of them all
            self.define(value, expr.Combine(own, Column(table, records.PAIR_PLACE)))

    def add(self, value: Value, root: Expr) -> None:
        if choice := self.choice_of(root):
            self.choice[value] = choice
            if choice[1] == 0:
                self.roll(value, root, choice[0])
        elif any(source not in self.definitions for source in expr.sources(root)):  # their sum
            self.define(value, expr.Read(next(v for v in expr.reads(root) if v in self.of_pairs)))
        else:
            self.define(value, root)


def roll_experts(graph: Graph) -> Graph:
    roller = _Roller(graph)
    for value, root in graph.definitions.items():
        roller.add(value, root)
    return replace(graph, definitions=roller.definitions)
