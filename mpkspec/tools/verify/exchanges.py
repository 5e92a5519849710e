"""Finds two names that a spec has mixed up, by exchanging them and running it again.

With `k, v` written for a split's `v, k`, every value is one that transformers has too. The first to
differ is then a later step, which is right in itself.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from mpkspec.errors import InputError
from mpkspec.ir import expr
from mpkspec.ir.graph import Graph
from mpkspec.ir.values import Value
from mpkspec.lower.pipeline import Lowered, lower
from mpkspec.schema.source import Span
from mpkspec.tools.verify.locate import Blame
from mpkspec.tools.verify.step_text import node_at

_MOST_TRIED = 4  # each takes a forward pass


@dataclass(frozen=True)
class _Exchange:
    value: Value  # of the step to blame
    spans: tuple[Span, Span]  # of the two names


def _feeding(graph: Graph, value: Value) -> list[Value]:
    """What a step reads, as far back as the nearest matmuls, the nearest first."""
    found = [value]
    for each in found:  # which grows
        root = graph.definitions[each]
        if each is value or not expr.has_heavy(root):
            inputs = (v for v in expr.sources(root) if v.origin.layer == value.origin.layer)
            found += [v for v in inputs if v not in found]
    return found[1:]


def _name_span(lowered: Lowered, value: Value) -> Span | None:
    """Where a step names its part of a split, or its tensor."""
    if value.op == "split":
        key = value.origin.span
        word = re.search(rf"\b{value.name}\b", key.text)
        return (
            replace(key, start=key.start + word.start(), end=key.start + word.end())
            if word
            else None
        )
    step = node_at(lowered.spec, value.origin)
    name = step.get("weight") or step.get("name")
    return name.span if name and name.value and value.op != "expression" else None


def _exchanges(lowered: Lowered, first: Value) -> Iterator[_Exchange]:
    graph, tried = lowered.graph, set[frozenset[Span]]()
    for value in _feeding(graph, first):
        if not (span := _name_span(lowered, value)):
            continue
        if value.op != "split" and value.name in span.text:  # as `gate` is in `gate_proj`
            continue
        for other in graph.definitions:
            is_alike = (other.op, other.size) == (value.op, value.size)
            if not is_alike or other.origin.layer != value.origin.layer:
                continue
            partner = _name_span(lowered, other)
            is_apart = value.op == "split" and other.origin != value.origin
            if is_apart or not partner or partner.source is not span.source:
                continue
            if partner.text != span.text and (pair := frozenset((span, partner))) not in tried:
                tried.add(pair)
                yield _Exchange(value, (span, partner))


def _exchanged(lowered: Lowered, exchange: _Exchange) -> Lowered:
    one, other = sorted(exchange.spans, key=lambda span: span.start)
    text, spec = one.source.text, lowered.spec
    text = (
        text[: one.start] + other.text + text[one.end : other.start] + one.text + text[other.end :]
    )
    sources = (replace(s, text=text) if s is one.source else s for s in spec.sources)
    return lower(tuple(sources), spec.overrides, 1)


def _shapes(lowered: Lowered) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in lowered.graph.tensors.items()}


def with_exchange(blame: Blame, lowered: Lowered, agrees: Callable[[Lowered], bool]) -> Blame:
    """Moves the blame to an earlier step, if one exchange of names there makes the logits agree."""
    for exchange in islice(_exchanges(lowered, blame.value), _MOST_TRIED):
        try:
            mended = _exchanged(lowered, exchange)
        except InputError:
            continue
        if _shapes(mended) == _shapes(lowered) and agrees(mended):
            (one, other), reader = exchange.spans, blame.value
            place = "" if other.line == one.line else f" (line {other.line})"
            notes = (
                f"the logits agree once `{one.text}` and `{other.text}`{place} are exchanged",
                f"the error is that of `{reader.name}` ({reader.origin}), the first to show it",
            )
            return Blame(exchange.value, blame.error, blame.against, None, notes)
    return blame
