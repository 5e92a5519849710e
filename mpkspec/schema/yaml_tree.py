"""YAML text to a tree that keeps spans, with YAML 1.2's scalars.

PyYAML only tokenises here. Its own loader follows YAML 1.1, where `1e-6` is text, `no` is false
and a duplicate key wins silently.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import yaml

from mpkspec.files import shipped
from mpkspec.schema import limits
from mpkspec.schema.diagnostics import Report, SpecError, spec_error
from mpkspec.schema.source import Source, Span

_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_OTHER_BASE = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(rf"[-+]?(?:\.{_DIGITS}|{_DIGITS}(?:\.(?:{_DIGITS})?)?)(?:[eE][-+]?[0-9]+)?")
_ODD_SPACE = r"[\xa0\u2000-\u200b\u202f\u205f\u3000]"  # as text pasted from a web page has


class Broken:
    """Stands in for a value whose error has been reported."""


BROKEN = Broken()


@dataclass(frozen=True)
class Node:
    """A scalar, a list of nodes or a dict of nodes. `key` is the span of its key in a mapping."""

    value: Any
    span: Span
    key: Span | None = None

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def get(self, key: str) -> "Node | None":
        return self.value.get(key) if isinstance(self.value, dict) else None

    def entries(self, key: str) -> dict[str, "Node"]:
        """The mapping under `key`, or nothing if something else is there."""
        child = self.get(key)
        return child.value if child and isinstance(child.value, dict) else {}

    @property
    def children(self) -> list["Node"]:
        """Of a mapping or a list."""
        return list(self.value.values() if isinstance(self.value, dict) else self.value)

    @property
    def key_span(self) -> Span:
        return self.key or self.span


def number_in(text: str) -> int | float | None:
    if len(text) > 100:
        return None
    if _INTEGER.fullmatch(text):
        return int(text, 10)
    if _OTHER_BASE.fullmatch(text):
        return int(text, 0)
    return float(text) if _FLOAT.fullmatch(text) else None


def _scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    number = number_in(text)
    return text if number is None else number


def _open_brackets(node: Node) -> int:
    """Above zero for an unquoted expression that stops short of its closing bracket."""
    if not isinstance(node.value, str) or node.span.text != node.value:
        return 0
    return node.value.count("(") - node.value.count(")")


def _odd_space(source: Source, at: int) -> SpecError:
    character = source.text[at]
    name = f"{unicodedata.name(character).lower()} (U+{ord(character):04X})"
    message = f"this is a {name}, which YAML does not take for a space"
    return spec_error("yaml", Span(source, at, at + 1), message, "type an ordinary space")


@cache
def _shipped_events(text: str) -> tuple[Any, ...]:
    return tuple(yaml.parse(text, Loader=yaml.BaseLoader))


def _events(source: Source) -> Iterator[Any]:
    """Families are read again and again. Any other file is read lazily, to stop at a limit."""
    if source.path and source.path.is_relative_to(shipped("specs")):
        return iter(_shipped_events(source.text))
    return iter(yaml.parse(source.text, Loader=yaml.BaseLoader))


class _Reader:
    def __init__(self, source: Source, report: Report) -> None:
        self.source, self.report = source, report
        self.events: Iterator[Any] = _events(source)
        self.anchors: dict[str, tuple[Node, int, int]] = {}  # with its node count and height
        self.count = self.deepest = 0

    def span(self, first: Any, last: Any = None) -> Span:
        return Span(self.source, first.start_mark.index, (last or first).end_mark.index)

    def document(self) -> Node:
        starts = (e for e in self.events if isinstance(e, yaml.DocumentStartEvent))
        if next(starts, None) is None:
            return Node(None, Span(self.source, 0, 0))
        root = self.node(next(self.events), 0)
        if second := next(starts, None):
            raise spec_error(
                "yaml", self.span(second), "a spec is one YAML document", "remove this `---`"
            )
        return root

    def admit(self, event: Any, count: int, depth: int) -> None:
        self.count += count
        self.deepest = max(self.deepest, depth)
        if depth > limits.NESTING:
            problem = f"this is nested more than {limits.NESTING} deep"
        elif self.count > limits.YAML_NODES:
            problem = f"the file expands to more than {limits.YAML_NODES:,} values"
        else:
            return
        raise spec_error("limit", self.span(event), problem, "use `repeat` and `blocks` instead")

    def node(self, event: Any, depth: int) -> Node:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                message = f"no finished value has the anchor `{event.anchor}`"
                help = f"mark an earlier value with &{event.anchor}, or quote this text"
                raise spec_error("yaml", self.span(event), message, help)
            node, count, height = self.anchors[event.anchor]
            self.admit(event, count, depth + height)
            return node
        if event.tag:
            message = f"a spec has no YAML tags, such as `{event.tag}`"
            self.report.error("yaml", self.span(event), message, "remove the tag")
        count_before, deepest_before, self.deepest = self.count, self.deepest, depth
        characters = len(event.value) if isinstance(event, yaml.ScalarEvent) else 0
        self.admit(event, 1 + characters // limits.NODE_CHARACTERS, depth)
        if isinstance(event, yaml.ScalarEvent):
            node = self.scalar(event)
        else:
            node = self.collection(event, depth)
        if event.anchor:
            self.anchors[event.anchor] = (node, self.count - count_before, self.deepest - depth)
        self.deepest = max(self.deepest, deepest_before)
        return node

    def scalar(self, event: Any) -> Node:
        span = self.span(event)
        if len(event.value) > limits.TEXT_CHARACTERS:
            message = f"this text is longer than {limits.TEXT_CHARACTERS:,} characters"
            raise spec_error("limit", span, message, "shorten it, or close its quotes")
        if not event.style:
            if odd := re.search(_ODD_SPACE, span.text):
                raise _odd_space(self.source, span.start + odd.start())
            return Node(_scalar(event.value), span)
        try:  # JSON spells a character beyond U+FFFF as two escapes
            return Node(event.value.encode("utf-16", "surrogatepass").decode("utf-16"), span)
        except UnicodeDecodeError:
            message = "this escape is half of a surrogate pair, which is not a character"
            raise spec_error("yaml", span, message, "write the character itself") from None

    def collection(self, start: Any, depth: int) -> Node:
        items = []
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            items.append(self.node(event, depth + 1))
        is_mapping = isinstance(start, yaml.MappingStartEvent)
        if start.flow_style:
            items = self.mend_cut_expressions(items, 2 if is_mapping else 1)
        node = Node(self.mapping(items) if is_mapping else items, self.span(start, event))
        if is_mapping and len(node.value) > limits.KEYS:
            message = f"this mapping has more than {limits.KEYS:,} keys"
            raise spec_error("limit", node.span, message, "use a list")
        return node

    def mend_cut_expressions(self, items: list[Node], stride: int) -> list[Node]:
        """In `{in: min(a, b)}` YAML sees `min(a` and a key `b)`. Reports that, and drops `b)`."""
        kept: list[Node] = []
        at = 0
        while at < len(items):
            entry, at = items[at : at + stride], at + stride
            unclosed, end = _open_brackets(entry[-1]), at
            while unclosed > 0 and end < len(items):
                unclosed, end = unclosed + _open_brackets(items[end]), end + stride
            if unclosed > 0:  # never closed, which the expression's parser reports
                return kept + entry + items[at:]
            if end > at:
                span = replace(entry[-1].span, end=items[end - stride].span.end)
                message = "YAML cuts this expression at the comma"
                self.report.error("quote", span, message, f'quote this expression: "{span.text}"')
                entry[-1], at = Node(BROKEN, span), end
            kept += entry
        return kept

    def mapping(self, items: list[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in zip(items[::2], items[1::2], strict=True):
            name = key.value if isinstance(key.value, str) else key.span.text
            if isinstance(key.value, dict | list):
                self.report.error("yaml", key.span, "a key must be a name", "write `name: value`")
            elif key.span.text == "<<":
                for other in value.value if isinstance(value.value, list) else [value]:
                    if isinstance(other.value, dict):
                        merged |= {k: v for k, v in other.value.items() if k not in merged}
                    else:
                        message = "only a mapping can be merged"
                        self.report.error("yaml", key.span, message, "write `<<: *anchor`")
            elif name in own:
                message, first = f"`{name}` is given twice", (own[name].key_span, "first here")
                self.report.add(spec_error("duplicate", key.span, message, "remove one", first))
            else:
                own[name] = replace(value, key=key.span)
        return merged | own


def _syntax_error(source: Source, error: yaml.YAMLError) -> SpecError:
    if isinstance(error, yaml.reader.ReaderError):
        span = Span(source, error.position, error.position + 1)
        return spec_error("yaml", span, "a spec cannot hold this control character", "remove it")
    assert isinstance(error, yaml.MarkedYAMLError) and error.problem_mark
    span = Span(source, error.problem_mark.index, error.problem_mark.index + 1)
    if span.text == "\t":
        return spec_error("yaml", span, "YAML does not allow a tab here", "use spaces")
    if odd := re.search(rf"""(?m)^[^#'"\n]*?{_ODD_SPACE}""", source.text[: span.end]):
        return _odd_space(source, odd.end() - 1)
    notes, help = [], "check the indentation, and that brackets and quotes are closed"
    if error.context == "while scanning an alias":
        help = "quote text that begins with `*`"
    elif error.context_mark and error.context_mark.line != error.problem_mark.line:
        at = error.context_mark.index
        notes.append((Span(source, at, at + 1), str(error.context)))
    elif span.text == "[":
        help = "inside { } or [ ], quote an expression that has square brackets"
    return spec_error("yaml", span, f"this is not valid YAML: {error.problem}", help, *notes)


def parse_yaml(source: Source, report: Report) -> Node:
    """Raises what stops the reading; reports the rest."""
    try:
        return _Reader(source, report).document()
    except yaml.YAMLError as error:
        raise _syntax_error(source, error) from None
