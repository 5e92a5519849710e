"""A checkpoint's config.json, against a spec."""

import functools
import json
import os
from pathlib import Path

import pytest

from mpkspec import InputError
from mpkspec.schema.diagnostics import Report
from mpkspec.schema.hf_config import disagreements
from mpkspec.schema.spec import load_spec

REAL = {
    "smollm2-135m": "SmolLM2-135M-Instruct",
    "llama-3.2-1b": "Llama-3.2-1B",
    "qwen3-0.6b": "Qwen3-0.6B",
    "qwen3-8b": "Qwen3-8B",
}


@functools.cache
def spec(name, *overrides):
    return load_spec(name, overrides, Report())


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, '"yarn".*"default" or "llama3"'),
        ({"rope_scaling": {"type": "linear"}}, '"linear"'),
        ({"rope_parameters": {"rope_type": "dynamic"}}, '"dynamic"'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ({"sliding_window": 4096}, "sliding_window = 4096"),
        ({"sliding_window": 4096, "use_sliding_window": True}, "sliding_window = 4096"),
        ({"model_type": "gemma2", "sliding_window": 4096}, '"gemma2".*sliding_window'),
    ],
)
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_what_a_family_cannot_compute_is_refused(family, config, words):
    with pytest.raises(InputError, match=words):
        disagreements(spec(family), config)


@pytest.mark.parametrize(
    "config",
    [
        {"sliding_window": 4096, "use_sliding_window": False},
        {"sliding_window": None, "rope_scaling": None, "partial_rotary_factor": 1.0},
        {"rope_parameters": {"partial_rotary_factor": 1.0, "factor": None}},
    ],
)
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_settings_that_are_switched_off(family, config):
    assert disagreements(spec(family), config) == []


def test_what_a_config_leaves_out_has_the_family_s_value():
    scaled = spec("llama", "rope_parameters.rope_type=llama3")
    assert disagreements(scaled, {"rope_scaling": None}) == [
        'rope_parameters.rope_type is "llama3" in the spec and "default" in the checkpoint, '
        "by default"
    ]
    narrow = spec("llama", "hidden_size=64", "head_dim=16")
    assert disagreements(narrow, {"hidden_size": 64}) == [
        "head_dim is 16 in the spec and 2 in the checkpoint, by default"
    ]
    assert disagreements(narrow, {}) == []


@pytest.mark.parametrize("value", [0, "many", [1], {"a.b": 1}])
def test_a_value_that_no_default_can_be_computed_from(value):
    assert "num_attention_heads" in disagreements(spec("llama"), {"num_attention_heads": value})[0]


@pytest.mark.skipif("MPKSPEC_TEST_CONFIGS" not in os.environ, reason="needs a folder of configs")
@pytest.mark.parametrize("name", REAL)
def test_shipped_specs_agree_with_their_real_configs(name):
    path = Path(os.environ["MPKSPEC_TEST_CONFIGS"], f"{REAL[name]}.json")
    assert disagreements(spec(name), json.loads(path.read_text())) == []
