"""Text completions, and the routes for tokens and models."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest

import mpkspec
from mpkspec.server.routes.completions import CompletionFields, begin
from mpkspec.server.service import Service, Settings
from tests.server.replies import as_schema, user
from tests.server.scripted import CONTEXT, END

LONG = "The quick brown fox. " * 8  # over two pages


def test_lists_of_texts_and_of_ids_give_choices_in_order(server, client):
    def complete(prompt, **more):
        reply = client.completions.create(model="tiny", prompt=prompt, temperature=0, **more)
        assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
        return [choice.text for choice in reply.choices], reply.usage

    texts = ["Hello world", "abc"]
    ids = [server.ask("/tokenize", {"prompt": text})[1]["tokens"] for text in texts]
    (first,), (second,) = complete(texts[0])[0], complete(ids[1])[0]
    assert first != second
    for prompts in texts, ids:
        replies, usage = complete(prompts, n=2)
        assert replies == [first, first, second, second]
        assert (usage.prompt_tokens, usage.completion_tokens) == (5, 4 * 16)


def test_an_echo_scores_every_token_though_the_prompt_is_cached(server, client):
    request = {"model": "tiny", "prompt": LONG, "echo": True, "logprobs": 1, "max_tokens": 0}
    ids = server.ask("/tokenize", {"prompt": LONG})[1]["tokens"]
    logits = server.service._model.logits(ids).astype(np.float64)[:-1]
    expected = logits[range(len(logits)), ids[1:]] - np.log(np.exp(logits).sum(axis=1))
    for _ in range(2):
        reply = client.completions.create(**request)
        (choice,) = reply.choices
        assert (choice.text, reply.usage.completion_tokens) == (LONG, 0)
        assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, rel=1e-4)


def test_a_streamed_echo_has_the_same_tokens_at_the_same_offsets(server, client):
    request = {"model": "tiny", "prompt": "Hello 🦊", "echo": True, "logprobs": 2}
    server.will_say(" world!", " world!")
    (whole,) = client.completions.create(**request).choices
    parts = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert whole.text == "".join(part.text for part in parts) == "Hello 🦊 world!"
    assert [part.finish_reason for part in parts if part.finish_reason] == ["stop"]
    for name, expected in {
        "tokens": ["Hello", " ", *(f"bytes:\\x{b:x}" for b in "🦊".encode()), " world", "!", END],
        "text_offset": [0, 5, 6, 6, 6, 6, 7, 13, 14],
    }.items():
        assert getattr(whole.logprobs, name) == expected
        assert [item for part in parts for item in getattr(part.logprobs, name)] == expected


def test_an_echo_alone_generates_nothing(client):
    reply = client.completions.create(model="tiny", prompt="abc", echo=True, max_tokens=0)
    assert (reply.choices[0].text, reply.usage.completion_tokens) == ("abc", 0)


def test_a_completion_can_have_a_schema(client):
    body = {"response_format": as_schema({"enum": ["yes", "no"]})}
    reply = client.completions.create(model="tiny", prompt="?", extra_body=body)
    assert json.loads(reply.choices[0].text) in ("yes", "no")


def test_cached_tokens_are_reported_and_counted(server, client):
    def cached(prompt):
        reply = client.completions.create(model="tiny", prompt=prompt, max_tokens=3, temperature=0)
        return reply.usage.prompt_tokens_details.cached_tokens

    before = server.metrics()
    assert (cached(f"A{LONG}1"), cached(f"A{LONG}2"), cached(f"B{LONG}1")) == (0, 128, 0)
    grown = {name: count - before.get(name, 0) for name, count in server.metrics().items()}
    assert grown["prefix_cache_hit_tokens_total"] == 128
    assert grown["kv_pages_cached"] >= 2
    assert grown["prompt_tokens_total"] == 3 * (len(LONG) + 2)
    assert grown["time_to_first_token_seconds_count"] == 3
    assert grown["time_per_output_token_seconds_count"] == 6
    buckets = [count for name, count in grown.items() if "output_token_seconds_bucket" in name]
    assert buckets == sorted(buckets) and buckets[-1] == 6
    assert grown["time_per_output_token_seconds_sum"] > 0
    assert (grown["generated_tokens_total"], grown["sequences_ended_total:length"]) == (9, 3)


def test_tokens_go_there_and_back(server):
    _, reply = server.ask("/tokenize", {"messages": user("Hello"), "return_token_strs": True})
    text = f"[user]Hello{END}[assistant]"
    assert "".join(reply["token_strs"]) == text and reply["count"] == len(reply["tokens"]) == 19
    assert server.ask("/detokenize", {"tokens": reply["tokens"]}) == (200, {"prompt": text})
    assert server.ask("/tokenize", {"prompt": "a" * 2 * CONTEXT})[1]["count"] == 2 * CONTEXT
    assert server.ask("/tokenizer_info")[1]["eos_token"] == END


def test_the_model_is_listed(client):
    (model,) = client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", CONTEXT)
    assert client.models.retrieve("tiny") == model


def test_repeated_prompts_are_sampled_apart_unless_there_is_a_seed(server):
    def texts(**fields):
        request = {"prompt": ["?", "?"], "n": 2, "temperature": 2, "ignore_eos": True} | fields
        assert server.ask("/v1/completions", request)[0] == 200
        return [tuple(sequence.tokens) for sequence in server.sequences[-4:]]

    assert len(set(texts())) == 4
    seeded = texts(seed=7)
    assert seeded[:2] == seeded[2:] and seeded[0] != seeded[1]


def test_quoted_defaults_in_a_generation_config_are_read_as_run_reads_them(saved, tmp_path):
    folder = shutil.copytree(saved("tiny"), tmp_path / "quoted")
    defaults = {"temperature": "0.5", "top_k": "7", "top_p": None}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    model = mpkspec.load(folder, device="cpu", cache_gb=0.01)
    with closing(Service(model, Settings("tiny"))) as service:
        (request,) = begin(service, CompletionFields(prompt=[1])).call.requests
    assert (request.sampling.temperature, request.sampling.top_k) == (0.5, 7)
