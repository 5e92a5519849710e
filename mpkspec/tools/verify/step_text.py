"""The step that a value comes from, as it is written: its lines, and the params that it uses."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator

from mpkspec.ir.values import Origin
from mpkspec.schema.spec import Spec
from mpkspec.schema.steps import Assign, Step, Unreadable, every_step
from mpkspec.schema.yaml_tree import Node

_NOT_EXPRESSIONS = ("op", "weight", "name", "sinks", "prefix", "steps")
_LINES_SHOWN = 8


def _words(node: Node) -> Iterator[str]:
    if isinstance(node.value, str):
        yield from re.findall(r"[^\W\d]\w*", node.value)
    elif isinstance(node.value, dict | list):
        for child in node.children:
            if child.key_span.text not in _NOT_EXPRESSIONS:
                yield from _words(child)


def _steps(spec: Spec) -> Iterator[Step]:
    return every_step((*spec.model, *(step for body in spec.blocks.values() for step in body)))


def node_at(spec: Spec, origin: Origin) -> Node:
    nodes = (step.node for step in _steps(spec) if isinstance(step, Assign))
    return next(node for node in nodes if node.key_span == origin.span)


def quoted_lines(spec: Spec, origin: Origin) -> list[str]:
    first, body = origin.span, node_at(spec, origin).span
    count = 1 + first.source.text[first.start : body.end].rstrip().count("\n")
    lines = first.source.text.split("\n")[first.line - 1 :][: min(count, _LINES_SHOWN)]
    numbered = enumerate(textwrap.dedent("\n".join(lines)).split("\n"), first.line)
    return [f"{number} | {line}" for number, line in numbered]


def params_used(spec: Spec, origin: Origin) -> list[str]:
    """The params that a step reads, directly or through functions and `let`."""
    meanings: dict[str, list[Node]] = defaultdict(list)
    for name, function in spec.functions.items():
        meanings[name] += [function.body] if function else []
    for step in _steps(spec):
        if not isinstance(step, Unreadable):
            for name, constant in step.node.entries("let").items():
                meanings[name].append(constant)
    words = list(_words(node_at(spec, origin)))
    for word in words:  # the list grows meanwhile
        words += [found for node in meanings.pop(word, ()) for found in _words(node)]
    return [word for word in dict.fromkeys(words) if word in spec.params]
