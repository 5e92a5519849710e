"""Bad requests, the limits, and the API key."""

import json

import openai
import pytest

from mpkspec.server import limits
from tests.server.replies import TOOLS, as_schema, user
from tests.server.scripted import CONTEXT, VOCABULARY, scripted

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
GOOD = {
    CHAT: {"messages": user("?"), "max_tokens": 1},
    TEXT: {"prompt": "?", "max_tokens": 1},
    RESPONSES: {"input": "?", "max_output_tokens": 1},
    "/tokenize": {"prompt": "?", "continue_final_message": False},
    "/detokenize": {"tokens": [1]},
}
CONTINUES = "continue_final_message"
IMAGE = {"type": "image_url", "image_url": {"url": "a.png"}}


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


BAD = [
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": user("?") * (limits.MESSAGES + 1)}, "messages"),
    (CHAT, {"messages": [{"role": "king", "content": "?"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"content": "?"}]}, "messages[0].role"),
    (CHAT, {"messages": user(7)}, "messages[0].content"),
    (CHAT, {"messages": user([IMAGE])}, "messages[0].content[0].type"),
    (CHAT, {"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "messages[0].audio"),
    (CHAT, {"temperature": -1}, "temperature"),
    (CHAT, {"temperature": "1"}, "temperature"),
    (CHAT, {"top_p": 1.5}, "top_p"),
    (CHAT, {"n": 0}, "n"),
    (CHAT, {"n": True}, "n"),
    (CHAT, {"max_tokens": 0}, "max_tokens"),
    (CHAT, {"max_tokens": CONTEXT}, "max_tokens"),
    (CHAT, {"max_completion_tokens": CONTEXT}, "max_completion_tokens"),
    (CHAT, {"seed": 2**64}, "seed"),
    (CHAT, {"stop": ["a"] * (limits.STOP_STRINGS + 1)}, "stop"),
    (CHAT, {"stop": ["a", 1]}, "stop[1]"),
    (CHAT, {"logit_bias": {"a": 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {str(VOCABULARY): 1}}, "logit_bias"),
    (CHAT, {"logit_bias": {"1": 101}}, "logit_bias.1"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"top_logprobs": 21, "logprobs": True}, "top_logprobs"),
    (CHAT, {"tools": [{"type": "custom"}]}, "tools[0].type"),
    (CHAT, {"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "tool_choice"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
    (CHAT, {"response_format": {"type": "yaml"}}, "response_format.type"),
    (CHAT, {"response_format": as_schema({"type": "nothing"})}, "response_format"),
    (CHAT, {"response_format": as_schema({"$ref": "other.json"})}, "response_format"),
    (CHAT, {"response_format": as_schema({"enum": ["a" * 10**6]})}, "response_format"),
    (CHAT, {"guided_json": "{"}, "guided_json"),
    (CHAT, {"guided_json": {"type": "nothing"}}, "guided_json"),
    (CHAT, {"guided_json": {}, "response_format": as_schema({})}, "guided_json"),
    (CHAT, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
    (CHAT, {"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
    (CHAT, {"structured_outputs": {"choice": ["a"]}, "guided_regex": "a"}, "guided_regex"),
    (CHAT, {"guided_choice": ["a", 1]}, "guided_choice[1]"),
    (CHAT, {"guided_grammar": "root ::= absent"}, "guided_grammar"),
    (CHAT, {"min_tokens": 2}, "min_tokens"),
    (CHAT, {CONTINUES: True, "add_generation_prompt": True}, CONTINUES),
    (CHAT, {"chat_template_kwargs": {CONTINUES: "yes"}}, "chat_template_kwargs"),
    (TEXT, {"prompt": ["a", "b"], "min_tokens": 2}, "min_tokens"),
    (TEXT, {"prompt": ["a", "b"], "guided_regex": "("}, "guided_regex"),
    (CHAT, {"tools": [{"function": {"name": "f", "strict": 1}}]}, "tools[0].function.strict"),
    (CHAT, {"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
    (CHAT, {"chat_template_kwargs": nested(limits.NESTING)}, "chat_template_kwargs"),
    (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"modalities": ["audio"]}, "modalities"),
    (CHAT, {"stream_options": {"often": True}}, "stream_options.often"),
    (TEXT, {"prompt": None}, "prompt"),
    (TEXT, {"prompt": []}, "prompt"),
    (TEXT, {"prompt": ""}, "prompt"),
    (TEXT, {"prompt": [VOCABULARY]}, "prompt"),
    (TEXT, {"prompt": [1, -1]}, "prompt[1]"),
    (TEXT, {"prompt": [[1], [1, 0.5]]}, "prompt[1][1]"),
    (TEXT, {"prompt": ["a", "b"], "n": limits.CHOICES}, "n"),
    (TEXT, {"best_of": 2}, "best_of"),
    (TEXT, {"suffix": "end"}, "suffix"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
    (RESPONSES, {"input": user([{"type": "input_file"}])}, "input[0].content[0].type"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    (RESPONSES, {"max_output_tokens": CONTEXT}, "max_output_tokens"),
    ("/tokenize", {"messages": user("?")}, "prompt"),
    ("/tokenize", {"prompt": "a" * (limits.TOKENIZED_CHARACTERS + 1)}, "prompt"),
    ("/detokenize", {"tokens": [VOCABULARY]}, "tokens"),
]


def error_of(answer, status):
    assert answer[0] == status, answer
    error = answer[1]["error"]
    assert error.keys() == {"message", "type", "param", "code"} and error["message"]
    return error


@pytest.mark.parametrize(("path", "wrong", "param"), BAD, ids=[own[2] for own in BAD])
def test_a_wrong_field_is_named(server, path, wrong, param):
    assert error_of(server.ask(path, GOOD[path] | wrong), 400)["param"] == param
    assert server.ask(path, GOOD[path])[0] == 200


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b"\xff", b'{"seed": NaN}', b'{"prompt": "\\ud800"}', b"[" * 100_000],
    ids=lambda body: str(body[:20]),
)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    assert "JSON" in error_of(server.ask(TEXT, body), 400)["message"]


def test_nesting_up_to_the_limit_is_taken(server):
    variables = {"chat_template_kwargs": nested(limits.NESTING - 1)}
    assert server.ask(CHAT, GOOD[CHAT] | variables)[0] == 200


def test_a_large_body_is_refused_whether_or_not_it_says_its_length(server):
    error_of(server.ask(TEXT, b"", {"Content-Length": str(limits.BODY_BYTES + 1)}), 413)
    error_of(server.ask(TEXT, iter([b" " * limits.BODY_BYTES, b"{}"])), 413)


def test_a_body_that_never_comes_is_given_up(server, monkeypatch):
    monkeypatch.setattr(limits, "BODY_S", 0.01)
    error_of(server.ask(TEXT, b"{", {"Content-Length": "2"}), 408)


@pytest.mark.parametrize("stream", [False, True])
def test_one_token_over_the_context_gets_400_even_in_a_stream(server, stream):
    def ask(tokens):
        return server.ask(TEXT, GOOD[TEXT] | {"prompt": [1] * tokens, "stream": stream})

    for tokens in CONTEXT, CONTEXT + 1:
        assert error_of(ask(tokens), 400)["code"] == "context_length_exceeded"
    assert ask(CONTEXT - 1)[0] == 200
    chat = {"messages": user("a" * CONTEXT), "stream": stream}
    error = error_of(server.ask(CHAT, chat), 400)
    assert (error["param"], error["code"]) == ("messages", "context_length_exceeded")


def test_what_does_not_exist_gets_an_error_object(server, client):
    with pytest.raises(openai.NotFoundError) as refused:
        client.chat.completions.create(model="other", **GOOD[CHAT])
    assert (refused.value.param, refused.value.code) == ("model", "model_not_found")
    error_of(server.ask("/v1/models/other"), 404)
    error_of(server.ask("/v1/embeddings", {}), 404)
    error_of(server.ask(CHAT), 405)


def test_everything_but_health_needs_the_key(tmp_path):
    with scripted(tmp_path, api_key="sesame") as server:
        for path in [*GOOD, "/v1/models", "/metrics", "/tokenizer_info"]:
            assert server.ask(path, GOOD.get(path))[0] == 200
            for given in ("", "Bearer sesam", "Bearer s\xe9same", "Basic sesame", "sesame"):
                headers = {"Authorization": given} if given else {}
                error = error_of(server.ask(path, GOOD.get(path), headers), 401)
                assert error["code"] == "invalid_api_key"
        assert server.ask("/health", headers={})[0] == 200
