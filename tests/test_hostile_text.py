"""Text from a trace or a config stays text, wherever it is shown or written."""

import asyncio
import json
import sys
import zipfile

import pytest

from mpkspec.errors import printable
from mpkspec.lower.pipeline import lower
from mpkspec.trace.file import load_trace
from mpkspec.tui.app import Viewer
from tests.debugger.conftest import HANG
from tests.debugger.test_commands import needs_dot, svg_text
from tests.debugger.test_viewer import press

CONTROLS = "\x1b\x9b\x07\u202e\u2066"
HOSTILE = f'{CONTROLS}[/x][@click=app.quit]"><IMG SRC="a"/>\\N&\ud800'
FREE_TEXT = {"name", "op", "core", "unit", "kind", "device", "spec", "what_if", "written_by"}


def is_harmless(text):
    return not set(CONTROLS) & set(text)


def tainted(data, key=None):
    if isinstance(data, dict):
        return {name: tainted(item, name) for name, item in data.items()}
    if isinstance(data, list):
        return [tainted(item, key) for item in data]
    if key in ("text", "cuda"):
        return data.replace("\n", f"{HOSTILE}\n")
    return HOSTILE + data if key in FREE_TEXT and isinstance(data, str) else data


@pytest.fixture(params=["whole", "hung"])
def trace(request, cli, tiny_spec, tmp_path):
    """With HOSTILE in every field that takes any text."""
    cli("simulate", tiny_spec, "--sms", 2, "-o", clean := tmp_path / "clean")
    with (
        zipfile.ZipFile(HANG if request.param == "hung" else clean) as source,
        zipfile.ZipFile(tmp_path / "trace", "w") as copy,
    ):
        for name in source.namelist():
            data, is_manifest = source.read(name), name == "manifest.json"
            copy.writestr(name, json.dumps(tainted(json.loads(data))) if is_manifest else data)
    return tmp_path / "trace"


def test_only_characters_that_steer_are_replaced():
    assert printable(f"{CONTROLS}\r\x7f") == "␛?␇??␍?"
    assert printable(text := "שלום\u200f 👩\u200d🔬\t\n") == text


def test_a_trace_in_the_report(cli, trace, tmp_path):
    sys.stderr.reconfigure(errors="backslashreplace")  # as a real one is
    for options in ((), ("--json", "--perfetto", tmp_path / "p")):
        status, output, errors = cli("report", trace, *options)
        assert status == 0 and "[/x]" in output and is_harmless(output + errors)
    assert is_harmless((tmp_path / "p").read_text())


@needs_dot
@pytest.mark.parametrize("level", ["op", "task"])
def test_a_trace_in_a_picture(cli, trace, tmp_path, level):
    assert cli("graph", trace, "--level", level, "-o", path := tmp_path / "g.svg")[0] == 0
    assert '"><IMG SRC="a"/>\\N&' in svg_text(path)[0] and is_harmless(path.read_text())


@pytest.mark.parametrize(
    ("trace", "tour"),
    [("whole", ["enter", "y", "escape 2", *"3467L"]), ("hung", ["", "2"])],
    indirect=["trace"],
)
def test_a_trace_in_the_viewer(trace, tour):
    async def screens():
        viewer = Viewer(load_trace(trace), load_trace(trace))
        async with viewer.run_test(size=(120, 24), notifications=True) as pilot:
            return [await press(pilot, keys) for keys in tour]

    for screen in asyncio.run(screens()):
        assert "[/x]" in screen and is_harmless(screen)


def test_a_config_adds_nothing_to_its_spec(cli, tmp_path):
    key = f"{CONTROLS}\u2028\x85\ntokenizer: elsewhere #"
    config = tmp_path / "a\ncheckpoint: elsewhere\n.json"
    config.write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 1, key: False}))
    status, _, errors = cli("import", config, "-o", path := tmp_path / "spec.yaml")
    assert status == 0 and is_harmless(errors + path.read_text())
    assert (spec := lower(path).spec).checkpoint is None and spec.tokenizer is None
