"""Writes the grammar of a constrained reply, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from llguidance import regex_to_lark

from mpkspec.arguments import shown
from mpkspec.errors import FieldError
from mpkspec.schema.chat import ARGUMENTS, PLACEHOLDER, VALUE, Literals
from mpkspec.text.messages import expect
from mpkspec.text.reply.literals import BARE_KEY
from mpkspec.text.reply.markers import KEY
from mpkspec.text.reply.parameters import NOTES, bare_choices, is_bare_text, reachable, types_of
from mpkspec.text.reply.pattern import Choice, OwnGrammar, Pattern
from mpkspec.text.reply.syntax import Syntax
from mpkspec.text.reply.wanted import ANY_OBJECT, Schema, Tool, Wanted

SCHEMA_BYTES = 100_000
GRAMMAR_BYTES = 2_000_000
PROPERTIES = 500  # of one object

# Text that the grammar dictates may be spelled in any tokens. Otherwise llguidance tokenises it,
# in time that a schema can make unbounded, and fails where it spells a special token.
_OPTIONS = '%llguidance {"no_forcing": true}'
_IDS = {"$id": "/[a-zA-Z0-9]{9}/", "$index": "/[0-9]{1,4}/"}
_OWN = "own"  # the name of a request's own grammar, which is kept apart from ours
# Enough to indent, but not to fill the reply with. This also replaces a schema's own options.
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r" |\n[ \t]{0,32}"}}
# Of a tool's schema, those that cannot be kept to while parameters are written one by one.
_WHOLE_OBJECT_KEYWORDS = (
    *("anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "minProperties", "maxProperties"),
    *("dependentRequired", "dependentSchemas", "dependencies", "propertyNames"),
)


def _check_schema(field: str, schema: Schema) -> None:
    size = len(json.dumps(schema, separators=(",", ":"), ensure_ascii=False).encode())
    if size > SCHEMA_BYTES:
        raise FieldError(field, f"has {size:,} bytes; the limit is {SCHEMA_BYTES:,}")
    values: list[Any] = [schema]
    for value in values:  # which grows
        if isinstance(value, list | tuple):
            values += value
        if not isinstance(value, dict):
            continue
        values += value.values()
        for key in ("properties", "required"):
            if isinstance(keys := value.get(key), dict | list | tuple) and len(keys) > PROPERTIES:
                raise FieldError(field, f"has {len(keys):,} `{key}`; the limit is {PROPERTIES}")
        if isinstance(target := value.get("$ref"), str) and not target.startswith("#"):
            problem = f"has the $ref {shown(target)}; only those that begin with # are followed"
            raise FieldError(field, problem)


def _standing_alone(schema: Any, root: Schema) -> Schema:
    """A part of `root`, whose references still lead to the same places."""
    if '"$ref": "#' not in json.dumps(schema):
        return {"allOf": [schema]}
    inner = {key: value for key, value in root.items() if key != "$id"}
    text = json.dumps({"allOf": [schema], "$defs": {"root": inner}})
    return dict(json.loads(re.sub(r'(?<!\\)("\$ref": "#)(?=[/"])', r"\1/$defs/root", text)))


def _closed(parameters: Schema) -> Schema:
    """JSON Schema allows keys that it does not name, but a function takes no such arguments."""
    named, required = parameters.get("properties"), parameters.get("required", [])
    if not (isinstance(named, dict) and isinstance(required, list)):
        return parameters
    has_more = parameters.keys() & {"$ref", "patternProperties", *_WHOLE_OBJECT_KEYWORDS}
    if has_more or any(str(key) not in named for key in required):
        return parameters
    return {"additionalProperties": False} | parameters


def _arguments_of(tool: Tool) -> tuple[dict[str, Any], list[str]]:
    """Each parameter's schema, and the required names, for calls that write them one by one."""
    parts = reachable(tool.parameters, tool.parameters)
    if found := [key for part in parts for key in _WHOLE_OBJECT_KEYWORDS if key in part]:
        problem = f"has `{found[0]}` at its top, which this model's tool calls cannot follow"
        raise FieldError(tool.field, problem)
    required: list[str] = []
    properties: dict[str, Any] = {}
    for part in parts:
        keys = expect(f"{tool.field}.required", part.get("required", []), list)
        required += [expect(f"{tool.field}.required", key, str) for key in keys]
        properties |= expect(f"{tool.field}.properties", part.get("properties", {}), dict)
    others = tool.parameters.get("additionalProperties", True)
    properties |= {key: others for key in required if key not in properties}
    return properties, required


def _plain_kind(schema: Any) -> str | None:
    """`array` or `object`, if the schema says no more than what its items or properties are."""
    if not isinstance(schema, dict) or (kind := schema.get("type")) not in ("array", "object"):
        return None
    keywords = schema.keys() - NOTES - {"type"}
    if kind == "array":
        return "array" if keywords == {"items"} and isinstance(schema["items"], dict) else None
    is_closed = _closed(schema).get("additionalProperties") is False
    named, required = schema.get("properties"), schema.get("required", [])
    if not (is_closed and named and isinstance(named, dict) and isinstance(required, list)):
        return None
    is_plain = keywords <= {"properties", "required", "additionalProperties"}
    is_named = all(isinstance(key, str) and key in named for key in required)
    return "object" if is_plain and is_named else None


def _regex(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


class Lark:
    """`special` has the tokens that match only by id, and never as text."""

    def __init__(self, special: Mapping[str, int], stop_tokens: Collection[int]) -> None:
        self._special, self._stop_tokens = special, stop_tokens
        self._rules: dict[str, str] = {}  # names, by what follows them
        self._size = 0

    def _rule(self, body: str, options: str = "", prefix: str = "rule") -> str:
        self._size += len(body)
        if self._size > GRAMMAR_BYTES:
            raise FieldError("tools", f"would need a grammar of over {GRAMMAR_BYTES:,} bytes")
        return self._rules.setdefault(f"{options}: {body}", f"{prefix}_{len(self._rules)}")

    def _split(self, text: str) -> list[str]:
        """Text and special tokens by turns."""
        present = sorted((token for token in self._special if token in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]

    def _text(self, form: str, **values: str) -> str:
        """Up to any stop token, which every grammar ends with. `values` stay plain text."""
        items = []
        for at, part in enumerate(self._split(form)):
            if at % 2 and self._special[part] in self._stop_tokens:
                break
            if at % 2:
                items.append(f"<[{self._special[part]}]>")
                continue
            for piece in re.split(r"(\$id|\$index)", part):
                if piece in _IDS:
                    items.append(self._rule(_IDS[piece], prefix="ID"))
                    continue
                filled = PLACEHOLDER.sub(lambda match: values.get(match[0][1:], match[0]), piece)
                items += [json.dumps(filled)] if filled else []
        return " ".join(items)

    def _lexeme(self, pattern: str, not_first: str) -> str:
        but = f" & ~/{_regex(not_first)}(?s:.*)/" if not_first else ""
        return self._rule(pattern + but, prefix="FREE")

    def _without(self, marker: str, not_first: str = "") -> str:
        """Any text that lacks `marker`, and does not begin with `not_first`."""
        return self._lexeme(f"/(?s:.*)/ & ~/(?s:.*){_regex(marker)}(?s:.*)/", not_first)

    def _through(self, marker: str, not_first: str = "") -> str:
        """Any text, and then the first `marker`."""
        if len(self._split(marker)) == 1:
            return self._rule(self._lexeme(f"/(?s:.*){_regex(marker)}/", not_first), "[lazy]")
        # The parser would take the marker for one even if it were spelled in ordinary tokens.
        return f"{self._without(marker, not_first)} {self._text(marker)}"

    def _json(self, schema: Schema) -> str:
        return self._rule(f"%json {json.dumps(schema | _JSON_OPTIONS)}")

    def _value(self, schema: Any, root: Schema, closing: str) -> str:
        """The rule for one parameter's value, and the text that closes it."""
        if not is_bare_text(schema, root):
            return f"{self._json(_standing_alone(schema, root))} {self._text(closing)}"
        if (texts := bare_choices(schema, root)) is None:
            after = closing[len(closing.rstrip()) :]
            return f"{self._through(closing.strip())} {self._text(after)}"
        if not texts:
            return self._json({"enum": []})  # which llguidance refuses
        return self._rule(" | ".join(self._text(VALUE + closing, value=text) for text in texts))

    def _parameters(self, form: str, tool: Tool) -> str:
        properties, required = _arguments_of(tool)
        opening, _, closing = form.partition(VALUE)
        items = []
        for key, schema in properties.items():
            if not re.fullmatch(KEY, key) or key != key.strip():
                problem = f"has the key {shown(key)}, which this model's tool calls cannot spell"
                raise FieldError(tool.field, problem)
            if schema is not False:
                value = self._value(schema, tool.parameters, closing)
                rule = self._rule(f"{self._text(opening, key=key)} {value}")
                items.append(rule if key in required else f"{rule}?")
        return " ".join(items)

    def _literal(self, literals: Literals, schema: Any, root: Schema) -> str:
        """As JSON, wherever the model's own notation cannot be held to the schema."""
        quote, kind = literals.quote, _plain_kind(schema)
        if quote and kind == "array":
            item, comma = self._literal(literals, schema["items"], root), json.dumps(literals.comma)
            return self._rule(f'"[" ({item} ({comma} {item})*)? "]"')
        if quote and kind == "object":
            pairs = self._pairs(literals, schema["properties"], schema.get("required", []), root)
            return self._rule(f'"{{" {pairs} "}}"')
        ways, types = [self._json(_standing_alone(schema, root))], types_of(schema, root)
        if quote and is_bare_text(schema, root):
            if (texts := bare_choices(schema, root)) is None:
                ways.append(f"{self._text(quote)} {self._through(quote)}")
            else:
                quotable = (text for text in texts if text != "null" and quote not in text)
                ways += [self._text(quote + VALUE + quote, value=text) for text in quotable]
        elif not quote and types == {"boolean"} and schema.keys() - NOTES == {"type"}:
            ways += ['"True"', '"False"']
        return self._rule(" | ".join(ways))

    def _pairs(
        self, literals: Literals, properties: dict[str, Any], required: list[str], root: Schema
    ) -> str:
        """Keys and their values, with commas only between those that are there."""
        keys = [key for key, schema in properties.items() if schema is not False]
        keys = sorted(keys, key=str.lower) if literals.sorted_keys else keys
        first = later = ""  # the keys from here on, when none or some have come before them
        for key in reversed(keys):
            spelt = key if re.fullmatch(BARE_KEY, key) else json.dumps(key)
            value = self._literal(literals, properties[key], root)
            pair = f"{json.dumps(spelt + literals.equals)} {value}"
            is_optional = key not in required
            first = self._rule(f"{pair} {later}" + (f" | {first}" if is_optional and first else ""))
            later = self._rule(f"({json.dumps(literals.comma)} {pair}){'?' * is_optional} {later}")
        return first if not first or set(required) & set(keys) else f"{first}?"

    def _arguments(self, syntax: Syntax, tool: Tool, is_checked: bool) -> str:
        """The rule for a call's arguments, and the text after them."""
        calls = syntax.calls
        assert calls
        tail = calls.forms[0].partition(ARGUMENTS)[2]
        if "$name(" in calls.forms[0] and "(" in tool.name:
            problem = f"has the name {shown(tool.name)}, which this model's tool calls cannot spell"
            raise FieldError("tools", problem)
        if not is_checked and calls.literals:
            closer, quote = syntax.closer, calls.literals.quote or ""
            assert closer
            quoted = (
                f"({self._without(closer)} {self._text(quote)})*" if quote in self._special else ""
            )
            return f"{quoted} {self._through(closer)}"
        if not is_checked and calls.parameter:
            return self._through(tail.split()[-1])
        if not is_checked:
            return f"{self._json(ANY_OBJECT)} {self._text(tail, name=tool.name)}"
        _check_schema(tool.field, tool.parameters)
        if "object" not in (types_of(tool.parameters, tool.parameters) or {"object"}):
            raise FieldError(tool.field, "must describe an object")
        if calls.parameter:
            arguments = self._parameters(calls.parameter, tool)
        elif calls.literals:
            arguments = self._pairs(calls.literals, *_arguments_of(tool), tool.parameters)
        else:
            arguments = self._json(_closed(tool.parameters) | {"type": "object"})
        return f"{arguments} {self._text(tail, name=tool.name)}"

    def _calls(self, syntax: Syntax, wanted: Wanted, written: str = "") -> str:
        """The rule for a list of calls, without the beginning that is `written` already."""
        calls = syntax.calls
        assert calls
        head = calls.forms[0].partition(ARGUMENTS)[0]
        rests = {
            name: self._rule(self._arguments(syntax, tool, wanted.checks(tool)))
            for name, tool in wanted.tools.items()
        }

        def call(form: str) -> str:
            each = (f"{self._text(form, name=name)} {rest}" for name, rest in rests.items())
            return self._rule(" | ".join(each))

        several = wanted.several_calls and calls.separator is not None
        more = f"({self._text(calls.separator or '')} {call(head)})*" if several else ""
        first = call((calls.start + head).removeprefix(written))
        return self._rule(f"{first} {more} {self._text(calls.end)}")

    def _prose_then_calls(self, syntax: Syntax, wanted: Wanted) -> list[str]:
        """The alternatives for text followed by tool calls, of which either may be absent."""
        channels, opener = syntax.channels, syntax.opener
        if channels:
            header = self._rule(" | ".join(map(self._text, channels.content)))
            preamble = f"{header} {self._through(channels.end)} {self._text(channels.start)}"
            prose = f"{header} {self._without(channels.end)}"
            return [f"({preamble})? ({prose} | {self._calls(syntax, wanted)})"]
        assert opener
        # The lexer takes the longest match, so prose would swallow a marker that is only text.
        thinks = syntax.reasoning.start if syntax.reasoning else ""
        called = f"{self._through(opener, thinks)} {self._calls(syntax, wanted, opener)}"
        return [self._without(opener, thinks), called]

    def _pattern(self, pattern: Pattern, not_first: str) -> str:
        if isinstance(pattern, OwnGrammar):
            return f"@{_OWN}"
        if isinstance(pattern, Choice):
            texts = dict.fromkeys(map(json.dumps, pattern.texts))
            return self._rule(" | ".join(texts), prefix="CHOICE")
        regex = regex_to_lark(pattern.text, "d")  # in which \d is only 0 to 9
        return self._lexeme(f"/{regex}/", not_first)

    def _content(self, syntax: Syntax, wanted: Wanted) -> str:
        header = self._text(syntax.channels.content[0]) if syntax.channels else ""
        if wanted.pattern:
            thinks = syntax.reasoning.start if syntax.reasoning and not header else ""
            return f"{header} {self._pattern(wanted.pattern, thinks)}"
        assert wanted.schema is not None
        _check_schema("schema", wanted.schema)
        return f"{header} {self._json(wanted.schema)}"

    def write(self, syntax: Syntax, wanted: Wanted) -> str:
        reasoning, channels = syntax.reasoning, syntax.channels
        if wanted.forbids_prose:
            answers = [self._calls(syntax, wanted)] if syntax.calls else []
        else:
            answers = self._prose_then_calls(syntax, wanted)
        if wanted.content_field and not wanted.must_call:
            answers.append(self._content(syntax, wanted))
        start = self._rule(" | ".join(answers))
        if reasoning:
            gap = self._text(channels.start) if channels else r"/\n{1,2}/?"
            thought = f"{self._through(reasoning.end)} {gap}"
            if not syntax.starts_in_reasoning:
                thought = f"({self._text(reasoning.start)} {thought})?"
            start = f"{thought} {start}"
        rules = [name + rest for rest, name in self._rules.items()]
        grammars = [{"lark_grammar": "\n".join([_OPTIONS, f"start: {start}", *rules])}]
        if isinstance(wanted.pattern, OwnGrammar) and not wanted.must_call:
            grammars.append({"name": _OWN, "lark_grammar": wanted.pattern.lark})
        return json.dumps({"grammars": grammars})
