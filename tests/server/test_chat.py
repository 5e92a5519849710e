"""Chat completions, with scripted replies."""

import json

import openai
import pytest
from pydantic import BaseModel

from tests.server.replies import TOOLS, as_schema, call, calls_of, chat_both_ways, user
from tests.server.scripted import END, XML_CALLS, scripted

CHAT = "/v1/chat/completions"


@pytest.fixture
def say(server, client):
    def both_ways(reply, messages=None, **request):
        server.will_say(reply, reply)
        messages = messages or user("?")
        whole, chunks = chat_both_ways(client, model="tiny", messages=messages, **request)
        return whole.choices[0], chunks

    return both_ways


def test_a_tool_call_ends_with_tool_calls_or_if_cut_with_length(say):
    choice, _ = say(call("Oslo"), tools=TOOLS)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert calls_of(choice.message) == [("weather", '{"city": "Oslo"}')]
    choice, _ = say(call("Oslo"), tools=TOOLS, max_tokens=46)
    assert choice.finish_reason == "length"
    assert calls_of(choice.message) == [("weather", '{"city": "O')]


def test_two_streamed_calls_have_their_own_indices_and_ids(say):
    choice, chunks = say(f"Both.\n{call('Oslo')}\n{call('Lima')}", tools=TOOLS)
    assert choice.message.content == "Both."
    deltas = [d for chunk in chunks for c in chunk.choices for d in c.delta.tool_calls or ()]
    named = [delta for delta in deltas if delta.id]
    assert [delta.index for delta in named] == [0, 1] and named[0].id != named[1].id
    for index, city in enumerate(["Oslo", "Lima"]):
        pieces = [delta.function.arguments for delta in deltas if delta.index == index]
        assert len(pieces) > 2 and json.loads("".join(pieces)) == {"city": city}


def test_with_tool_choice_none_a_call_is_only_text(say):
    choice, _ = say(call("Oslo"), tools=TOOLS, tool_choice="none")
    assert (choice.message.content, choice.message.tool_calls) == (call("Oslo"), None)


@pytest.mark.parametrize("how", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_call_fits_its_schema_whatever_the_weights(client, how):
    whole, _ = chat_both_ways(
        client,
        model="tiny",
        messages=user("?"),
        tools=TOOLS,
        tool_choice=how,
        parallel_tool_calls=False,
        reasoning_effort="none",
        seed=1,
    )
    ((name, arguments),) = calls_of(whole.choices[0].message)
    assert name == "weather" and json.loads(arguments)["city"] in ("Oslo", "Lima")


class Weather(BaseModel):
    city: str


def test_the_clients_helpers_can_count_on_a_strict_tool(server, client):
    chat, tool = client.chat.completions, openai.pydantic_function_tool(Weather, name="weather")
    request, right = {"model": "tiny", "messages": user("?"), "tools": [tool]}, f"So.{call('Oslo')}"
    server.will_say(right, right, right.replace("city", "town"))
    with chat.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for reply in streamed, chat.parse(**request):
        (message,) = (choice.message for choice in reply.choices)
        assert message.content == "So."
        assert message.tool_calls[0].function.parsed_arguments == Weather(city="Oslo")
    with pytest.raises(openai.InternalServerError, match="grammar"):  # it forbids the script
        chat.parse(**request)


@pytest.mark.parametrize(
    "way",
    [
        {"guided_json": {"const": [7]}, "guided_decoding_backend": "outlines"},
        {"guided_json": '{"const": [7]}'},
        {"structured_outputs": {"json": {"const": [7]}, "regex": None, "json_object": False}},
    ],
)
def test_a_schema_may_come_as_for_vllm(server, way):
    chat = {"messages": user("?"), "reasoning_effort": "none"}
    assert json.loads(server.ask(CHAT, chat | way)[1]["choices"][0]["message"]["content"]) == [7]
    (choice,) = server.ask("/v1/completions", {"prompt": "?", "max_tokens": 99} | way)[1]["choices"]
    assert json.loads(choice["text"]) == [7]


def test_fields_that_change_nothing_are_let_through(say):
    idle = {"bad_words": [], "spaces_between_special_tokens": False, "return_token_ids": False}
    prediction = {"type": "content", "content": "No"}
    assert say("Hello", prediction=prediction, extra_body=idle)[0].message.content == "Hello"


def test_a_tool_may_have_returned_nothing(server, say):
    say("a", [*user("?"), {"role": "tool", "tool_call_id": "1", "content": None}])
    assert server.last_prompt.endswith(f"[tool]{END}[assistant]")


def test_xml_parameters_take_the_types_of_their_schema(tmp_path):
    either = {"anyOf": [{"type": "object"}, {"type": "null"}]}
    parameters = {"type": "object", "properties": {"code": {"type": "string"}, "more": either}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    body = '<parameter=code>\n123\n</parameter>\n<parameter=more>\n{"a": 1}\n</parameter>\n'
    with scripted(tmp_path, XML_CALLS) as server, server.client() as client:
        server.will_say(*2 * [f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"])
        whole, _ = chat_both_ways(client, model="tiny", messages=user("?"), tools=tools)
    ((_, arguments),) = calls_of(whole.choices[0].message)
    assert json.loads(arguments) == {"code": "123", "more": {"a": 1}}


def test_a_reply_can_be_sent_back_with_its_result(server, say):
    message = say(call("Oslo"), tools=TOOLS)[0].message
    parts = [{"type": "text", "text": "Cold"}]
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": parts}
    say("Brr", [*user("?"), message.model_dump(), result], tools=TOOLS)
    assert server.last_prompt.endswith(
        f"[assistant]weather city=Oslo{END}[tool]Cold{END}[assistant]"
    )


def test_one_text_part_is_the_same_prompt_as_its_text(server, say):
    say("a", [{"role": "developer", "content": "Hi"}, *user([{"type": "text", "text": "{{ 1 }}"}])])
    assert server.last_prompt == f"[system]Hi{END}[user]{{{{ 1 }}}}{END}[assistant]"


@pytest.mark.parametrize(
    ("variables", "reply", "reasoning"),
    [
        ({}, "<think>Hmm</think>Yes", "Hmm"),
        ({"opens_thinking": True}, "Hmm</think>Yes", "Hmm"),
        ({"enable_thinking": False}, "Yes", None),
    ],
)
def test_reasoning_comes_apart_from_the_answer(say, variables, reply, reasoning):
    message = say(reply, extra_body={"chat_template_kwargs": variables})[0].message.to_dict()
    assert message["content"] == "Yes"
    assert message.get("reasoning") == message.get("reasoning_content") == reasoning


def test_a_schema_leaves_the_reasoning_free(say):
    choice, _ = say("<think>Not [JSON</think>[1,2]", response_format=as_schema({"type": "array"}))
    assert (choice.message.reasoning, json.loads(choice.message.content)) == ("Not [JSON", [1, 2])


def test_the_bytes_of_a_split_character_join(say):
    choice, _ = say("🦊", logprobs=True, top_logprobs=20)
    tokens = choice.logprobs.content
    assert [token.bytes for token in tokens] == [[240], [159], [166], [138]]
    assert choice.message.content == "🦊"
    assert all(len({top.token for top in token.top_logprobs}) > 10 for token in tokens)


def test_a_stream_ends_with_its_usage_and_then_done(server):
    server.will_say("Hello world")
    request = {"messages": user("?"), "stream": True, "stream_options": {"include_usage": True}}
    *events, done, nothing = server.ask(CHAT, request)[1].split("\n\n")
    *earlier, last = (json.loads(event.removeprefix("data: ")) for event in events)
    assert (done, nothing, last["choices"]) == ("data: [DONE]", "", [])
    assert last["usage"]["completion_tokens"] == 3
    assert last["usage"]["prompt_tokens"] == len("[user]?$[assistant]")
    assert all(chunk["usage"] is None and chunk["choices"] for chunk in earlier)


def test_usage_may_come_with_every_chunk(server, client):
    server.will_say("Hello world")
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = client.chat.completions.create(
        model="tiny", messages=user("?"), stream=True, stream_options=options
    )
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and counts[0] >= 1 and counts[-2:] == [3, 3]


def test_no_part_of_a_stop_string_is_sent(say):
    choice, _ = say("Hello world and more", stop="lo w")
    assert (choice.message.content, choice.finish_reason) == ("Hel", "stop")


def test_choices_differ_and_repeat_with_their_seed(client):
    request = {"model": "tiny", "messages": user("?"), "max_completion_tokens": 12, "seed": -5}
    whole, _ = chat_both_ways(client, **request, n=3, extra_body={"ignore_eos": True})
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (19, 36)


def test_every_sampling_field_reaches_the_engine(server):
    same = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "seed": 3}
    same |= {"presence_penalty": 0.25, "frequency_penalty": -0.5, "repetition_penalty": 1.5}
    others = {
        "logit_bias": {"9": 100},
        "stop_token_ids": [*range(40, 9, -1), 9],
        "user": "u",
        "best_of": 1,
        "x": None,
    }
    status, reply = server.ask(CHAT, {"messages": user("?")} | same | others)
    assert (status, reply["choices"][0]["finish_reason"]) == (200, "stop")
    assert vars(server.sequences[-1].request.sampling) == same | {"logit_bias": ((9, 100),)}
    assert server.sequences[-1].tokens[19:] == [9]
