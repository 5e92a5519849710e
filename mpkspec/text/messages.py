"""Checks OpenAI's messages, and gives them the shape that chat templates expect."""

import hashlib
import itertools
import json
from collections.abc import Mapping
from typing import Any, Literal

from mpkspec.arguments import shown
from mpkspec.errors import FieldError
from mpkspec.json_files import is_nested_beyond

Message = dict[str, Any]
Role = Literal["system", "developer", "user", "assistant", "tool"]

NESTING = 64  # of any JSON value in a request
CONTINUES = "continue_final_message"  # given among the template's variables, as in transformers
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_KEYS = {"text": "text", "refusal": "refusal"}  # by the type of a part
_TEMPLATES_OWN = ("messages", "tools", "raise_exception", "strftime_now")


def json_text(field: str, value: Any) -> str:
    """Refuses what is not plain JSON, or is too deep for the code that will walk it."""
    if is_nested_beyond(value, NESTING):
        raise FieldError(field, f"is nested more than {NESTING} levels deep")
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()
    except UnicodeEncodeError:
        raise FieldError(field, "is not valid Unicode") from None
    except (TypeError, ValueError) as error:
        raise FieldError(field, f"must hold only JSON values: {error}") from None
    return text


def expect(field: str, value: Any, kind: type) -> Any:
    if not isinstance(value, list | tuple if kind is list else kind):
        wanted = {str: "text", list: "a list", dict: "a dict", bool: "true or false"}[kind]
        raise FieldError(field, f"must be {wanted}, not {shown(value)}")
    return value


def _text(field: str, content: Any) -> str:
    if not isinstance(content, list | tuple):
        return str(expect(field, content, str))
    texts = []
    for index, part in enumerate(content):
        kind = expect(f"{field}[{index}]", part, dict).get("type")
        if not isinstance(kind, str) or kind not in _TEXT_KEYS:
            raise FieldError(f"{field}[{index}].type", f"is {shown(kind)}; only text is supported")
        key = _TEXT_KEYS[kind]
        texts.append(expect(f"{field}[{index}].{key}", part.get(key), str))
    return "\n".join(texts)


def _arguments(field: str, given: Any) -> Any:
    """Text that is no JSON object stays text, since a model may have written it so."""
    if not isinstance(given, str):
        return {} if given is None else expect(field, given, dict)
    try:
        parsed = json.loads(given.strip() or "{}")
        json_text(field, parsed)
    except (ValueError, RecursionError):
        return given
    return parsed if isinstance(parsed, dict) else given


def _past_call(field: str, call: Any) -> dict[str, Any]:
    function = expect(f"{field}.function", expect(field, call, dict).get("function"), dict)
    name = expect(f"{field}.function.name", function.get("name"), str)
    arguments = _arguments(f"{field}.function.arguments", function.get("arguments"))
    return {"type": "function", **call, "function": {"name": name, "arguments": arguments}}


def _message(field: str, given: Any) -> Message:
    message = {key: item for key, item in expect(field, given, dict).items() if item is not None}
    role = expect(f"{field}.role", message.get("role"), str)
    content = message.get("content", "" if role in ("assistant", "tool") else None)
    message["content"] = _text(f"{field}.content", content)
    if calls := expect(f"{field}.tool_calls", message.pop("tool_calls", []), list):
        message["tool_calls"] = [
            _past_call(f"{field}.tool_calls[{index}]", call) for index, call in enumerate(calls)
        ]
    if key := next((key for key in _REASONING_KEYS if key in message), None):
        reasoning = expect(f"{field}.{key}", message[key], str)
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def check_messages(messages: Any) -> list[Message]:
    """Copies, in which each content is text and each call's arguments are parsed."""
    if not expect("messages", messages, list):
        raise FieldError("messages", "must not be empty")
    for index, message in enumerate(messages):
        json_text(f"messages[{index}]", message)
    return [_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def check_variables(variables: Any) -> dict[str, Any]:
    field = "template_variables"
    if variables is None:
        return {}
    json_text(field, expect(field, variables, dict))
    if taken := [name for name in _TEMPLATES_OWN if name in variables]:
        raise FieldError(field, f"cannot set `{taken[0]}`")
    if not isinstance(continues := variables.get(CONTINUES, False), bool):
        raise FieldError(field, f"must set `{CONTINUES}` to true or false, not {shown(continues)}")
    if continues and variables.get("add_generation_prompt"):
        raise FieldError(field, f"cannot set both `{CONTINUES}` and `add_generation_prompt`")
    return dict(variables)


def _with_short_id(owner: Mapping[str, Any], key: str, length: int) -> dict[str, Any]:
    given = owner.get(key)
    if not isinstance(given, str) or (len(given) == length and given.isalnum()):
        return dict(owner)
    return {**owner, key: hashlib.sha256(given.encode()).hexdigest()[:length]}


def with_short_ids(message: Message, length: int) -> Message:
    """For a template that refuses other ids. A call and its result still get the same one."""
    message = _with_short_id(message, "tool_call_id", length)
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_with_short_id(call, "id", length) for call in calls]
    return message


def with_ids_like(form: str, messages: list[Message]) -> list[Message]:
    """For a model that names the tool in a call's id, and would imitate any other ids.

    A result takes the new id of the latest call that had its old one.
    """
    renamed: dict[str, str] = {}
    numbers, result = itertools.count(), []
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            numbered = form.replace("$index", str(next(numbers)))
            calls.append(call | {"id": numbered.replace("$name", call["function"]["name"])})
            renamed[str(call.get("id"))] = calls[-1]["id"]
        changes: Message = {"tool_calls": calls} if calls else {}
        if "tool_call_id" in message and (new := renamed.get(str(message["tool_call_id"]))):
            changes["tool_call_id"] = new
        result.append(message | changes)
    return result


def with_one_preamble(message: Message) -> Message:
    """A template with channels takes reasoning or content before a call, but not both."""
    if not all(message.get(key) for key in ("tool_calls", "content", "thinking")):
        return message
    return message | {"content": "", "thinking": f"{message['thinking']}\n\n{message['content']}"}
