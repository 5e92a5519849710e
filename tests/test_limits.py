"""Input that would take minutes or gigabytes is refused, within a cap on both."""

import json
import shutil
import struct
import sys
import zipfile
from itertools import product
from pathlib import Path

import pytest

from mpkspec import InputError
from mpkspec.lower.pipeline import lower
from tests.test_diagnostics import step
from tests.test_language import END, START
from tests.test_trace_file import rewrite

if sys.platform != "linux":
    pytest.skip("the caps are Linux's", allow_module_level=True)

from tests.capped import run_capped

TRACE = Path(__file__).parent / "debugger" / "hang.mpktrace"


def params(*lines):
    return "params:\n" + "".join(f"  {line}\n" for line in lines) + START + END


def doubling(name):
    return [
        f"{name}0: 1",
        *(f"{name}{n + 1}: {{default: [{name}{n}, {name}{n}]}}" for n in range(50)),
    ]


def with_exceptions(patterns):
    """Of a model with 18,867 tensors."""
    return f"extends: qwen3-30b-a3b\nquantize: {{format: fp8, except: {list(patterns)}}}"


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
LIST = f"p: [{'1, ' * 5000}]"
SPECS = {  # with words from the refusal
    "size": ("#" * 300_000, "limit of 256.00 kB"),
    "nesting": ("model: " + "[" * 50_000, "nested more than 32"),
    "aliases": (ALIASES, "more than 100,000 values"),
    "aliased text": (params("p: &a " + "a" * 2000, f"q: [{'*a, ' * 40_000}]"), "100,000 values"),
    "text": (params("p: " + "a" * 100_000), "longer than 2,000"),
    "keys": (params(*(f"p{n}: 1" for n in range(1025))), "more than 1,024 keys"),
    "open brackets": (f"a: [{'a(, ' * 10_000}]", "unknown key"),
    "long expression": (step("x: x" + " + x" * 300), "longer than 1,000"),
    "deep expression": (step("x: " + "-" * 500 + "x"), "nested more than 64"),
    "functions": ("functions: {f(a): f(a) + f(a)}\n" + step("x: f(x)"), "too large"),
    "lists": (params(*doubling("p"), *doubling("q"), "r: {default: p50 == q50}"), "10,000 entries"),
    "comparisons": (
        params(LIST, *(f"q{n}: {{default: 2 in p}}" for n in range(900))),
        "operations",
    ),
    "layers": ("extends: llama\nparams: {num_hidden_layers: 1e9}", "from 0 to 1,024"),
    "steps": (step("{repeat: 1000, steps: [{repeat: 1000, steps: []}]}"), "50,000 steps"),
    "blocks": (
        "blocks:\n  b0: []\n"
        + "".join(f"  b{n + 1}: [{{use: b{n}}}, {{use: b{n}}}]\n" for n in range(30))
        + step("use: b30"),
        "50,000 steps",
    ),
    "work": (step(f"{{repeat: 1000, let: {{a: [{'1, ' * 9000}]}}, steps: []}}"), "operations"),
    "name": (
        "params: {p: " + "a" * 2000 + "}\n" + step("y: {op: weight, name: $p$p, size: 8}"),
        "longer than 500",
    ),
    "misspellings": (
        params(*(f"hidden_size{n}: {{default: hidden_sise{n}}}" for n in range(200))),
        "more than 50 errors",
    ),
    "patterns": (f"extends: llama\nquantize: {{format: fp8, except: [{'a, ' * 5000}]}}", "4,096"),
    "wildcards": (with_exceptions(f"*{n}x*" for n in range(4096)), "200,000,000 characters"),
}


def assert_refused(folder, words, *arguments):
    status, errors = run_capped(folder, *arguments)
    assert status == 2 and words in errors, (status, errors[:1000])


@pytest.mark.parametrize("name", SPECS)
def test_a_spec(spec_file, tmp_path, name):
    text, words = SPECS[name]
    assert_refused(tmp_path, words, "check", spec_file(text))


@pytest.mark.parametrize("transposed", ["false", "true"])
@pytest.mark.parametrize("section", ["", "quantize: {format: fp8}\n"], ids=["bf16", "fp8"])
def test_the_widest_splits_are_within_the_caps(spec_file, tmp_path, section, transposed):
    steps = (
        f"{{y: {{op: linear, in: x, weight: up$layer, size: 16777216, transposed: {transposed}}}}}",
        "{'a, b': {op: split, in: y, sizes: [1, 1]}}",
        "{x: {op: linear, in: a * b, weight: down$layer, size: 8}}",
    )
    path = spec_file(section + step(f"{{repeat: 200, steps: [{', '.join(steps)}]}}"))
    assert run_capped(tmp_path, "check", path) == (0, "")


def test_the_most_patterns_are_within_the_caps(spec_file, tmp_path):
    names = (
        f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj"
        for layer, expert, name in product(range(16), range(128), ("up", "gate"))
    )
    path = spec_file(with_exceptions(names))
    assert run_capped(tmp_path, "check", path, "--set", "num_hidden_layers=16") == (0, "")


def test_repeats_count_as_the_steps_that_they_hold(spec_file, monkeypatch):
    monkeypatch.setattr("mpkspec.schema.limits.STEPS", 5_000)  # the real one is met above
    body = "{if: true, steps: [{y: x + 1}]}"

    def nested(outer):
        return spec_file(step(f"{{repeat: {outer}, steps: [{{repeat: 130, steps: [{body}]}}]}}"))

    assert sum(value.name == "y" for value in lower(nested(20)).graph.definitions) == 2_600
    with pytest.raises(InputError, match="more than 5,000 steps"):
        lower(nested(39))


def test_a_chain_of_files(spec_file, tmp_path):
    for number in range(17):
        spec_file(f"extends: {number - 1}.yaml" if number else START + END, f"{number}.yaml")
    assert len(lower(tmp_path / "15.yaml").spec.sources) == 16
    assert_refused(tmp_path, "more than 16 files", "check", tmp_path / "16.yaml")


def test_the_params_of_a_whole_chain(spec_file, tmp_path):
    spec_file(params(*(f"p{n}: 1" for n in range(1024))), "base.yaml")
    path = spec_file("extends: base.yaml\nparams: {max_position_embeddings: 8}")
    assert_refused(tmp_path, "more than 1,024 params", "check", path)


def test_tasks(spec_file, tmp_path):
    wide = "{x: {op: linear, in: x, weight: w$layer, size: 65536}}"
    path = spec_file(step(f"{{repeat: 1000, steps: [{wide}]}}"))
    assert_refused(tmp_path, "1,000,000 tasks", "emit", path, "--sms", 1024, "-o", tmp_path / "out")


@pytest.mark.parametrize(
    ("value", "words"),
    [("[" * 50_000, "nested more than 32"), ("\n" + ALIASES, "100,000"), ("1," * 10**6, "longer")],
    ids=["nesting", "aliases", "size"],
)
def test_an_override(tmp_path, value, words):
    assert_refused(tmp_path, words, "check", "llama", "--set", f"hidden_size={value}")


def test_an_override_that_holds_itself():
    circle = []
    circle.append(circle)
    with pytest.raises(InputError, match="not a value that a spec can hold"):
        lower("llama", {"hidden_size": circle})


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
CONFIGS = {
    "keys": ({f"k{n}": 1 for n in range(2000)} | {"model_type": "new"}, "1,024 keys"),
    "size": ({"k" * 3_000_000: 1}, "limit of 2.00 MB"),
    "list": ({"layer_types": ["full_attention"] * 20_000}, "10,000 entries"),
    "alternatives": ({"quantization_config": FP8 | {"ignore": ["(a|b)" * 40]}}, "alternatives"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config(tmp_path, name):
    config, words = CONFIGS[name]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3"} | config))
    assert_refused(tmp_path, words, "import", tmp_path)


@pytest.mark.parametrize(
    ("piece", "count", "words"), [("[],", 10**7, "2,000,000 JSON values"), ("[", 10**5, "deeply")]
)
def test_json(tmp_path, piece, count, words):
    (tmp_path / "config.json").write_text('{"a": [' + piece * count + "1]}")
    assert_refused(tmp_path, words, "import", tmp_path)


@pytest.mark.parametrize(
    ("piece", "count", "words"),
    [
        ("ab\n", 10**7, "1,000,000 lines"),
        ("a\n", 200_000, "100,000 prompts"),
        ("a", 10**7, "longer"),
    ],
)
def test_a_prompt_file(tiny_spec, tmp_path, piece, count, words):
    (path := tmp_path / "prompts.txt").write_text(piece * count)
    assert_refused(tmp_path, words, "run", tiny_spec, "--prompts", path)


def with_zeros(folder, method, megabytes):
    """A trace whose last member, which takes the place of one of its arrays, is all zeros."""
    name, path = "0/tasks.op.npy", folder / "zeros.mpktrace"
    with zipfile.ZipFile(TRACE) as old, zipfile.ZipFile(path, "w", method, compresslevel=1) as new:
        for other in set(old.namelist()) - {name}:
            new.writestr(other, old.read(other), zipfile.ZIP_DEFLATED)
        with new.open(name, "w") as member:
            for _ in range(megabytes):
                member.write(bytes(1_000_000))
    return path


def test_a_trace_that_inflates(tmp_path):
    path = with_zeros(tmp_path, zipfile.ZIP_DEFLATED, 100)
    assert_refused(tmp_path, "the limit for a file of its size", "report", path)


def test_a_trace_that_understates_its_size(tmp_path):
    data = bytearray((path := with_zeros(tmp_path, zipfile.ZIP_DEFLATED, 300)).read_bytes())
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, 1000)  # in the zip's directory
    path.write_bytes(data)
    assert_refused(tmp_path, "damaged", "report", path)


def test_a_trace_whose_compression_has_no_bound(tmp_path):
    assert_refused(tmp_path, "not by deflate", "report", with_zeros(tmp_path, zipfile.ZIP_BZIP2, 1))


def test_a_trace_with_many_buckets(tmp_path):
    path = shutil.copy(TRACE, tmp_path)
    rewrite(
        path,
        "manifest.json",
        lambda data: json.dumps((m := json.loads(data)) | {"kinds": m["kinds"] * 17}),
    )
    assert_refused(tmp_path, "16 buckets", "report", path)


def test_a_trace_with_a_million_mistakes(tmp_path):
    path, ops = shutil.copy(TRACE, tmp_path), {"ops": [{}] * 900_000}
    rewrite(path, "manifest.json", lambda data: json.dumps(json.loads(data) | ops))
    assert_refused(tmp_path, "damaged: ops", "report", path)
