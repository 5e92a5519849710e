"""The Python API."""

import json

import numpy as np
import pytest
import torch

import mpkspec
from mpkspec import InputError, RunError
from mpkspec.ir.bucket import ALIASES
from tests.engine.watch import commands_of
from tests.test_language import END, START


def test_the_public_names_exist():
    assert all(hasattr(mpkspec, name) for name in mpkspec.__all__)
    assert not hasattr(mpkspec, "Executor")


def test_a_list_of_prompts_gives_a_list(tiny):
    results = tiny.generate(["a", [1, 2], np.array([3])], 4)
    alone = [tiny.generate(prompt, 4) for prompt in ([97], np.array([1, 2]), (3,))]
    assert [r.token_ids for r in results] == [r.token_ids for r in alone]
    assert {(r.finish_reason, r.device, len(r.token_ids)) for r in results} == {
        ("length", "cpu", 4)
    }


def test_logits_are_float32_for_each_token(tiny):
    logits = tiny.logits([1, 2, 3])
    assert (logits.shape, logits.dtype) == ((3, 301), np.float32)


def test_streamed_pieces_make_the_text(tiny):
    pieces = []
    result = tiny.generate([1], 5, on_text=pieces.append)
    assert len(pieces) == 5 and "".join(pieces) == result.text


@pytest.mark.parametrize(
    ("prompt", "new_tokens", "words"),
    [
        ([1, 301], 1, "token id 301, at place 1"),
        ([-1], 1, "outside the vocabulary"),
        ([1.5], 1, "whole numbers"),
        ([2**70], 1, "outside the vocabulary"),
        ([], 1, "empty"),
        ("", 1, "empty"),
        ("\ud800", 1, "not valid Unicode"),
        (7, 1, "not int"),
        ([1], 0, "from 1 to"),
        ([1] * 2049, 1, "beyond the context of 2,048"),
        ([1] * 2000, 49, "beyond the context of 2,048"),
        ([[1], [301]], 1, "prompt 2: token id 301"),
    ],
)
def test_a_bad_request_is_refused_before_anything_runs(tiny, prompt, new_tokens, words):
    tiny._engine.backend.order = pytest.fail
    with pytest.raises(InputError, match=words):
        tiny.generate(prompt, new_tokens)


@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
def test_ids_of_the_wrong_shape_are_called_that(tiny, make):
    with pytest.raises(InputError, match=r"shape \[1, 3\].*ids\[0\]"):
        tiny.logits(make([[1, 2, 3]]))
    with pytest.raises(InputError, match=r"shape \[1, 3\]"):
        tiny.generate(make([[[1, 2, 3]]]))
    with pytest.raises(InputError, match=r"1\.0 at place 0, but token ids are whole"):
        tiny.logits(make([1.0, 2.0]))


def test_values_from_torch_and_numpy_serve_as_options(tiny_spec):
    def generate(device, whole, switch, real):
        overrides = {"num_hidden_layers": whole(1), "tie_word_embeddings": switch(True)}
        counts = {"max_context": whole(20), "sms": whole(2), "tensor_parallel": whole(1)}
        sampling = {"top_k": whole(9), "seed": whole(7), "temperature": real(2)}
        with mpkspec.load(tiny_spec, None, device, overrides=overrides, **counts) as model:
            results = model.generate(
                [[1], [2]], whole(5), batch=whole(2), checkpoint_defaults=switch(0), **sampling
            )
        return json.dumps([(result.token_ids, result.seed) for result in results])

    plain = generate("cpu", int, bool, float)
    assert generate(torch.device("cpu"), np.int64, np.bool_, np.float32) == plain
    assert generate("cpu", np.uint8, bool, float) == plain


@pytest.mark.parametrize("name", ["deadline_s", "cache_gb"])
@pytest.mark.parametrize("value", ["3", [3], True, 0, pytest.param(10**400, id="huge")])
def test_an_amount_that_is_no_fit_number_is_refused(tiny_spec, name, value):
    with pytest.raises(InputError, match=name.partition("_")[0]):
        mpkspec.load(tiny_spec, device="cpu", **{name: value})


def test_random_weights_take_a_chat_prompts_bytes_as_they_are(tiny):
    chat, plain = tiny.generate("ab", 2, chat=True), tiny.generate([*b"ab"], 2)
    assert (chat.prompt_tokens, chat.token_ids) == (2, plain.token_ids)


def test_another_gpu_is_chosen_through_the_environment(tiny_spec):
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES=1"):
        mpkspec.load(tiny_spec, device=torch.device("cuda", 1))


def test_a_request_may_fill_the_context(tiny_spec):
    with mpkspec.load(tiny_spec, device="cpu", max_context=10) as model:
        assert len(model.generate([1, 2, 3]).token_ids) == 7
        assert len(model.logits([1] * 10)) == 10


def test_the_last_id_wins_when_every_logit_is_negative(last_token_wins):
    with mpkspec.load(last_token_wins, device="cpu", sms=3) as model:
        assert model.logits([0]).max() < 0
        assert model.generate([0], 2).token_ids == [50256, 50256]


def test_a_closed_model_says_so(tiny):
    tiny.close()
    with pytest.raises(RunError, match="closed"):
        tiny.generate([1])


def test_a_callback_may_call_the_model(tiny):
    expected, inner = tiny.generate([1], 3).token_ids, []
    outer = tiny.generate([1], 3, on_text=lambda _: inner.append(tiny.generate([1], 3).token_ids))
    assert [outer.token_ids, *inner] == [expected] * 4


@pytest.mark.parametrize(
    ("kind", "bucket"),
    [*ALIASES.items(), *((name, name) for name in ("decode", "rows32", "rows128", "rows2048"))],
)
def test_logits_come_from_the_bucket_that_is_named(tiny, kind, bucket):
    commands = commands_of(tiny._engine)
    assert len(tiny.logits([1, 2, 3], kind=kind)) == 3
    assert {command.bucket for command in commands} == {bucket}


@pytest.mark.parametrize("kind", ["rows17", None, ["decode"]])
def test_an_unknown_bucket(tiny, kind):
    with pytest.raises(InputError, match=r"one of decode, rows32.*prefill"):
        tiny.logits([1], kind=kind)


@pytest.mark.parametrize("cache_gb", [0, -1, float("nan"), float("inf"), True, "1"])
def test_a_wrong_size_of_the_cache(tiny_spec, cache_gb):
    with pytest.raises(InputError, match="cache's size"):
        mpkspec.load(tiny_spec, device="cpu", cache_gb=cache_gb)


@pytest.mark.parametrize(
    ("overrides", "context"),
    [(None, 2048), ("max_position_embeddings=9", 9), ({"max_position_embeddings": 9}, 9)],
)
def test_the_forms_of_overrides(tiny_spec, overrides, context):
    with mpkspec.load(tiny_spec, device="cpu", overrides=overrides) as model:
        assert model.max_context == context


@pytest.mark.parametrize("overrides", [7, [("hidden_size", 8)]])
def test_overrides_of_another_type(tiny_spec, overrides):
    with pytest.raises(InputError, match="NAME=VALUE"):
        mpkspec.load(tiny_spec, device="cpu", overrides=overrides)


@pytest.mark.parametrize(("assigned", "warned"), [("X", True), ("x", False)])
def test_weights_that_have_no_effect_are_pointed_out(spec_file, caplog, assigned, warned):
    steps = f"""\
  - out: {{op: linear, in: x, weight: w, size: 8}}
  - {assigned}: x + out
  - harmless: x * 2
"""
    mpkspec.load(spec_file(START + steps + END), device="cpu").close()
    assert ("nothing reads `X`" in caplog.text) == warned
    assert "harmless" not in caplog.text and "`out`" not in caplog.text
