"""The params that a step uses, itself or through functions and `let`."""

import re
from collections import defaultdict
from collections.abc import Iterator

from mpkspec.ir.values import Origin
from mpkspec.schema.spec import Spec
from mpkspec.schema.steps import Assign, Unreadable, every_step
from mpkspec.schema.yaml_tree import Node

_NOT_EXPRESSIONS = ("op", "weight", "name", "sinks", "prefix", "steps")


def _words(node: Node) -> Iterator[str]:
    if isinstance(node.value, str):
        yield from re.findall(r"[^\W\d]\w*", node.value)
    elif isinstance(node.value, dict | list):
        for child in node.children:
            if child.key_span.text not in _NOT_EXPRESSIONS:
                yield from _words(child)


def params_used(spec: Spec, origin: Origin) -> list[str]:
    meanings: dict[str, list[Node]] = defaultdict(list)
    for name, function in spec.functions.items():
        meanings[name] += [function.body] if function else []
    words: list[str] = []
    at = origin.span
    for step in every_step((*spec.model, *(s for body in spec.blocks.values() for s in body))):
        if isinstance(step, Unreadable):
            continue
        for name, constant in step.node.entries("let").items():
            meanings[name].append(constant)
        key = step.node.key_span
        if isinstance(step, Assign) and key.source is at.source and key.start <= at.start < key.end:
            words = list(_words(step.node))
    for word in words:  # the list grows meanwhile
        words += [found for node in meanings.pop(word, ()) for found in _words(node)]
    return [word for word in dict.fromkeys(words) if word in spec.params]
