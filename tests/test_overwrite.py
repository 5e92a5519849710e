"""No command writes over a checkpoint, or over anything else that it reads."""

import json
import os
import shutil
from pathlib import Path

import pytest

import mpkspec
from mpkspec import InputError
from mpkspec.checkpoint.overwrite import check_output
from mpkspec.files import shipped

RUN = ("--device", "cpu", "--prompt-ids", 1, "--max-new-tokens", 2)
# Each is followed by the file to write.
COMMANDS = {
    "run": ("run", "m", *RUN, "--trace"),
    "run with other weights": ("run", "llama.yaml", "--weights", "m", *RUN, "--trace"),
    "simulate": ("simulate", "m", "--context", 9, "-o"),
    "report": ("report", "m", "--perfetto"),
    "import": ("import", "m", "--force", "-o"),
    "tune": ("tune", "m", "--device", "cpu", "-o"),
}


@pytest.fixture(autouse=True)
def checkpoint(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved("tiny"), "m")
    shutil.copy("m/model.yaml", "llama.yaml")
    for name in ("tokenizer_config.json", "chat_template.jinja", "README.md"):
        Path("m", name).write_text("{}")


@pytest.fixture
def refused(cli, tmp_path):
    def contents():
        return {p: (p.is_symlink(), p.read_bytes()) for p in tmp_path.rglob("*") if p.is_file()}

    def run(*command):
        before = contents()
        status, _, errors = cli(*command)
        assert status == 2 and "name another file to write" in errors, errors
        assert contents() == before

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_every_file_of_a_checkpoint(refused, command):
    for path in set(Path("m").iterdir()) - {Path("m/model.yaml")}:
        refused(*COMMANDS[command], path)


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((command, "out") for command in COMMANDS.values() if command[0] != "tune"),
        (("graph", "m", "-o"), "out.dot"),
        (("verify", "m", "--dump", "logits", "-o"), "out.npy"),
    ],
)
def test_through_a_link(refused, link, command, name):
    link("m/model.safetensors", name)
    refused(*command, name)


def test_through_a_link_to_the_folder(refused):
    Path("alias").symlink_to("m")
    refused(*COMMANDS["simulate"], "alias/../alias/generation_config.json")


def test_what_a_checkpoint_s_link_or_index_leads_to(refused):
    Path("m/model.safetensors").rename("blob")
    Path("m/shards").mkdir()
    Path("m/shards/first").symlink_to("../../blob")
    index = {"weight_map": {"w": "shards/first"}}
    Path("m/model.safetensors.index.json").write_text(json.dumps(index))
    refused(*COMMANDS["run"], "blob")


def test_a_checkpoint_that_the_command_does_not_read(refused):
    refused("simulate", "llama.yaml", "-o", "m/model.safetensors")


@pytest.mark.parametrize(
    "name", ["original/consolidated.00.pth", "templates/tools.jinja", "tokenizer.model.v3"]
)
def test_files_that_only_other_programs_read(refused, name):
    (path := Path("m", name)).parent.mkdir(exist_ok=True)
    path.write_text("theirs")
    refused(*COMMANDS["simulate"], path)


def test_the_hub_s_cache(refused):
    (blobs := Path("models--owner--model/blobs")).mkdir(parents=True)
    (blobs / "0a1b").write_text("weights")
    refused("simulate", "llama.yaml", "-o", blobs / "0a1b")


def test_specs_and_traces_that_a_command_reads(refused, cli):
    Path("llama.yaml").rename("base.dot")
    Path("child.yaml").write_text("extends: base.dot")
    assert cli("simulate", "child.yaml", "--context", 9, "-o", "trace.dot")[0] == 0
    refused("graph", "child.yaml", "-o", "base.dot")
    refused("tune", "child.yaml", "--device", "cpu", "-o", "base.dot")
    refused("graph", "trace.dot", "-o", "trace.dot")
    refused("report", "trace.dot", "--against", "child.yaml", "--perfetto", "base.dot")
    refused("verify", "child.yaml", "--dump", "logits", "-o", "base.dot")


def test_emit_spares_a_spec_in_its_folder(refused, card):
    Path("include").mkdir()
    Path("llama.yaml").rename("ops.txt")
    refused("emit", "ops.txt", "--kind", "decode", "-o", ".")


def test_a_drafter_s_spec(refused, card):
    drafter = shutil.copy("llama.yaml", "ops.txt")
    Path("include").mkdir()
    refused("run", "m", "--draft", drafter, *RUN, "--trace", drafter)
    refused("emit", "m", "--draft", drafter, "--kind", "rows32", "-o", ".")
    with (
        mpkspec.load("m", device="cpu", draft=drafter) as model,
        pytest.raises(InputError, match="name another file"),
    ):
        model.generate([1], 2, trace=drafter)


def test_the_kernel_s_headers():
    with pytest.raises(InputError, match="name another file"):
        check_output(shipped("cuda") / "kernel/megakernel.cuh")


def test_the_python_api():
    config = Path(shutil.copy("m/config.json", "small.json"))
    with mpkspec.load(config, "m", "cpu") as model:
        for path in (config, Path("m/model.safetensors")):
            before = path.read_bytes()
            with pytest.raises(InputError, match="name another file"):
                model.generate([1], 2, trace=path)
            assert path.read_bytes() == before


def test_a_user_s_own_files_beside_a_checkpoint_can_be_replaced(cli):
    for command, name in (("run", "m/last"), ("report", "m/trace.json"), ("import", "m/own.yaml")):
        Path(name).write_text("old")
        assert cli(*COMMANDS[command], name)[0] == 0
        assert Path(name).read_bytes() != b"old"
