"""The commands, as a user types them."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mpkspec.cli.app import app
from mpkspec.device.cuda.driver import NoGpuError
from mpkspec.emit.nvrtc import Cubin

DOCS = Path(__file__).parents[1] / "docs"
COMMANDS = [command.name for command in app.registered_commands]
ASK_FOR_HELP = """
import contextlib, json, sys
from mpkspec.cli.app import main
for command in ([], *([name] for name in sys.argv[1:])):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
print(json.dumps(list(sys.modules)))
"""


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    def absent():
        raise NoGpuError("there is none")

    monkeypatch.setattr("mpkspec.device.open.Device", absent)


def test_a_bare_run_says_what_it_chose(cli, tiny_spec):
    status, output, errors = cli("run", tiny_spec)
    assert status == 0 and len(output.split()) == 128
    device, weights, prompt, speed = errors.splitlines()
    assert "no usable GPU" in device and "random weights" in weights
    assert "Once upon a time" in prompt and "tokens/s" in speed


@pytest.mark.parametrize(
    ("name", "content"),
    [("p.txt", "ab\r\n\r\nc\r\n"), ("p.jsonl", '\ufeff{"prompt": "ab"}\n[99]')],
)
def test_json_has_a_line_for_each_prompt(cli, tiny_spec, tiny, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    status, output, _ = cli(
        "run", tiny_spec, "--prompts", tmp_path / name, "--max-new-tokens", 3, "--json"
    )
    lines = [json.loads(line) for line in output.splitlines()]
    assert status == 0
    assert [line["token_ids"] for line in lines] == [
        r.token_ids for r in tiny.generate(["ab", "c"], 3)
    ]
    assert all(
        line["text"] and line["finish_reason"] == "length" and line["device"] == "cpu"
        for line in lines
    )


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--prompt-ids", "1, 301"], 2, "outside the vocabulary"),
        (["--prompt-ids", "1,b"], 2, "`b` is not a token id"),
        (["--prompt-ids", "1", "--max-context", 8, "--max-new-tokens", 8], 2, "beyond the context"),
        (["--prompt", "a", "--prompt-ids", "1"], 2, "only one"),
        (["--prompts", "absent.txt"], 2, "cannot read absent.txt"),
        (["--weights", "./absent"], 2, "no folder"),
        (["--weights", "random:x"], 2, "seed"),
        (["--trace", "absent/t.mpktrace"], 2, "no folder"),
        (["--weights", "~no-such-user/x"], 2, "no folder"),
        (["--trace", "t" * 300], 2, "too long"),
        (["--prompts", "p.json"], 2, "`.jsonl`"),
        (["--set", "hidden_size"], 2, "NAME=VALUE"),
        (["--max-context", 0], 2, "from 1 to"),
        (["--deadline", "nan"], 2, "deadline"),
        (["--device", "tpu"], 2, "tpu"),
        (["--device", "cuda"], 1, "no usable GPU"),
    ],
)
def test_refusals(cli, tiny_spec, arguments, status, words):
    result = cli("run", tiny_spec, *arguments)
    assert result[:2] == (status, "") and words in result[2]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--prompt-ids", 301],
        ["--prompt-ids", 1, "--chat"],
        ["--prompt-ids", "1,2", "--max-new-tokens", 2047],
        ["--prompt", "a", "--max-new-tokens", 2048],
    ],
)
def test_ids_and_counts_are_checked_before_compiling(cli, tiny_spec, monkeypatch, arguments):
    monkeypatch.setattr("mpkspec.api.model.open_backend", pytest.fail)
    assert cli("run", tiny_spec, *arguments)[0] == 2


@pytest.mark.parametrize("command", ["run", "chat"])
@pytest.mark.parametrize(
    "option", ["--temperature=nan", "--top-k=-1", "--top-p=0", f"--seed={2**64}", "--stop="]
)
def test_sampling_options_are_checked_before_the_spec_is_read(cli, command, option):
    status, _, errors = cli(command, "absent.yaml", option)
    assert status == 2 and f"{option[2:].partition('=')[0]} " in errors and "must" in errors


def test_stop_strings_may_be_repeated(cli, tiny_spec):
    run = ("run", tiny_spec, "--temperature", 2, "--seed", 1, "--max-new-tokens", 6)
    words = cli(*run)[1].split()
    output = cli(*run, "--stop", f" {words[4]} ", "--stop", f" {words[2]} ")[1]
    assert output == f"{words[0]} {words[1]}\n"


def test_a_json_line_with_an_extra_key(cli, tiny_spec, spec_file):
    prompts = spec_file('{"prompt": "a", "id": 1}', "p.jsonl")
    assert "p.jsonl:1: unknown key `id`" in cli("run", tiny_spec, "--prompts", prompts)[2]


def test_a_home_folder_that_does_not_exist(cli, tiny_spec, spec_file):
    assert cli("check", "~no-such-user/x")[0] == 2
    path = spec_file(f"extends: {tiny_spec.name}\ncheckpoint: ~no-such-user/x")
    status, _, errors = cli("run", path)
    assert status == 2 and "no folder" in errors


def test_a_trace_folder_that_cannot_be_written_to(cli, tiny_spec, tmp_path, monkeypatch):
    def deny(path):  # permissions would not stop root
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("pathlib.Path.touch", deny)
    status, output, errors = cli("run", tiny_spec, "--trace", tmp_path / "t.mpktrace")
    assert (status, output) == (2, "") and "Permission denied" in errors


@pytest.mark.parametrize(
    "command",
    [
        "tune -o",
        "emit -o",
        "simulate -o",
        "graph -o",
        "verify -o",
        "run --trace",
        "report --perfetto",
    ],
)
def test_a_dash_is_not_taken_for_a_name_to_write(cli, tiny_spec, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    status, output, errors = cli(*command.split(), "-", tiny_spec)
    assert (status, output) == (2, "") and "cannot go to stdout" in errors
    assert list(tmp_path.iterdir()) == [tiny_spec]


def test_check(cli):
    facts = json.loads(cli("check", "smollm2-135m", "--json", "--set", "num_hidden_layers=2")[1])
    layer = 2 * 576 * (576 + 192) + 3 * 576 * 1536 + 2 * 576
    assert facts["parameters"] == 49152 * 576 + 2 * layer + 576
    assert facts["bytes_per_token"] == 2 * facts["parameters"]
    assert facts["bytes_per_cached_token"] == 2 * 2 * 192 * 2
    status, text, _ = cli("check", "smollm2-135m", "--resolved")
    assert status == 0
    for part in (
        "30 x gate_proj+up_proj",
        "reads every column",
        "head_dim: 64",
        "model.norm.weight [576]",
    ):
        assert part in text


def test_run_takes_256_prompts_side_by_side(cli, tiny_spec, spec_file):
    run = ("run", tiny_spec, "--prompts", spec_file("a\n" * 256, "p.txt"), "--max-new-tokens", 1)
    assert "256 prompts, up to 256 at a time" in cli(*run, "--batch", 256)[2]
    status, _, errors = cli(*run, "--batch", 257)
    assert status == 2 and "256" in errors


@pytest.mark.parametrize("command", ["run", "chat"])
def test_the_cache_can_be_limited(cli, monkeypatch, smollm2, command):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    small = ("--device", "cpu", "--max-new-tokens", 200, "--cache-gb", 0.001)
    status, _, errors = cli(command, smollm2, *small)
    assert status == 2 and "`--cache-gb` allows" in errors


def reported(source, arch):
    """In place of a compile, which is slow."""
    return Cubin(source.encode(), "Used 1 registers, 0 bytes spill stores", cached=False)


@pytest.mark.parametrize(
    ("options", "buckets"),
    [
        ((), {"decode": "decode", "prefill": "rows128"}),
        (("--kind=batch8", "--kind=rows32"), {"batch8": "rows32", "rows32": "rows32"}),
        (("--kind=wide", "--kind=batch32"), {"wide": "rows2048", "batch32": "rows32"}),
    ],
)
def test_emit_names_files_as_asked(cli, monkeypatch, tiny_spec, tmp_path, options, buckets):
    monkeypatch.setattr("mpkspec.emit.nvrtc.compile_cubin", reported)
    status, output, _ = cli("emit", tiny_spec, "-o", out := tmp_path / "out", *options)
    assert status == 0 and {path.stem for path in out.glob("*.cubin")} == buckets.keys()
    for name, bucket in buckets.items():
        source = (out / f"{name}.cu").read_text()
        assert f"mpk_{bucket}(" in source and f"{name}.cubin: " in output
        included = re.findall(r'#include "(.*)"', source)
        assert included and all((out / "include" / header).is_file() for header in included)


def test_emit_suggests_a_bucket(cli, tiny_spec, tmp_path):
    status, _, errors = cli("emit", tiny_spec, "-o", tmp_path / "out", "--kind", "rows18")
    assert status == 2 and "did you mean `rows1" in errors and not (tmp_path / "out").exists()


def test_bench(cli, tiny_spec):
    status, output, _ = cli("bench", tiny_spec, "--prompt-tokens", 9, "--new-tokens", 4, "--json")
    result = json.loads(output)
    layer = 2 * 48 * (64 + 32) + 3 * 48 * 100 + 2 * 48
    weights, cached = 48 + 2 * layer + 48 + 301 * 48, 2 * 2 * 32 * 10
    assert status == 0 and result["bytes_per_step"] == 4 * (weights + cached)
    assert result["ms_per_step"] == sorted(result["runs_ms"])[2]
    assert result["floor_ms"] > 0 and result["first_token_ms"] > 0


def test_schema(cli):
    assert "model" in json.loads(cli("schema")[1])["properties"]


def test_help_imports_nothing_slow():
    done = subprocess.run(
        [sys.executable, "-c", ASK_FOR_HELP, *COMMANDS], capture_output=True, text=True, check=True
    )
    assert done.stdout.count("Usage: mpkspec") == 1 + len(COMMANDS)
    imported = {name.partition(".")[0] for name in json.loads(done.stdout.splitlines()[-1])}
    assert not imported & {
        *("cuda", "graphviz", "huggingface_hub", "jinja2", "ml_dtypes", "numpy", "pydantic"),
        *("rich", "safetensors", "textual", "tokenizers", "torch", "transformers", "yaml"),
    }


def test_the_viewer_imports_nothing_that_only_a_run_needs():
    code = "import sys, mpkspec.tools.subjects, mpkspec.tui.app; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "textual" in imported
    assert not imported & {"cuda.bindings", "huggingface_hub", "ml_dtypes", "tokenizers"}


def test_no_summary_of_a_command_is_cut_short(cli):
    summaries = cli("--help")[1].partition("Commands:\n")[2].splitlines()
    assert [line.split()[0] for line in summaries] == COMMANDS
    assert not [line for line in summaries if line.endswith("...")]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_is_documented(cli, command):
    pages = "".join(path.read_text("utf-8") for path in DOCS.glob("*.md"))
    options = set(re.findall(r"(?m)^  (-[-a-z]+)", cli(command, "--help")[1])) - {"-h"}
    assert options <= set(re.findall(r"(?<![-\w])-[-a-z]+", pages))


def test_the_module_runs_and_a_wrong_name_gets_a_suggestion():
    done = subprocess.run(
        [sys.executable, "-m", "mpkspec", "check", "qwen3-8"], capture_output=True, text=True
    )
    assert done.returncode == 2 and done.stderr.endswith("did you mean `qwen3-8b`?\n")
