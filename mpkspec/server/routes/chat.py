"""`POST /v1/chat/completions`."""

from typing import Any, ClassVar

from pydantic import ConfigDict, Field

from mpkspec.api.results import Delta, Logprob, ToolCallDelta
from mpkspec.server.body import Part
from mpkspec.server.calls import Call, Choice
from mpkspec.server.errors import ApiError, blaming
from mpkspec.server.fields import (
    ChoicesFields,
    Effort,
    Items,
    Json,
    NewTokens,
    TemplateFields,
    TopLogprobs,
    template_variables,
)
from mpkspec.server.reply import Writer
from mpkspec.server.routes.choices import ChoicesWriter, token_logprobs
from mpkspec.server.service import Service
from mpkspec.text.messages import Role
from mpkspec.text.reply.parts import ToolCall


class Message(Part):
    """The rest of it is checked where it is rendered, as for the Python API."""

    model_config = ConfigDict(extra="allow")

    role: Role


def for_template(messages: list[Message]) -> list[Json]:
    plain = [{"role": message.role, **(message.model_extra or {})} for message in messages]
    for index, message in enumerate(plain):
        for key in message.keys() & {"audio", "function_call"}:
            param = f"messages[{index}].{key}"
            raise ApiError(f"`{param}` is not supported", param, code="unsupported_parameter")
    return plain


class ChatFields(ChoicesFields, TemplateFields):
    idle: ClassVar = ChoicesFields.idle | {
        "add_special_tokens": (False,),
        "echo": (False,),
        "functions": ([],),
        "include_reasoning": (True,),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

    messages: Items[Message] = Field(min_length=1)
    max_tokens: NewTokens | None = None
    max_completion_tokens: NewTokens | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Items[Json] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None


def _reasoning(text: str) -> Json:
    """Clients know it by either name."""
    return {"reasoning": text, "reasoning_content": text} if text else {}


def _call(call: ToolCall | ToolCallDelta) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _call_delta(call: ToolCallDelta) -> Json:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    return {"index": call.index} | _call(call)


class ChatWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _logprobs(self, choice: Choice, logprobs: list[Logprob]) -> Json:
        return {"content": token_logprobs(choice, logprobs, self.codec), "refusal": None}

    def whole_choice(self, choice: Choice) -> Json:
        reply = choice.transcript.generation()
        content = None if reply.tool_calls and not reply.text else reply.text
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if reply.tool_calls:
            message["tool_calls"] = list(map(_call, reply.tool_calls))
        return {
            "index": choice.index,
            "message": message | _reasoning(reply.reasoning),
            "logprobs": self._logprobs(choice, reply.logprobs or []) if self.has_logprobs else None,
            "finish_reason": reply.finish_reason,
        }

    def chunk_choices(self, choice: Choice, delta: Delta, is_first: bool) -> list[Json]:
        said, chunks = _reasoning(delta.reasoning), []
        empty = {"index": choice.index, "delta": {}, "logprobs": None, "finish_reason": None}
        if delta.content:
            said["content"] = delta.content
        if delta.tool_calls:
            said["tool_calls"] = list(map(_call_delta, delta.tool_calls))
        if is_first:
            chunks.append(empty | {"delta": {"role": "assistant", "content": ""}})
        if delta.logprobs:
            logprobs = self._logprobs(choice, delta.logprobs)
            chunks.append(empty | {"delta": said, "logprobs": logprobs})
        elif said:
            chunks.append(empty | {"delta": said})
        if delta.finish_reason:
            chunks.append(empty | {"finish_reason": delta.finish_reason})
        return chunks


def begin(service: Service, fields: ChatFields) -> Writer:
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
    variables = template_variables(fields.variables(), fields.reasoning_effort)
    form = fields.reply_form()
    with blaming("messages", template_variables="chat_template_kwargs", **form.fields):
        prompts = service.prepare(
            fields,
            [for_template(fields.messages)],
            "max_completion_tokens" if fields.max_completion_tokens else "max_tokens",
            logprobs=fields.top_logprobs if fields.logprobs else None,
            tools=fields.tools,
            tool_choice=fields.tool_choice,
            parallel_tool_calls=fields.parallel_tool_calls,
            template_variables=variables,
            **form.keywords,
        )
    call = Call(prompts, fields.n, fields.stream)
    return ChatWriter(call, service.settings.name, fields.stream_options)
