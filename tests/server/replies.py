"""Asks for a reply whole and streamed, and checks both against the types of `openai`."""

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
TOOLS = [{"type": "function", "function": WEATHER}]


def user(content):
    return [{"role": "user", "content": content}]


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def as_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def checked(kind, reply):
    """The client builds its objects without checking them."""
    kind.model_validate(reply.to_dict(), strict=True)
    return reply


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]


def _gist(completion):
    def of_choice(choice):
        message, tokens = choice.message, choice.logprobs.content if choice.logprobs else ()
        texts = message.content or "", getattr(message, "reasoning", "")
        spelled = [token.bytes for token in tokens]
        return choice.index, *texts, calls_of(message), spelled, choice.finish_reason

    counts = completion.usage.to_dict() | {"prompt_tokens_details": None}
    return list(map(of_choice, completion.choices)), counts


def chat_both_ways(client, **request):
    """Gives the whole reply and the stream's chunks, which must agree."""
    create, state = client.chat.completions.create, ChatCompletionStreamState()
    whole = checked(ChatCompletion, create(**request))
    chunks = list(create(**request, stream=True, stream_options={"include_usage": True}))
    for chunk in chunks:
        state.handle_chunk(checked(ChatCompletionChunk, chunk))
    assert _gist(state.current_completion_snapshot) == _gist(whole)
    assert len({chunk.id for chunk in chunks}) == 1
    return whole, chunks
