"""Drawing tokens, and the options that ask for it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import mpkspec
from mpkspec import InputError
from mpkspec.api.options import Options
from mpkspec.checkpoint.open import Checkpoint
from mpkspec.ir.sampling import Sampling
from mpkspec.text.tokenizer import NoTokenizer

LOGITS = np.random.default_rng(0).normal(size=24).astype(np.float32)
DRAWS = 2_500
CASES = [Sampling(1), Sampling(0.7, top_k=6), Sampling(1.2, top_p=0.95), Sampling(0.8, 12, 0.9)]


def exact(sampling, logits=LOGITS):
    """The probabilities, by transformers."""
    import torch
    from transformers.generation import logits_process as theirs

    scores = torch.tensor(logits[None], dtype=torch.float64)
    scores = theirs.TemperatureLogitsWarper(float(sampling.temperature))(None, scores)
    if sampling.top_k:
        scores = theirs.TopKLogitsWarper(sampling.top_k)(None, scores)
    scores = theirs.TopPLogitsWarper(sampling.top_p)(None, scores)
    return scores.softmax(-1)[0].numpy()


def fits(tokens, probabilities):
    """A chi-square test that a right sampler fails once in 10,000."""
    import torch

    counts, kept = np.bincount(tokens, minlength=len(probabilities)), probabilities > 0
    expected = probabilities[kept] * len(tokens)
    assert expected.min() > 5
    statistic = ((counts[kept] - expected) ** 2 / expected).sum()
    chance = torch.special.gammaincc(*torch.tensor([(kept.sum() - 1) / 2, statistic / 2]))
    return not counts[~kept].any() and chance > 1e-4


SERIES = {
    "seeds": lambda sampling, n: replace(sampling, seed=n).draw(LOGITS, 9),
    "high-seeds": lambda sampling, n: replace(sampling, seed=n << 32).draw(LOGITS, 9),
    "positions": lambda sampling, n: sampling.draw(LOGITS, n),
}


@pytest.mark.parametrize("over", SERIES)
@pytest.mark.parametrize("sampling", CASES, ids=str)
def test_draws_follow_the_exact_distribution_and_not_a_hotter_one(sampling, over):
    tokens = [SERIES[over](sampling, n) for n in range(DRAWS)]
    assert fits(tokens, exact(sampling))
    hotter = exact(sampling) ** (1 / 1.5)  # over the same tokens
    assert not fits(tokens, hotter / hotter.sum())


@pytest.mark.parametrize("over", SERIES)
def test_neighbouring_draws_are_independent(over):
    sampling = Sampling(1, top_k=3)
    tokens = np.array([SERIES[over](sampling, n) for n in range(DRAWS)])
    pairs = tokens[::2] * len(LOGITS) + tokens[1::2]
    assert fits(pairs, np.outer(exact(sampling), exact(sampling)).ravel())


@pytest.mark.parametrize("top_p", [1e-300, 0.3, 0.9, 0.999, 1])
def test_the_tokens_kept_are_those_of_transformers(top_p):
    logits = np.random.default_rng(1).normal(size=500).astype(np.float32) * 3
    for top_k in (0, 1, 2, 50, 499, 500, 501):
        sampling = Sampling(0.9, top_k, top_p)
        assert sampling.kept(logits).tolist() == np.flatnonzero(exact(sampling, logits)).tolist()


def test_ties_and_extremes():
    tied = np.array([1, 3, 1, 0, -np.inf], np.float32)
    assert Sampling(1, top_k=2).kept(tied).tolist() == [0, 1, 2]
    assert Sampling(1, top_p=0.8).kept(tied).tolist() == [0, 1, 2]
    assert {Sampling(1e6, seed=2**64 - 1).draw(tied, n) for n in range(99)} == {0, 1, 2, 3}
    assert {Sampling(1e-6).draw(tied * 1e30, n) for n in range(99)} == {1}


def test_each_token_is_drawn_from_the_logits_at_its_position(tiny):
    new = tiny.generate([1, 2], 8, temperature=0.9, top_k=40, top_p=0.9, seed=5).token_ids
    logits, sampling = tiny.logits([1, 2, *new[:-1]])[1:], Sampling(0.9, 40, 0.9, 5)
    assert new == [sampling.draw(row, position) for position, row in enumerate(logits, 2)]


def test_a_fresh_seed_is_reported_and_repeats_the_run(tiny):
    first, second = (tiny.generate([1], 12, temperature=2) for _ in range(2))
    assert first.seed != second.seed and first.text != second.text
    again, other = tiny.generate([[1], [1]], 12, temperature=2, seed=first.seed)
    assert again.text == first.text != other.text
    assert tiny.generate([1], 12, temperature=2, seed=other.seed).text == other.text


def test_greedy_unless_asked(tiny):
    greedy = tiny.generate([1], 6)
    for options in ({"seed": 3}, {"temperature": 0, "top_k": 9}, {"checkpoint_defaults": True}):
        result = tiny.generate([1], 6, **options)
        assert (result.text, result.seed) == (greedy.text, None)
    assert tiny.generate([1], 6, top_k=np.int64(1), top_p=np.float32(0.5)).text == greedy.text


BAD = {
    "temperature": [-1, 1e-7, 1e7, float("nan"), float("inf"), True, "1", 10**5000],
    "top_k": [-1, 1.0, True, 2**40],
    "top_p": [0, -0.1, 1.01, float("nan"), True],
    "seed": [-1, 2**64, 1.5, False],
    "stop": ["", ["a", ""], [1], 7, b"a", "\ud800", "a" * 1001, ["a"] * 257],
    "checkpoint_defaults": ["no"],
    "min_p": [-0.1, 1.1, "0"],
    "presence_penalty": [2.1, float("nan")],
    "frequency_penalty": [-2.1, True],
    "repetition_penalty": [0, float("inf")],
    "logit_bias": [[1], {"1": 1}, {-1: 1}, {301: 1}, {1: 101}, dict.fromkeys(range(1025), 0)],
    "logprobs": [-1, 21, True],
    "prefix_cache": [1],
    "schema": ["object"],
    "tools": [{}, [{"type": "function"}]],
    "tool_choice": ["required"],
    "template_variables": [[1], {"messages": []}],
}


@pytest.mark.parametrize("name", BAD)
def test_bad_values_are_refused_before_anything_runs(tiny, name):
    tiny._engine.backend.order = pytest.fail
    for value in BAD[name]:
        for call in (tiny.generate, tiny.stream, tiny.chat):
            with pytest.raises(InputError, match=name.replace("_", ".")):
                call("a", **{name: value})


def with_defaults(config, **options):
    checkpoint = Checkpoint("them", pytest.fail, NoTokenizer("them"), generation_config=config)
    how = Options(**{"checkpoint_defaults": True} | options).distribution(checkpoint)
    return how.temperature, how.top_k, how.top_p


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        ({"do_sample": True}, {}, (1, 50, 1)),
        ({"do_sample": True, "temperature": "0.6", "top_k": "20"}, {}, (0.6, 20, 1)),
        ({"do_sample": True, "temperature": 0.6, "top_k": None, "top_p": 0.9}, {}, (0.6, 50, 0.9)),
        ({"temperature": 0.6, "top_k": -1}, {}, (0, 0, 1)),
        ({"temperature": 0.6}, {"top_p": 0.5}, (0.6, 50, 0.5)),
        ({"do_sample": True, "top_k": -1}, {"top_k": 0}, (1, 0, 1)),
        ({"do_sample": True, "top_k": -1}, {"temperature": 0}, (0, 0, 1)),
        ({"do_sample": True}, {"checkpoint_defaults": False}, (0, 0, 1)),
        ({"temperature": 0.6}, {"checkpoint_defaults": False, "top_k": 3}, (1, 3, 1)),
        ({"temperature": 0.6}, {"checkpoint_defaults": False, "top_p": 0.5}, (1, 0, 0.5)),
    ],
)
def test_the_checkpoints_defaults_and_what_wins(config, options, expected):
    assert with_defaults(config, **options) == expected


@pytest.mark.parametrize(
    ("do_sample", "options", "expected"),
    [
        (True, {}, (0.25, 2)),
        (False, {}, (0, 2)),
        (True, {"min_p": 0, "repetition_penalty": 1}, (0, 1)),
    ],
)
def test_the_checkpoints_min_p_and_penalty_apply_unless_switched_off(do_sample, options, expected):
    config = {"do_sample": do_sample, "min_p": 0.25, "repetition_penalty": 2}
    checkpoint = Checkpoint("them", pytest.fail, NoTokenizer("them"), generation_config=config)
    how = Options(checkpoint_defaults=True, **options).distribution(checkpoint)
    assert (how.min_p, how.repetition_penalty) == expected


@pytest.mark.parametrize("config", [{"do_sample": "yes"}, {"do_sample": True, "top_p": [2]}])
def test_bad_defaults_are_blamed_on_their_file(config):
    with pytest.raises(InputError, match=r"generation_config\.json of them"):
        with_defaults(config)


def test_run_takes_the_defaults_and_names_once_what_it_ignores(cli, saved, tmp_path):
    folder = shutil.copytree(saved("tiny"), tmp_path / "model")
    config = {
        "do_sample": True,
        "top_p": 0.8,
        "repetition_penalty": 2,
        "typical_p": 0.5,
        "num_beams": 1,
    }
    (folder / "generation_config.json").write_text(json.dumps(config))
    status, output, errors = cli(
        *("run", folder, "--device", "cpu", "--prompt-ids", 1, "--max-new-tokens", 6, "--json"),
        *("--checkpoint-defaults", "--temperature", 2),
    )
    result = json.loads(output)
    assert status == 0 and errors.count("typical_p") == 1
    assert "num_beams" not in errors and "repetition_penalty" not in errors
    assert f"temperature 2, top-k 50, top-p 0.8 and seed {result['seed']}\n" in errors
    with mpkspec.load(folder, device="cpu") as model:
        again = model.generate(
            [1], 6, temperature=2, top_k=50, top_p=0.8, repetition_penalty=2, seed=result["seed"]
        )
    assert again.token_ids == result["token_ids"]
