"""`report`, `graph`, `simulate`, and what `view` refuses."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from mpkspec.tools.subjects import DEMO
from mpkspec.trace.file import save_trace
from mpkspec.trace.profile import load_profile
from tests.debugger.conftest import FIRST_DEMO, HANG
from tests.debugger.small import small_trace

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


def svg_text(path):
    return [
        element.text for element in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")
    ]


def test_report_leads_with_findings(cli):
    status, text, _ = cli(
        "report", FIRST_DEMO, "--by", "lines", "--by", "sms", "--what-if", "sms=66"
    )
    assert status == 0 and text.startswith("llama-3.2-1b, measured on a GPU, NVIDIA H100")
    parts = (
        "1. Hand-offs take",
        "\n  3. Too few jobs",
        "`attention` (llama.yaml:59)",
        "Ledger of the 36.9 µs above the floor",
        "weight: down_proj",
        "\n  131 ",
        "with sms=66",
    )
    assert sorted(parts, key=text.index) == list(parts)


def test_report_says_when_there_is_nothing_to_show(cli):
    text = cli("report", FIRST_DEMO, "--by", "experts", "--what-if", "link=2x")[1]
    assert "Experts: this trace has none" in text and "link=2x, a step takes as long." in text


def test_a_drafter_s_gain_is_reported_per_token(cli, tiny_spec):
    asked = "--what-if", "draft=ngram,accept=3", "--what-if", "handoffs=free"
    facts = json.loads(cli("report", tiny_spec, *asked, "--json")[1])
    assert [answer["per"] for answer in facts["what_if"]] == ["token", "step"]
    assert "accept=3, a token is" in cli("report", tiny_spec, *asked)[1]


def test_a_what_if_is_answered_for_a_step_that_hung(cli):
    assert "Simulated with logits=2x, a step is" in cli("report", HANG, "--what-if", "logits=2x")[1]


def test_simulate_then_compare(cli, tmp_path):
    status, text, _ = cli("simulate", "llama-3.2-1b", "-o", tmp_path / "t", "--sms", 66)
    assert status == 0 and "SIMULATED" in text and "66 SMs" in text
    facts = json.loads(cli("report", tmp_path / "t", "--json", "--against", FIRST_DEMO)[1])
    assert (facts["measured_on"], facts["against"]["measured_on"]) == ("simulated", "gpu")
    assert sum(facts["states_us"].values()) == pytest.approx(facts["step_us"])
    assert len(facts["findings"]) == 3 and len(facts["sms"]) == 66 and len(facts["layers"]) == 17
    assert facts["against"]["ops"][0]["change_us"] > 0


def test_a_profile_of_the_user_s_own(cli, tiny_spec, tmp_path):
    (path := tmp_path / "mine.json").write_text(
        load_profile("h100").model_copy(update={"device": "Mine", "sms": 9}).model_dump_json()
    )
    text = cli("simulate", tiny_spec, "-o", tmp_path / "t", "--gpu", path)[1]
    assert "SIMULATED for Mine" in text and "9 SMs" in text


def test_a_cpu_trace(cli, tiny_spec, tmp_path):
    cli(
        "run",
        tiny_spec,
        "--device",
        "cpu",
        "--sms",
        3,
        "--max-new-tokens",
        3,
        "--trace",
        tmp_path / "t",
    )
    status, text, _ = cli("report", tmp_path / "t", "--kind", "prefill")
    assert (
        status == 0
        and "measured on the CPU" in text
        and "Simulated" not in text
        and "Hand-offs" not in text
    )
    assert "models a GPU" in cli("report", tmp_path / "t", "--what-if", "handoffs=free")[2]


def test_a_spec_is_compared_at_the_trace_s_sms_and_context(cli, spec_file, tmp_path):
    spec = spec_file("extends: smollm2-135m\nparams: {num_hidden_layers: 2}")
    cli("simulate", spec, "-o", tmp_path / "t", "--sms", 20, "--context", 900)
    facts = json.loads(cli("report", tmp_path / "t", "--json", "--against", spec)[1])
    assert facts["step_us"] == facts["against"]["step_us"]


def test_a_report_of_a_spec_is_that_of_its_simulation(cli, tiny_spec, tmp_path):
    changes = "--set", "num_hidden_layers=1"
    cli("simulate", tiny_spec, *changes, "-o", tmp_path / "t")
    direct = cli("report", tiny_spec, *changes, "--json")
    assert direct[0] == 0 and direct == cli("report", tmp_path / "t", "--json")


def test_a_spec_s_drafter_is_simulated_and_compared_with_plain_steps(
    cli, tiny_spec, spec_file, tmp_path
):
    drafting = spec_file(f"extends: {tiny_spec.name}\ndraft: {{model: ngram}}", "drafting.yaml")
    cli("simulate", drafting, "-o", tmp_path / "t")
    assert cli("report", drafting, "--json") == cli("report", tmp_path / "t", "--json")
    facts = json.loads(cli("report", drafting, "--against", tiny_spec, "--json")[1])
    assert (facts["kind"], facts["against"]["kind"]) == ("round32", "decode")
    break_even = f"breaks even at {facts['step_us'] / facts['against']['step_us']:.2f} tokens"
    assert break_even in cli("report", tiny_spec, "--against", drafting)[1]
    assert "the other's decode steps" in cli("report", tmp_path / "t", "--against", DEMO)[2]


def test_one_step_is_compared_with_a_simulation_of_that_step(cli, spec_file):
    spec = spec_file("extends: llama-3.2-1b\nparams: {num_hidden_layers: 1}")
    step = "--kind", "rows2048", "--step", 1
    facts = json.loads(cli("report", DEMO, *step, "--against", spec, "--json")[1])
    assert facts["holds"] == facts["against"]["holds"]


def test_a_report_of_a_server_says_how_to_get_a_trace(cli):
    status, _, errors = cli("report", "http://127.0.0.1:8000")
    assert status == 2 and "`mpkspec view URL` captures a trace" in errors


def test_an_output_never_replaces_an_input(cli, tiny_spec, spec_file):
    before, child = tiny_spec.read_bytes(), spec_file(f"extends: {tiny_spec.name}")
    for command in (
        ["simulate", child, "-o"],
        ["run", child, "--trace"],
        ["simulate", tiny_spec, "-o"],
        ["run", tiny_spec, "--trace"],
        ["report", tiny_spec, "--perfetto"],
        ["report", child, "--html"],
        ["report", FIRST_DEMO, "--against", tiny_spec, "--html"],
    ):
        status, _, errors = cli(*command, tiny_spec)
        assert status == 2 and "is an input" in errors and tiny_spec.read_bytes() == before


def test_a_hang(cli, tmp_path):
    assert json.loads(cli("report", HANG, "--json")[1])["step_us"] is None
    for level in ("op", "task"):
        cli("graph", HANG, "-o", tmp_path / "g.dot", "--level", level)
        source = (tmp_path / "g.dot").read_text()
        assert "hung" in source and "layer 3" in source and "µs" not in source
    text = cli("report", HANG)[1]
    assert "Event 108 had 127 of its 128 signals" in text and "GB/s" not in text
    assert (
        "ended without signalling: `down_proj` of layer 2, block 40, on SM 52 (llama.yaml:45)"
        in text
    )


def test_perfetto_has_a_track_for_each_sm_and_arrows_for_blame(cli, tmp_path):
    save_trace(small_trace(), tmp_path / "t")
    assert cli("report", tmp_path / "t", "--perfetto", tmp_path / "p.json")[0] == 0
    events = json.loads((tmp_path / "p.json").read_text())["traceEvents"]
    names = [event["args"]["name"] for event in events if event["ph"] == "M"]
    assert names == ["small decode, measured on a GPU, a card", "SM 000", "SM 001"]
    slices = [event for event in events if event["ph"] == "X"]
    first_sm = [
        (s["name"], round(s["ts"] * 1e3), round(s["dur"] * 1e3)) for s in slices if s["tid"] == 1
    ]
    assert first_sm == [
        ("hand-off", 0, 10),
        ("a", 10, 30),
        ("waiting", 40, 60),
        ("hand-off", 100, 10),
        ("b", 110, 40),
    ]

    def enclosing(end):
        return next(
            s["name"]
            for s in slices
            if s["tid"] == end["tid"] and 0 < end["ts"] - s["ts"] < s["dur"]
        )

    ends = [(event["ph"], event["id"], enclosing(event)) for event in events if event["ph"] in "sf"]
    assert ends == [("s", 2, "a"), ("f", 2, "b"), ("s", 4, "b"), ("f", 4, "end")]


def test_dot_needs_no_graphviz_and_pictures_say_how_to_get_it(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert cli("graph", "smollm2-135m", "-o", tmp_path / "g.dot", "--layer", 3)[0] == 0
    source = (tmp_path / "g.dot").read_text()
    assert "layers 4 to 29" in source and "weights 1536 x 576" in source and "µs" not in source
    status, _, errors = cli("graph", FIRST_DEMO, "-o", tmp_path / "g.svg")
    assert status == 1 and "apt install graphviz" in errors and not (tmp_path / "g.svg").exists()


@needs_dot
@pytest.mark.parametrize(("level", "expected"), [("op", "q = rope [2048]"), ("task", "o_proj")])
def test_a_trace_s_picture_has_times_and_the_critical_path(cli, tmp_path, level, expected):
    path = tmp_path / "g.svg"
    assert cli("graph", FIRST_DEMO, "-o", path, "--level", level)[0] == 0
    texts = svg_text(path)
    assert expected in texts and any(text.startswith("measured on a GPU") for text in texts)
    assert path.read_text().count('stroke="#c1121f"') > 10


@needs_dot
@pytest.mark.parametrize("level", ["op", "task"])
def test_names_stay_text_in_pictures(cli, hostile_spec, tmp_path, level):
    path = tmp_path / "g.svg"
    assert cli("graph", hostile_spec, "-o", path, "--level", level)[0] == 0
    assert '␛[2J[red]<b>"\\N&' in svg_text(path)


def test_names_stay_text_in_the_report(cli, hostile_spec, tmp_path):
    cli("simulate", hostile_spec, "-o", tmp_path / "t")
    text = cli("report", tmp_path / "t", "--by", "lines")[1]
    assert "␛[2J[red]" in text and "\x1b" not in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["report", __file__], "not an mpkspec trace"),
        (["report", "absent.mpktrace"], "cannot read"),
        (["report", FIRST_DEMO, "--step", 99], "steps 1 to 6"),
        (["report", FIRST_DEMO, "--kind", "batch"], "only decode and wide"),
        (["report", FIRST_DEMO, "--kind", "wide", "--what-if", "sms=9"], "record it again"),
        (["report", FIRST_DEMO, "--html", "p", "--perfetto", "./p"], "the same file"),
        (["report", FIRST_DEMO, "--html", "absent/p.html"], "no folder"),
        (["graph", FIRST_DEMO, "-o", "g.pdf"], "must end in"),
        (["graph", FIRST_DEMO, "-o", "g.dot", "--layer", 16], "layers 0 to 15"),
        (["graph", FIRST_DEMO, "-o", "g.dot", "--set", "a=1"], "this is a trace"),
        (["simulate", "smollm2-135m", "-o", "t", "--gpu", "h10"], "`h100`"),
        (["view"], "a trace, a spec, or --demo"),
        (["view", "--demo"], "needs a terminal"),
        (["run", "smollm2-135m", "--view"], "needs a terminal"),
    ],
)
def test_refusals(cli, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    status, output, errors = cli(*arguments)
    assert (status, output) == (2, "") and words in errors


def test_run_opens_the_viewer_on_its_trace(cli, tiny_spec, monkeypatch):
    opened = []
    monkeypatch.setattr("mpkspec.cli.run.require_terminal", lambda: None)
    monkeypatch.setattr("mpkspec.cli.run.open_viewer", opened.append)
    assert cli("run", tiny_spec, "--device", "cpu", "--max-new-tokens", 3, "--view")[0] == 0
    assert [len(timeline.steps) for timeline in opened[0].timelines] == [2, 1]
