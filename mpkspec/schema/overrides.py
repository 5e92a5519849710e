"""Merges params along the `extends` chain, and applies overrides."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mpkspec.errors import InputError, suggest
from mpkspec.schema import limits
from mpkspec.schema.diagnostics import Report, SpecError, spec_error
from mpkspec.schema.document import Document
from mpkspec.schema.expressions.evaluate import is_number
from mpkspec.schema.expressions.expression import check_name
from mpkspec.schema.expressions.params import default_of, literal
from mpkspec.schema.source import Source, Span
from mpkspec.schema.tuning import Tuning
from mpkspec.schema.validation import describe
from mpkspec.schema.yaml_tree import BROKEN, Node, parse_yaml

Overrides = Mapping[str, Any] | Sequence[str] | str | None

_COMMAND_LINE = "--set"
# These are kept among the overrides, with which a trace or a tool lowers a spec again.
_QUANTIZE, _KV_CACHE = _FLAGS = "--quantize ", "--kv-cache "
WITH_HEAD = "+head"  # after its format


def _as_json(value: Any) -> str:
    """NumPy's and torch's numbers and arrays are written as Python's."""
    return json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))


def override_texts(overrides: Overrides) -> tuple[str, ...]:
    """Each as `NAME=VALUE`."""
    if isinstance(overrides, Mapping):
        try:
            return tuple(f"{name}={_as_json(v)}" for name, v in overrides.items())
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"an override is not a value that a spec can hold: {error}") from None
    if overrides is None or isinstance(overrides, str):
        return (overrides,) if overrides else ()
    if not isinstance(overrides, Collection) or not all(isinstance(t, str) for t in overrides):
        raise InputError("overrides are a mapping of params to values, or texts like NAME=VALUE")
    return tuple(overrides)


def quantize_override(format: str) -> str:
    return _QUANTIZE + format


def kv_cache_override(format: str) -> str:
    return _KV_CACHE + format


def param_overrides(texts: Sequence[str]) -> list[str]:
    return [text for text in texts if not text.startswith(_FLAGS)]


def without_quantize(texts: Sequence[str]) -> list[str]:
    return [text for text in texts if not text.startswith(_QUANTIZE)]


def overriding_kv_cache(texts: Sequence[str]) -> str | None:
    formats = (text.removeprefix(_KV_CACHE) for text in texts[::-1] if text.startswith(_KV_CACHE))
    return next(formats, None)


def format_overrides(texts: Sequence[str]) -> list[str]:
    """`--quantize` and `--kv-cache`, which cover a drafter too."""
    return [text for text in texts if not param_overrides([text])]


def overriding_quantize(texts: Sequence[str]) -> Node | None:
    """The `quantize` section that takes the place of the spec's, if one does."""
    for text in reversed(texts):
        if text.startswith(_QUANTIZE):
            span = Span(Source(_QUANTIZE.strip(), text), len(_QUANTIZE), len(text))
            format = span.text.removesuffix(WITH_HEAD)
            head = {"head": Node(True, span)} if format != span.text else {}
            return Node({"format": Node(format, span), **head}, span)
    return None


def as_flags(texts: Sequence[str]) -> list[str]:
    return [text if text.startswith(_FLAGS) else f"{_COMMAND_LINE} {text}" for text in texts]


def _kind(node: Node) -> str | None:
    """The type of a param as a message names it. None if it may replace any type."""
    value = literal(node)
    if value is None or value is BROKEN or default_of(node):
        return None
    if is_number(value):
        return "a number"
    return {bool: "true or false", str: "text", list: "a list", dict: "a mapping"}[type(value)]


def _override(name: str, old: Node | None, new: Node, report: Report) -> Node:
    """`new` in place of `old`. Mappings merge key by key."""
    if old is None:
        return new
    expected, given = _kind(old), _kind(new)
    if expected and given and expected != given:
        help = f"write it like `{name}: {old.span.text.partition(chr(10))[0]}`"
        if expected == "a number":
            help += ", or `{default: EXPRESSION}` to compute it"
        message = f"`{name}` must be {expected}, but is {describe(new.plain())}"
        report.add(spec_error("type", new.span, message, help, (old.span, "the value it replaces")))
        return replace(new, value=BROKEN)
    if expected == given == "a mapping":
        changed = {k: _override(k, old.value.get(k), v, report) for k, v in new.value.items()}
        return replace(new, value=old.value | changed)
    return new


def _respan(node: Node, source: Source) -> Node:
    value = node.value
    if isinstance(value, dict):
        value = {key: _respan(item, source) for key, item in value.items()}
    elif isinstance(value, list):
        value = [_respan(item, source) for item in value]
    key = node.key and replace(node.key, source=source)
    return Node(value, replace(node.span, source=source), key)


def _spelt(dotted: str, span: Span) -> str:
    """How a param, or a part of one, is set in the kind of place that `span` is in."""
    if span.source.name == _COMMAND_LINE:
        return f"{dotted}=..."
    parts = dotted.split(".")
    return ": {".join(parts) + ": ..." + "}" * (len(parts) - 1)


def _not_a_param(name: str) -> str | None:
    """Help for a name that belongs elsewhere in a spec."""
    if name in Tuning.model_fields:
        return f"write `{name}` under `schedule`, in the spec's file"
    if name in Document.model_fields:
        return f"`{name}` is a section; write it at the top level of the spec's file"
    return None


@dataclass
class ParamMerger:
    read: Collection[str]  # the names that anything in the chain reads
    aliases: Mapping[str, str]
    report: Report
    nodes: dict[str, Node] = field(default_factory=dict)
    computed: dict[str, Node] = field(default_factory=dict)  # the defaults that `null` restores

    def add_file(self, root: Node) -> None:
        inherited = dict(self.nodes)
        for name, node in root.entries("params").items():
            with self.report.catching():
                check_name(name, node.key_span, "param")
                # Overriding a param that does not exist would otherwise do nothing, silently.
                if root.get("extends") and name not in inherited and name not in self.read:
                    raise self._unused(name, node.key_span, inherited)
                self._set(name, node)
            if len(self.nodes) > limits.KEYS:
                message = f"this spec has more than {limits.KEYS:,} params"
                self.report.error("limit", node.key_span, message, "put some in a list")
                self.report.raise_any()
        for key, node in root.value.items():
            if home := key if key in self.nodes else self._home(key, self.nodes):
                help = f"write `{_spelt(home, node.key_span)}` under `params`"
                self.report.improve_help("unknown-key", node.key_span, help)
            elif elsewhere := _not_a_param(key):
                self.report.improve_help("unknown-key", node.key_span, elsewhere)

    def add_override(self, text: str) -> None:
        """Reads `NAME=VALUE`, where NAME may be dotted and VALUE is YAML."""
        source = Source(_COMMAND_LINE, text)
        dotted, equals, written = text.partition("=")
        key = Span(source, 0, len(dotted))
        if not equals or not written.strip():
            raise spec_error("override", key, "an override needs a value", "write NAME=VALUE")
        if len(text) > limits.SPEC_BYTES:
            message = f"this override is longer than {limits.SPEC_BYTES:,} characters"
            raise spec_error("limit", key, message, "shorten it")
        name, *inner = dotted.strip().split(".")
        if name not in self.nodes:
            raise self._unknown(name, key, self.nodes)
        if len(inner) > limits.NESTING:
            raise spec_error("limit", key, "this name has too many parts", "shorten it")
        # Blanks in place of the name keep the value's spans true of the text as it was typed.
        masked = Source(source.name, " " * (len(dotted) + 1) + written)
        node = replace(_respan(parse_yaml(masked, self.report), source), key=key)
        for part in reversed(inner):
            node = Node({part: node}, node.span, key)
        self._set(name, node)

    def _set(self, name: str, new: Node) -> None:
        if default_of(new):
            self.computed[name] = new
        elif new.value is None:
            new = self.computed.get(name, new)
        old, checked = self.nodes.get(name), replace(new, value=BROKEN)
        with self.report.catching():
            if old:
                self._check_not_bare_expression(name, old, new)
                self._check_no_aliases(name, old, new)
            checked = new
        self.nodes[name] = _override(name, old, checked, self.report)

    def _check_not_bare_expression(self, name: str, old: Node, new: Node) -> None:
        words = re.findall(r"\w+", new.value) if isinstance(new.value, str) else []
        if default_of(old) and any(word in self.nodes for word in words):
            message = f"`{name}` is the text {describe(new.value)}, which is not worked out"
            help = f"to compute it, write `{{default: {new.span.text}}}`"
            raise spec_error("type", new.span, message, help)

    def _check_no_aliases(self, name: str, old: Node, new: Node) -> None:
        for key, item in new.value.items() if isinstance(new.value, dict) else ():
            is_new = (part := old.get(key)) is None or part.value is None
            if f"{name}.{key}" in self.aliases and is_new and item.value is not None:
                raise self._unknown(f"{name}.{key}", item.key_span, {})

    def _home(self, name: str, known: Mapping[str, Node]) -> str | None:
        """The dotted name of what `name` stands for in a config.json or inside a param."""
        inside = (f"{owner}.{name}" for owner, node in known.items() if node.get(name))
        return self.aliases.get(name) or next(inside, None)

    def _unused(self, name: str, span: Span, known: Mapping[str, Node]) -> SpecError:
        if self._home(name, known):
            return self._unknown(name, span, known)
        message = f"nothing uses the param `{name}`, and it overrides none"
        help = _not_a_param(name) or suggest(name, known, "params")
        return spec_error("unknown-param", span, message, help)

    def _unknown(self, name: str, span: Span, known: Mapping[str, Node]) -> SpecError:
        home = self._home(name, known)
        help = f"write `{_spelt(home, span)}`" if home else _not_a_param(name)
        help = help or suggest(name, known, "params")
        return spec_error("unknown-param", span, f"there is no param `{name}` to set", help)
