"""Merges params along the `extends` chain, applies overrides, and works out their values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mpkspec.errors import suggest
from mpkspec.schema import limits
from mpkspec.schema.blame import blame
from mpkspec.schema.diagnostics import Report, SpecError, spec_error
from mpkspec.schema.evaluate import Scope, is_number
from mpkspec.schema.source import Source, Span
from mpkspec.schema.validation import describe
from mpkspec.schema.yaml_tree import BROKEN, Node, number_in, parse_yaml


@dataclass(frozen=True)
class Param:
    value: Any
    node: Node
    inputs: frozenset[str] = frozenset()  # the params that its default is computed from


def _default_of(node: Node) -> Node | None:
    return node.get("default") if isinstance(node.value, dict) and len(node.value) == 1 else None


def _literal(node: Node) -> Any:
    """The node's value, with quoted numbers read as numbers."""
    if isinstance(node.value, dict | list):
        items = [_literal(item) for item in node.children]
        if any(item is BROKEN for item in items):
            return BROKEN
        return dict(zip(node.value, items, strict=True)) if isinstance(node.value, dict) else items
    number = number_in(node.value.strip()) if isinstance(node.value, str) else None
    return node.value if number is None else number


def _kind(node: Node) -> str | None:
    """None for what can stand in for anything."""
    value = _literal(node)
    if value is None or value is BROKEN or _default_of(node):
        return None
    if is_number(value):
        return "a number"
    return {bool: "true or false", str: "text", list: "a list", dict: "a mapping"}[type(value)]


def override(name: str, old: Node | None, new: Node, report: Report) -> Node:
    """`new` in place of `old`. Mappings merge key by key, and `null` resets a computed param."""
    if old is None:
        return new
    if new.value is None and _default_of(old):
        return old
    expected, given = _kind(old), _kind(new)
    if expected and given and expected != given:
        help = f"write it like `{name}: {old.span.text.partition(chr(10))[0]}`"
        if expected == "a number":
            help += ", or `{default: EXPRESSION}` to compute it"
        message = f"`{name}` must be {expected}, but is {describe(new.plain())}"
        report.add(spec_error("type", new.span, message, help, (old.span, "the value it replaces")))
        return replace(new, value=BROKEN)
    if expected == given == "a mapping":
        changed = {k: override(k, old.value.get(k), v, report) for k, v in new.value.items()}
        return replace(new, value=old.value | changed)
    return new


def unknown_param(name: str, span: Span, known: Mapping[str, Node]) -> SpecError:
    owner = next((owner for owner, node in known.items() if node.get(name)), None)
    help = (
        f"it is a key of `{owner}`: `{owner}.{name}`" if owner else suggest(name, known, "params")
    )
    return spec_error("unknown-param", span, f"there is no param `{name}` to set", help)


def parse_override(source: Source, known: Mapping[str, Node], report: Report) -> tuple[str, Node]:
    """Reads `NAME=VALUE`, where NAME may be dotted and VALUE is YAML."""
    dotted, equals, written = source.text.partition("=")
    key = Span(source, 0, len(dotted))
    if not equals or not written.strip():
        raise spec_error("override", key, "an override needs a value", "write NAME=VALUE")
    name, *inner = dotted.strip().split(".")
    if name not in known:
        raise unknown_param(name, key, known)
    if len(inner) > limits.NESTING:
        raise spec_error("limit", key, "this name has too many parts", "shorten it")
    # Blanks in place of the name keep the value's spans true of the text as it was typed.
    masked = Source(source.name, " " * (len(dotted) + 1) + written)
    node = replace(_respan(parse_yaml(masked, report), source), key=key)
    for part in reversed(inner):
        node = Node({part: node}, node.span, key)
    return name, node


def _respan(node: Node, source: Source) -> Node:
    value = node.value
    if isinstance(value, dict):
        value = {key: _respan(item, source) for key, item in value.items()}
    elif isinstance(value, list):
        value = [_respan(item, source) for item in value]
    key = node.key and replace(node.key, source=source)
    return Node(value, replace(node.span, source=source), key)


class _Resolver(Mapping[str, Any]):
    """Param values, each computed when first asked for, so that their order does not matter."""

    def __init__(self, nodes: Mapping[str, Node], chain: Sequence[Source], report: Report) -> None:
        self.nodes, self.chain, self.report = nodes, chain, report
        self.done: dict[str, Param] = {}
        self.pending: list[str] = []

    def __getitem__(self, name: str) -> Any:
        if name not in self.done:
            self.done[name] = self.compute(name, self.nodes[name])
        return self.done[name].value

    def __contains__(self, name: object) -> bool:
        return name in self.nodes

    def __iter__(self) -> Iterator[str]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    def compute(self, name: str, node: Node) -> Param:
        default = _default_of(node)
        if default is None:
            return Param(_literal(node), node)
        if name in self.pending or len(self.pending) >= limits.DEFAULTS_DEPTH:
            chain = " -> ".join([*self.pending, name])
            message = f"these defaults never reach a value: {chain}"
            raise spec_error("cycle", default.span, message, "give one of them a literal value")
        scope = Scope(self, {}, {})
        self.pending.append(name)
        try:
            value = scope.evaluate(default)
        except SpecError as error:
            # A zero is the likeliest cause of arithmetic that fails.
            used = sorted(self.done.keys() & scope.read, key=lambda n: (self.done[n].value != 0, n))
            behind = {n: self.done[n] for n in used}
            self.report.add(SpecError(*(blame(d, behind, self.chain) for d in error.diagnostics)))
            value = BROKEN
        self.pending.pop()
        inputs = [self.done[used].inputs for used in scope.read if used in self.done]
        return Param(value, node, frozenset(scope.read).union(*inputs))


def resolve_params(
    nodes: Mapping[str, Node], chain: Sequence[Source], report: Report
) -> dict[str, Param]:
    resolver = _Resolver(nodes, chain, report)
    for name in nodes:
        resolver[name]
    return {name: resolver.done[name] for name in nodes}
