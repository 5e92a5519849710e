"""The request of `/v1/responses`, and its translation into a chat's messages and tools."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Discriminator, Field, Tag, field_validator

from mpkspec.server.body import Fields, Part
from mpkspec.server.fields import (
    Effort,
    Items,
    Json,
    NewTokens,
    ResponseFormat,
    SamplingFields,
    TopLogprobs,
)


class TextPart(Part):
    type: Literal["input_text", "output_text", "reasoning_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


def _as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


Content = Annotated[Items[TextPart], BeforeValidator(_as_parts)]


def _text(content: list[TextPart]) -> str:
    return "\n".join(part.text for part in content)


class MessageItem(Part):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Part):
    content: Content = Field(default_factory=list)


class CallItem(Part):
    call_id: str
    name: str
    arguments: str


class ResultItem(Part):
    call_id: str
    output: Content


def _item_type(item: Any) -> str | None:
    return str(item.get("type") or "message") if isinstance(item, dict) else None


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")],
    Discriminator(
        _item_type,
        custom_error_type="item",
        custom_error_message="An item is a message, reasoning, a function call or its output",
    ),
]


class Tool(Part):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class NamedTool(Part):
    type: Literal["function"]
    name: str

    def as_in_chat(self) -> Json:
        return {"type": "function", "function": {"name": self.name}}


class AllowedTools(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[NamedTool]

    def as_in_chat(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.as_in_chat() for tool in self.tools]}
        return {"type": self.type, "allowed_tools": allowed}


class Text(Fields):
    idle: ClassVar = {"verbosity": ("medium",)}

    format: ResponseFormat = Field(default_factory=lambda: ResponseFormat(type="text"))

    @field_validator("format", mode="before")
    @classmethod
    def _as_in_chat(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") == "json_schema":
            return {"type": "json_schema", "json_schema": given}
        return given

    def echoed(self) -> Json:
        own = self.format.json_schema
        return {
            "format": {"type": self.format.type} | (own.model_dump(by_alias=True) if own else {})
        }


class Reasoning(Fields):
    harmless = frozenset({"summary", "generate_summary"})
    idle: ClassVar = {"context": ("auto",), "mode": ("standard",)}

    effort: Effort | None = None


class ResponseFields(SamplingFields):
    # `max_tool_calls` counts only OpenAI's built-in tools.
    harmless = SamplingFields.harmless - {"metadata"} | {"max_tool_calls", "client_metadata"}
    idle: ClassVar = SamplingFields.idle | {"background": (False,), "truncation": ("disabled",)}

    input: Items[Item] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: NewTokens | None = None
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: Text = Field(default_factory=Text)
    reasoning: Reasoning = Field(default_factory=Reasoning)
    include: Items[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(
        default_factory=list
    )
    top_logprobs: TopLogprobs = 0
    metadata: Json = Field(default_factory=dict)
    chat_template_kwargs: Json = Field(default_factory=dict)

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def messages(self) -> list[Json]:
        """The reasoning, the text and the calls of one turn become one assistant's message."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})

        def turn(*without: str) -> Json:
            last = messages[-1] if messages else {}
            if last.get("role") != "assistant" or last.keys() & without:
                messages.append({"role": "assistant"})
            return messages[-1]

        for item in self.input:
            if isinstance(item, ResultItem):
                result = {"tool_call_id": item.call_id, "content": _text(item.output)}
                messages.append({"role": "tool"} | result)
            elif isinstance(item, CallItem):
                function = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": function}
                turn().setdefault("tool_calls", []).append(call)
            elif isinstance(item, ReasoningItem):
                if item.content:
                    turn("reasoning", "content", "tool_calls")["reasoning"] = _text(item.content)
            elif item.role == "assistant":
                turn("content")["content"] = _text(item.content)
            else:
                messages.append({"role": item.role, "content": _text(item.content)})
        return messages

    def chat_tools(self) -> list[Json]:
        functions = (tool.model_dump(exclude={"type"}, exclude_none=True) for tool in self.tools)
        return [{"type": "function", "function": function} for function in functions]

    def chat_tool_choice(self) -> str | Json:
        if isinstance(self.tool_choice, str):
            return self.tool_choice
        return self.tool_choice.as_in_chat()

    def logprobs(self) -> int | None:
        is_wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if is_wanted else None
