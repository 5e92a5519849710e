"""Seeded properties of the parsers. MPKSPEC_TEST_ROUNDS multiplies the number of inputs."""

import io
import json
import math
import os
import random
import zipfile
from dataclasses import fields

import numpy as np
import pytest
import yaml

import mpkspec
from mpkspec import InputError, SpecError
from mpkspec.lower.pipeline import lower
from mpkspec.schema.config.families import load_family
from mpkspec.schema.config.spec_text import spec_text
from mpkspec.schema.diagnostics import Report
from mpkspec.schema.expressions.evaluate import Scope
from mpkspec.schema.source import Source, Span
from mpkspec.schema.yaml_tree import Node, parse_yaml
from mpkspec.trace.file import load_trace, save_trace
from tests import shapes

ROUNDS = int(os.environ.get("MPKSPEC_TEST_ROUNDS", "1"))
PIECES = [*"{}[](),:-#'\"$*&!?|>%.\\ \n\t\x85\u2028é", "<<: ", "null", "true", "0", "-1", "1e99"]
PIECES += ["x", "tokens", "layer", "[]", "9" * 30]
ODD_VALUES = [None, True, 0, -1, 3, 0.5, 1e30, 10**30, "", "x", "a b", "$x", "null", "1 // 0"]
ODD_VALUES += [[], [0], [[]], ["x"], {}, {"x": 1}, {"default": "x"}, {"op": "linear"}]
SECTIONS = """\
version: 1
extends: llama
checkpoint: a/b
revision: main
params: {hidden_size: 8, num_attention_heads: 2, num_hidden_layers: 1, vocab_size: 9,
  rope_parameters: {rope_type: yarn, factor: 2}, intermediate_size: {default: hidden_size * 2}}
functions: {act(t): t * 2}
weights: {tie: {lm_head: model.embed_tokens, if: true}, rename: {a: b}, ignore: [c]}
config: {aliases: {a: hidden_size}, require: {b: 1}, per_layer: {c: layer}, ignore: [d]}
quantize: {format: fp8, except: [mlp]}
schedule: {ring_tiles: 8}
parallel: {tensor: 1}
blocks:
  mlp:
    - r: {op: route, in: h, top: 2}
    - out: {op: experts, route: r, prefix: $expert, let: {n: 2}, steps: [{y: act(h) * n}]}
"""


def generators(count):
    return map(random.Random, range(count * ROUNDS))


def mistyped(rng, text):
    at = rng.randrange(len(text))
    return text[:at] + rng.choice(PIECES) + text[at + rng.choice((0, 1, 2, 6)) :]


def misshapen(rng, data):
    """A copy with one value, at any depth, dropped or replaced by one of any kind."""
    if not data or not isinstance(data, dict | list) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(data) if isinstance(data, dict) else range(len(data)))
    copy = data.copy()
    copy[key] = misshapen(rng, data[key])
    if rng.random() < 0.05:
        del copy[key]
    return copy


def is_refused(load, *arguments):
    """Any error but the project's own passes through, and fails the test."""
    try:
        load(*arguments)
    except InputError as error:
        assert error.diagnostics if isinstance(error, SpecError) else str(error)
        assert "error" in error.report()
        return True
    return False


def read_yaml(text):
    report = Report()
    node = parse_yaml(Source("test", text), report)
    report.raise_any()
    return node.plain()


@pytest.mark.parametrize("text", [shapes.UNUSUAL.read_text(), SECTIONS], ids=["steps", "sections"])
def test_a_damaged_spec_loads_or_is_refused(text):
    data, outcomes = read_yaml(text), set()
    assert lower(Source("test", text)).graph.parameters
    for rng in generators(40):
        for damaged in (mistyped(rng, text), json.dumps(misshapen(rng, data))):
            outcomes.add(is_refused(lower, Source("test", damaged)))
    assert outcomes == {True, False}


def test_a_damaged_override_loads_or_is_refused():
    spec, outcomes = Source("test", SECTIONS), set()
    texts = ["hidden_size=16", "rope_parameters.factor=4", "head_dim={default: hidden_size // 2}"]
    for rng in generators(20):
        name, _, value = (text := rng.choice(texts)).partition("=")
        for damaged in (mistyped(rng, text), f"{name}={value}{rng.choice(PIECES)}"):
            outcomes.add(is_refused(lower, spec, [damaged]))
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt_oss"])
def test_a_damaged_config_imports_or_is_refused(name):
    family, outcomes = load_family(name), set()
    config = family.values | {"rope_scaling": {"type": "yarn", "factor": 2}}
    config = {key: value for key, value in config.items() if key in family.read | {"rope_scaling"}}

    def import_config(damaged):
        assert read_yaml(spec_text(family, damaged, "test", {"extends": name}).text)["extends"]

    for rng in generators(20):
        if isinstance(damaged := misshapen(rng, config), dict):
            outcomes.add(is_refused(import_config, damaged))
    assert False in outcomes


def random_data(rng, depth=3):
    if not depth or rng.random() < 0.3:
        word = "w" + "".join(rng.choices("ab é🔥:#,'\"\\[{*&\n", k=rng.randrange(4)))
        number = rng.randrange(-(10**9), 10**9)
        return rng.choice([None, True, False, word, number, number * 10.0 ** rng.randint(-30, 30)])
    items = [random_data(rng, depth - 1) for _ in range(rng.randrange(4))]
    items += items[:1]  # the same object twice, which PyYAML writes as an anchor and an alias
    return items if rng.random() < 0.5 else {f"k{n}": item for n, item in enumerate(items)}


def test_every_spelling_of_yaml_gives_the_same_data():
    for rng in generators(150):
        data = {"top": random_data(rng)}
        style = {
            "default_flow_style": rng.choice([True, False, None]),
            "indent": rng.randint(2, 8),
            "width": rng.choice([20, 200]),
            "allow_unicode": rng.random() < 0.5,
            "line_break": rng.choice(["\n", "\r\n"]),
            "explicit_start": rng.random() < 0.5,
        }
        assert json.dumps(read_yaml(json.dumps(data))) == json.dumps(data)
        # Against PyYAML's reading, since it may write a stray backslash where it folds a line.
        text = yaml.safe_dump(data, **style)
        assert json.dumps(read_yaml(text)) == json.dumps(yaml.safe_load(text))


NAMES = {"a": 3, "b": -2.5, "c": 0, "sizes": [4, 0.5, -7]}
FUNCTIONS = {"min": min, "max": max, "abs": abs, "int": int}
FUNCTIONS |= {name: getattr(math, name) for name in ("sqrt", "log", "tanh", "floor", "ceil")}


def random_expression(rng, depth):
    """Of a number. Most have no brackets, so that precedence counts."""
    if not depth:
        return rng.choice(["a", "b", "c", "2", "7", "0.25", "1e-3", "1_0", "sizes[1]", "sizes[-1]"])
    x, y, z, w = (random_expression(rng, rng.randrange(depth)) for _ in range(4))
    compare = rng.choice(["<", "<=", "==", "!=", ">", ">="])
    return rng.choice(
        [
            *(f"{x} {operator} {y}" for operator in ("+", "-", "*", "/", "//", "%")),
            *(f"-{x}", f"({x})", f"({x}) ** 2", f"({x} or {y})", f"({x} and {y})"),
            f"{rng.choice(['min', 'max'])}({x}, {y})",
            f"{rng.choice(list(FUNCTIONS)[2:])}({x})",
            f"({x} if {y} {compare} {z} < {w} else {w})",
            f"({x} if not {y} in [{z}, 2] else {w})",
        ]
    )


def evaluate(text):
    return Scope(NAMES, NAMES, {}).evaluate(Node(text, Span(Source("test", text), 0, len(text))))


def test_an_expression_means_what_it_does_in_python():
    for rng in generators(1000):
        text = random_expression(rng, 4)
        try:
            expected = eval(text, FUNCTIONS | NAMES)
        except (ArithmeticError, ValueError):
            with pytest.raises(SpecError, match="not a finite"):
                evaluate(text)
        else:
            assert repr(evaluate(text)) == repr(expected), text


def test_a_damaged_expression_has_a_value_or_is_refused():
    texts = (mistyped(rng, mistyped(rng, random_expression(rng, 3))) for rng in generators(2000))
    assert {is_refused(evaluate, text) for text in texts} == {True, False}


def record(folder, rng):
    spec, path = shapes.write_spec(folder, *shapes.AWKWARD["tiny"]), folder / "first.mpktrace"
    overrides = {"num_hidden_layers": rng.randint(1, 2)}
    with mpkspec.load(spec, device="cpu", sms=rng.randint(1, 5), overrides=overrides) as model:
        model.generate([1] * rng.randint(1, 9), rng.randint(1, 4), trace=path)
    return path


def test_a_trace_that_is_saved_again_is_the_same(tmp_path):
    for rng in generators(3):
        first = load_trace(record(tmp_path, rng))
        save_trace(first, tmp_path / "second.mpktrace")
        second = load_trace(tmp_path / "second.mpktrace")
        assert first.manifest == second.manifest
        for ours, theirs in zip(first.timelines, second.timelines, strict=True):
            for name in ("tasks", "events", "steps"):
                one, other = getattr(ours, name), getattr(theirs, name)
                for field in fields(one):
                    assert np.array_equal(getattr(one, field.name), getattr(other, field.name))


def with_wrong_byte(rng, data):
    at = rng.randrange(len(data))
    return data[:at] + rng.randbytes(1) + data[at + 1 :]


def damaged_member(rng, name, data):
    if name.endswith(".json"):
        return json.dumps(misshapen(rng, json.loads(data)))
    if rng.random() < 0.3:
        return with_wrong_byte(rng, data)
    array = np.load(io.BytesIO(data))
    if array.size and rng.random() < 0.7:
        array.flat[rng.randrange(array.size)] = rng.choice([-1, 0, 1, 2, 50, 2**62, -(2**63)])
    else:
        array = rng.choice([array[1:], array[:0], array[None], array.ravel(), np.int64(1)])
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def test_a_damaged_trace_is_reported_on_or_refused(tmp_path, cli):
    path = record(tmp_path, random.Random(0))
    whole, statuses = path.read_bytes(), set()
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for rng in generators(100):
        chosen = rng.choice(["manifest.json", rng.choice(list(members)), None])
        if chosen is None:  # the zip's directory is at its end
            path.write_bytes(whole[:-2000] + with_wrong_byte(rng, whole[-2000:]))
        else:
            with zipfile.ZipFile(path, "w") as archive:
                for name, data in members.items():
                    archive.writestr(
                        name, damaged_member(rng, name, data) if name == chosen else data
                    )
        statuses.add(cli("report", path)[0])
    assert statuses == {0, 2}
