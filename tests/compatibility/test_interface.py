"""What has been released is still there. See README.md before changing anything here."""

import dataclasses
import inspect
import json
from operator import attrgetter
from pathlib import Path

import pytest
import typer.main
import yaml

import mpkspec
from mpkspec.api.options import Options
from mpkspec.cli.app import app
from mpkspec.tools.bench import timing as bench
from mpkspec.tools.bench.baseline import Baseline
from mpkspec.tools.doctor import run as doctor
from mpkspec.tools.subjects import DEMO

HERE = Path(__file__).parent
RELEASED = yaml.safe_load((HERE / "interface.yaml").read_text())

# fmt: off
SIGNATURES = {
    "load": lambda spec, weights=None, device="auto", *, max_context=None, overrides=(), sms=None,
        deadline_s=10, tensor_parallel=None, share_gpu=False: ...,
    "Model.generate": lambda self, prompt, max_new_tokens=None, *, chat=False, ignore_eos=False,
        batch=None, on_text=None, on_delta=None, on_done=None, trace=None, **options: ...,
    "Model.stream": lambda self, prompt, max_new_tokens=None, *, chat=False, ignore_eos=False,
        **options: ...,
    "Model.chat": lambda self, system=None, max_new_tokens=None, **options: ...,
    "Model.logits": lambda self, tokens, *, kind="prefill": ...,
    "Model.score": lambda self, prompts, *, batch=None: ...,
    "Tokenizer.encode": lambda self, text, add_special_tokens=True: ...,
    "Tokenizer.decode": lambda self, ids: ...,
    "Tokenizer.token_bytes": lambda self, token: ...,
    "Tokenizer.render": lambda self, messages, tools=None, template_variables=None: ...,
    "Stream.deltas": lambda self: ...,
    "Conversation.send": lambda self, text, *, on_text=None: ...,
    "Conversation.stream": lambda self, text: ...,
    **dict.fromkeys(
        ("Model.close", "Stream.close", "Conversation.forget_oldest", "Conversation.clear"),
        lambda self: ...,
    ),
}
# fmt: on
OPTIONS = """
    temperature top_k top_p seed stop checkpoint_defaults min_p presence_penalty frequency_penalty
    repetition_penalty logit_bias logprobs tools tool_choice parallel_tool_calls schema
    template_variables prefix_cache
"""
FIELDS = {
    "Delta": "token_ids text content reasoning tool_calls logprobs finish_reason",
    "Logprob": "token_id logprob top",
    "ToolCall": "id name arguments",
}
MEMBERS = {
    "Model": "device max_context tokenizer __enter__ __exit__",
    "Stream": "generation __iter__ __next__ __enter__ __exit__",
    "Conversation": "messages",
    "Generation": "last_token_ms cached_tokens message",  # its fields are the keys of `run --json`
}
BASES = {
    "MpkspecError": "Exception",
    "InputError": "MpkspecError ValueError",
    "RunError": "MpkspecError RuntimeError",
    "SpecError": "InputError",
    "ContextFullError": "InputError",
}


def lacking(released, present):
    return set(released.split()) - set(present)


@pytest.mark.parametrize(("name", "options"), RELEASED["options"].items(), ids=RELEASED["options"])
def test_a_command_has_its_options(name, options):
    command = typer.main.get_command(app).commands[name]
    flags = [flag for option in command.params for flag in (*option.opts, *option.secondary_opts)]
    assert not lacking(options, flags)


@pytest.mark.parametrize("line", RELEASED["json"])
def test_json_has_its_keys(cli, monkeypatch, tiny_spec, spec_file, line):
    monkeypatch.setattr(bench, "_cpu_bytes_a_second", lambda: 1e9)
    monkeypatch.setattr(doctor, "CHECKS", {"graphviz": doctor.CHECKS["graphviz"]})
    places = {
        "tiny": tiny_spec,
        "mistaken": spec_file(f"extends: {tiny_spec.name}\nfunctions:\n  act(t): relu(t)"),
        "whole": HERE / "whole_language.yaml",
        "trace": DEMO,
        "two_ranks": HERE / "v1-two-ranks.mpktrace",
        "folder": tiny_spec.parent,
    }
    printed = json.loads(cli(*(word.format(**places) for word in line.split()), "--json")[1])
    for path, keys in RELEASED["json"][line].items():
        found = printed
        for key in filter(None, path.split(".")):
            found = found[key][0] if isinstance(found[key], list) else found[key]
        assert not lacking(keys, found), path


def test_the_baseline_has_its_keys():
    assert not lacking(RELEASED["baseline"], (field.name for field in dataclasses.fields(Baseline)))


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_takes_the_calls_that_it_took(name):
    released = inspect.signature(SIGNATURES[name]).parameters
    present = dict(inspect.signature(attrgetter(name)(mpkspec)).parameters)
    positional = [key for key, old in released.items() if old.kind == old.POSITIONAL_OR_KEYWORD]
    assert list(present)[: len(positional)] == positional
    for key, old in released.items():
        new = present.pop(key)
        assert (new.kind, new.default) == (old.kind, old.default), key
    assert all(new.default is not new.empty for new in present.values())


def test_the_exported_classes():
    assert not lacking(" ".join(["load __version__", *MEMBERS, *FIELDS, *BASES]), mpkspec.__all__)
    assert not lacking(OPTIONS, inspect.signature(Options).parameters)
    for name, members in MEMBERS.items():
        assert not lacking(members, dir(getattr(mpkspec, name))), name
    for name, fields in FIELDS.items():
        assert not lacking(fields, (f.name for f in dataclasses.fields(getattr(mpkspec, name))))
    for name, bases in BASES.items():
        assert not lacking(bases, (base.__name__ for base in getattr(mpkspec, name).__mro__)), name
