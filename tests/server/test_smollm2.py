"""A real process, real weights, and the official client."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.server.process import serving
from tests.server.replies import TOOLS, calls_of, chat_both_ways, user

pytestmark = pytest.mark.hub

GREEDY = {"model": "smollm2-135m", "temperature": 0}
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = [SYSTEM, *user("What is the capital of France?")]


@pytest.fixture(scope="module")
def server(smollm2):
    with serving("smollm2-135m", "--weights", smollm2, "--device=cpu", "--cache-gb=0.1") as running:
        yield running


@pytest.fixture
def client(server):
    with server.client() as opened:
        yield opened


def test_it_answers_alike_whole_and_streamed(client):
    whole, _ = chat_both_ways(client, **GREEDY, messages=QUESTION, logprobs=True, top_logprobs=2)
    (choice,) = whole.choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    assert all(own.logprob == own.top_logprobs[0].logprob for own in choice.logprobs.content)


def test_different_requests_share_steps_and_keep_their_own_rules(client):
    class Capital(BaseModel):
        city: Literal["Paris", "Rome"]

    chat, how = client.chat.completions, GREEDY | {"messages": QUESTION}
    forced = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    with ThreadPoolExecutor() as pool:
        parsed = pool.submit(chat.parse, **how, response_format=Capital)
        called = pool.submit(chat.create, **how, **forced)
        response = pool.submit(client.responses.create, **GREEDY, input=QUESTION)
        counted = pool.submit(client.completions.create, **GREEDY, prompt="1, 2, 3,", stop=" 6")
    assert parsed.result().choices[0].message.parsed == Capital(city="Paris")
    ((name, arguments),) = calls_of(called.result().choices[0].message)
    assert name == "weather" and json.loads(arguments).keys() == {"city"}
    assert "Paris" in response.result().output_text
    assert counted.result().choices[0].text == " 4, 5,"


def test_a_second_turn_finds_the_first_in_the_cache(client):
    first = [SYSTEM, *user("Say hi. " * 20)]
    reply = client.chat.completions.create(**GREEDY, messages=first, max_tokens=2)
    assert reply.usage.prompt_tokens_details.cached_tokens == 0
    second = [*first, reply.choices[0].message, *user("Again.")]
    reply = client.chat.completions.create(**GREEDY, messages=second, max_tokens=1)
    assert reply.usage.prompt_tokens_details.cached_tokens >= 64
