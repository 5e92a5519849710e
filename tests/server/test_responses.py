"""The Responses API, with scripted replies."""

import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.server.replies import WEATHER, call, checked
from tests.server.scripted import END, JSON_CALLS

TOOLS = [{"type": "function"} | WEATHER]
OTHER = {"type": "function", "name": "time"}
EVENT = TypeAdapter(ResponseStreamEvent)


def without_ids(response):
    items = [item.to_dict() | {"id": None, "call_id": None} for item in response.output]
    return response.status, items, response.usage.output_tokens, response.usage.input_tokens


@pytest.fixture
def say(server, client):
    def both_ways(reply, **request):
        request = {"model": "tiny", "input": "?"} | request
        server.will_say(reply, reply)
        whole = checked(Response, client.responses.create(**request))
        events = list(client.responses.create(**request, stream=True))
        for number, event in enumerate(events):
            EVENT.validate_python(event.to_dict(), strict=True)
            assert event.sequence_number == number
        assert without_ids(events[-1].response) == without_ids(whole)
        return whole, events

    return both_ways


def test_text_comes_in_the_order_of_events_that_clients_expect(server, say):
    whole, events = say("Hello world", instructions="Be brief")
    assert server.last_prompt == f"[system]Be brief{END}[user]?{END}[assistant]"
    assert (whole.status, whole.output_text) == ("completed", "Hello world")
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done", "completed"),
    ]


def test_a_reply_that_is_cut_is_incomplete(say):
    whole, events = say("Hello world", max_output_tokens=1)
    assert (whole.output_text, whole.incomplete_details.reason) == ("Hello", "max_output_tokens")
    assert (whole.output[0].status, events[-1].type) == ("incomplete", "response.incomplete")


def test_reasoning_and_calls_are_items_that_can_be_sent_back(server, say):
    whole, events = say(f"<think>Hmm</think>Both.{call('Oslo')}\n{call('Lima')}", tools=TOOLS)
    reasoning, _, *calls = whole.output
    assert (reasoning.content[0].text, whole.output_text) == ("Hmm", "Both.")
    assert whole.usage.output_tokens_details.reasoning_tokens == 4
    assert [json.loads(own.arguments)["city"] for own in calls] == ["Oslo", "Lima"]
    deltas = [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
    assert "".join(deltas) == calls[0].arguments + calls[1].arguments
    results = [{"type": "function_call_output", "call_id": c.call_id, "output": "9"} for c in calls]
    say("Cold", input=[{"role": "user", "content": "?"}, *whole.output, *results], tools=TOOLS)
    assert server.last_prompt == (
        f"{JSON_CALLS} weather[user]?{END}[assistant]Both.weather city=Osloweather city=Lima{END}"
        f"[tool]9{END}[tool]9{END}[assistant]"
    )


def test_a_past_refusal_is_text(server, say):
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}
    say("Yes", input=[refusal, {"role": "user", "content": "?"}])
    assert server.last_prompt == f"[assistant]No{END}[user]?{END}[assistant]"


def test_a_call_is_forced_from_the_allowed_tools(client):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [OTHER]}
    request = {"model": "tiny", "input": "?", "reasoning": {"effort": "none"}, "max_tool_calls": 1}
    tools = {"tools": [*TOOLS, OTHER], "tool_choice": choice, "parallel_tool_calls": False}
    whole = checked(Response, client.responses.create(**request, **tools))
    assert [(own.name, json.loads(own.arguments)) for own in whole.output] == [("time", {})]
    assert whole.tool_choice.to_dict() == choice


def test_the_clients_helpers_parse_a_schema_and_gather_a_stream(client):
    class Answer(BaseModel):
        sure: bool

    request = {"model": "tiny", "input": "?", "reasoning": {"effort": "none"}, "temperature": 0}
    parsed = client.responses.parse(**request, text_format=Answer).output_parsed
    with client.responses.stream(**request, text_format=Answer) as stream:
        assert stream.get_final_response().output_parsed == parsed
    assert isinstance(parsed, Answer)


def test_log_probabilities_come_on_request(server, client):
    server.will_say("🦊")
    whole = client.responses.create(model="tiny", input="?", top_logprobs=2)
    tokens = checked(Response, whole).output[0].content[0].logprobs
    assert [(own.bytes, len(own.top_logprobs)) for own in tokens] == [
        ([b], 2) for b in "🦊".encode()
    ]
