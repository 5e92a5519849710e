"""The CPU accuracy gate."""

import numpy as np
import pytest

import mpkspec
from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.lower.pipeline import lower
from tests import plain, reference
from tests.shapes import AWKWARD, UNUSUAL, some_tokens

GATE = 1e-4


@pytest.mark.parametrize("sms", [1, 7])
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_shapes_match_transformers(saved, name, sms):
    folder = saved(name)
    tokens = some_tokens(70, AWKWARD[name][1]["vocab_size"])
    expected = reference.logits(reference.load(folder), tokens)
    with mpkspec.load(folder / "model.yaml", folder, "cpu", sms=sms) as model:
        for step in ("prefill", "decode"):
            assert reference.error(model.logits(tokens, step=step), expected) < GATE


@pytest.mark.parametrize("sms", [108, 132])
def test_more_sms_than_work(saved, sms):
    folder, tokens = saved("head-128"), some_tokens(9, 2049)
    with mpkspec.load(folder / "model.yaml", folder, "cpu", sms=sms) as model:
        assert (
            reference.error(model.logits(tokens), reference.logits(reference.load(folder), tokens))
            < GATE
        )


@pytest.mark.parametrize("override", ["rope_parameters.rope_theta=12000", "rms_norm_eps=1e-4"])
def test_the_gate_catches_a_small_mistake(saved, override):
    folder, tokens = saved("tiny"), some_tokens(70, 301)
    with mpkspec.load(folder / "model.yaml", folder, "cpu", overrides=[override]) as model:
        assert (
            reference.error(model.logits(tokens), reference.logits(reference.load(folder), tokens))
            > GATE
        )


@pytest.mark.parametrize("sms", [1, 5])
def test_unusual_steps_match_a_plain_evaluation(sms):
    tokens = some_tokens(20, 777)
    overrides = ["residual=0"]
    expected = plain.logits(lower(UNUSUAL, overrides).graph, RandomWeights(0), tokens)
    with mpkspec.load(UNUSUAL, device="cpu", sms=sms, overrides=overrides) as model:
        for step in ("prefill", "decode"):
            assert reference.error(model.logits(tokens, step=step), expected) < GATE


def test_generation_follows_the_logits(tiny):
    prompt = some_tokens(67, 301)
    new = tiny.generate(prompt, 9).token_ids
    assert tiny.logits(prompt + new)[len(prompt) - 1 : -1].argmax(axis=1).tolist() == new


@pytest.mark.hub
def test_smollm2_matches_transformers_and_answers(smollm2):
    import transformers

    question = "What is the capital of France?"
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    chat = [{"role": "user", "content": question}]
    tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    with mpkspec.load("smollm2-135m", device="cpu") as model:
        answer = model.generate(question, 30, chat=True)
        tokens += answer.token_ids
        expected = reference.logits(reference.load(smollm2), tokens)
        for step in ("prefill", "decode"):
            assert reference.error(model.logits(tokens, step=step), expected) < GATE
    assert "Paris" in answer.text and answer.finish_reason == "stop"
    assert np.array_equal(expected[answer.prompt_tokens - 1 : -1].argmax(axis=1), answer.token_ids)
