"""The fields that vLLM adds to OpenAI's."""

import pytest

from tests.server.replies import chat_both_ways, user
from tests.server.scripted import END

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def begun(text):
    return [*user("?"), {"role": "assistant", "content": text}]


def end_token(server):
    return server.service.checkpoint.codec.added_tokens[END]


@pytest.mark.parametrize(
    ("kind", "form"),
    [("choice", ["ab", "ac"]), ("regex", "a[bc]"), ("grammar", 'root ::= "a" ("b" | "c")')],
)
def test_structured_outputs_and_their_older_names(server, client, kind, form):
    for way in {"structured_outputs": {kind: form}}, {f"guided_{kind}": form}:
        request = {"model": "tiny", "n": 2, "seed": 0, "extra_body": way}
        whole, _ = chat_both_ways(client, messages=user("?"), reasoning_effort="none", **request)
        assert all(c.message.content in ("ab", "ac") for c in whole.choices)
        assert all(c.finish_reason == "stop" for c in whole.choices)
        assert server.ask(TEXT, {"prompt": "?"} | way)[1]["choices"][0]["text"] in ("ab", "ac")


@pytest.mark.parametrize(
    ("start", "reply", "reasoning", "content"),
    [
        ("Hello ", " world", None, " world"),
        ("", "<think>Hm</think>Yes", "Hm", "Yes"),
        ("<think>So", " far</think>Yes", " far", "Yes"),
        ("<think>So</think>Use ", "<think>", None, "<think>"),
    ],
)
def test_the_last_message_is_continued(server, client, start, reply, reasoning, content):
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    server.will_say(reply, reply)
    whole, _ = chat_both_ways(client, model="tiny", messages=begun(start), extra_body=fields)
    message = whole.choices[0].message.to_dict()
    assert server.last_prompt == f"[user]?{END}[assistant]{start}"
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)
    tokens = server.ask("/tokenize", {"messages": begun(start)} | fields)[1]["tokens"]
    assert tokens == server.sequences[-1].request.prompt.tolist()


def test_the_generation_prompt_can_be_left_out(server):
    server.ask(CHAT, {"messages": begun("a"), "add_generation_prompt": False, "max_tokens": 1})
    assert server.last_prompt == f"[user]?{END}[assistant]a{END}"


@pytest.mark.parametrize("least", [0, 1, 5])
def test_no_stop_token_comes_before_min_tokens(server, least):
    request = {"prompt": "?", "min_tokens": least, "temperature": 0, "stop_token_ids": [9]}
    for stop in end_token(server), 9:
        reply = server.ask(TEXT, request | {"logit_bias": {str(stop): 100}})[1]
        assert reply["choices"][0]["finish_reason"] == "stop"
        assert server.sequences[-1].tokens[1:].index(stop) == least


@pytest.mark.parametrize(
    ("least", "text"),
    [(1, "a"), (2, "ab-"), (4, "ab-"), (5, "ab-cd"), (6, "ab-cdb"), (7, "ab-cdb")],
)
def test_a_stop_string_counts_if_it_ends_after_min_tokens(server, least, text):
    server.will_say("ab-cdb!!!")
    request = {"prompt": "?", "min_tokens": least, "stop": ["b", "cd", "b-x", "!!"]}
    assert server.ask(TEXT, request)[1]["choices"][0]["text"] == text


def test_min_tokens_lengthens_what_a_grammar_can_and_lets_it_end(server):
    request = {"prompt": "?", "guided_regex": "a{1,5}", "logit_bias": {str(end_token(server)): 100}}
    for least, text in (0, "a"), (3, "aaa"), (9, "aaaaa"):
        (choice,) = server.ask(TEXT, request | {"min_tokens": least})[1]["choices"]
        assert (choice["text"], choice["finish_reason"]) == (text, "stop")


def test_a_whole_number_may_have_a_decimal_point(server):
    request = {"prompt": "?", "max_tokens": 2.0, "temperature": 1.0, "ignore_eos": True}
    assert server.ask(TEXT, request)[1]["usage"]["completion_tokens"] == 2
    for field, wrong in ("max_tokens", 2.5), ("max_tokens", 1e300), ("ignore_eos", 1.0):
        assert server.ask(TEXT, request | {field: wrong})[1]["error"]["param"] == field
