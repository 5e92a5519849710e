"""Works out the values of params, some of which are computed from others."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mpkspec.schema import limits
from mpkspec.schema.diagnostics import Report, SpecError, spec_error
from mpkspec.schema.expressions.blame import blame
from mpkspec.schema.expressions.budget import Budget
from mpkspec.schema.expressions.evaluate import Scope
from mpkspec.schema.source import Source
from mpkspec.schema.yaml_tree import BROKEN, Node, number_in


@dataclass(frozen=True)
class Param:
    value: Any
    node: Node
    inputs: frozenset[str] = frozenset()  # the params that its default is computed from


def default_of(node: Node) -> Node | None:
    return node.get("default") if isinstance(node.value, dict) and len(node.value) == 1 else None


def literal(node: Node) -> Any:
    """The node's value, with quoted numbers read as numbers."""
    if isinstance(node.value, dict | list):
        items = [literal(item) for item in node.children]
        if any(item is BROKEN for item in items):
            return BROKEN
        return dict(zip(node.value, items, strict=True)) if isinstance(node.value, dict) else items
    number = number_in(node.value.strip()) if isinstance(node.value, str) else None
    return node.value if number is None else number


class _UnresolvedError(Exception):
    """A default reads a param whose own default has yet to be worked out."""


class _Resolver(Mapping[str, Any]):
    """Param values, each computed after those that it reads, whatever their order."""

    def __init__(self, nodes: Mapping[str, Node], chain: Sequence[Source], report: Report) -> None:
        self.nodes, self.chain, self.report = nodes, chain, report
        self.done = {name: Param(literal(n), n) for name, n in nodes.items() if not default_of(n)}
        self.pending: dict[str, Node] = {}  # expressions, each waiting for the next
        self.depths: dict[str, int] = {}
        self.budget = Budget()

    def __getitem__(self, name: str) -> Any:
        if name in self.pending:
            names = list(self.pending)
            circle = names[names.index(name) :]
            shown = circle if len(circle) < 10 else [*circle[:8], "..."]
            message = f"these defaults never reach a value: {' -> '.join([*shown, name])}"
            help = "give one of them a literal value"
            raise spec_error("cycle", self.pending[name].span, message, help)
        if name not in self.done:
            raise _UnresolvedError(name)
        return self.done[name].value

    def __contains__(self, name: object) -> bool:
        return name in self.nodes

    def __iter__(self) -> Iterator[str]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def resolve(self, wanted: str) -> Param:
        name = wanted
        while wanted not in self.done:
            self.pending[name] = self.nodes[name].value["default"]
            try:
                self.done[name] = self.compute(name, self.pending[name])
            except _UnresolvedError as needed:
                name = needed.args[0]
            else:
                del self.pending[name]
                name = next(reversed(self.pending), wanted)
        return self.done[wanted]

    def compute(self, name: str, default: Node) -> Param:
        scope = Scope(self, {}, {}, budget=self.budget)
        try:
            value = scope.evaluate(default)
        except SpecError as error:
            # A zero is the likeliest cause of arithmetic that fails.
            used = sorted(self.done.keys() & scope.read, key=lambda n: (self.done[n].value != 0, n))
            behind = {n: self.done[n] for n in used}
            self.report.add(SpecError(*(blame(d, behind, self.chain) for d in error.diagnostics)))
            return Param(BROKEN, self.nodes[name])
        self.depths[name] = 1 + max((self.depths.get(n, 0) for n in scope.read), default=0)
        if self.depths[name] > limits.DEFAULTS_DEPTH:
            message = f"`{name}` ends a chain of more than {limits.DEFAULTS_DEPTH} defaults"
            self.report.error("limit", default.span, message, "give one of them a literal value")
            return Param(BROKEN, self.nodes[name])
        inputs = [self.done[used].inputs for used in scope.read]
        return Param(value, self.nodes[name], frozenset(scope.read).union(*inputs))


def resolve_params(
    nodes: Mapping[str, Node], chain: Sequence[Source], report: Report
) -> dict[str, Param]:
    resolver = _Resolver(nodes, chain, report)
    return {name: resolver.resolve(name) for name in nodes}
