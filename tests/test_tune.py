"""The `schedule:` section, the search for the best one, and saving it."""

import codecs
import json
import re
from pathlib import Path

import numpy as np
import pytest

import mpkspec
from mpkspec.checkpoint.as_spec import resolve_spec
from mpkspec.errors import InputError, RunError
from mpkspec.files import shipped
from mpkspec.ir.gpu import H100
from mpkspec.lower.pipeline import lower
from mpkspec.schema.tuning import Tuning
from mpkspec.tools.tune import run
from mpkspec.tools.tune.candidates import Case, Space
from mpkspec.tools.tune.save import choose_destination, section_lines
from mpkspec.tools.tune.search import Search, Tuned
from mpkspec.tools.tune.shortlist import shortlist
from mpkspec.trace.file import load_trace
from mpkspec.trace.profile import load_profile
from tests.shapes import AWKWARD, some_tokens

FAMILY, PARAMS = AWKWARD["tiny"]
TINY = f"extends: {FAMILY}\nparams: {json.dumps(PARAMS)}\n"
DEFAULTS = Tuning()
LIGHT = DEFAULTS.but(tiles_in_flight=2, prefetch_tiles=0)  # the defaults of a light model
OTHER = Tuning(
    handoff="counters",
    ring_tiles=5,
    register_tiles=1,
    tiles_in_flight=5,
    prefetch_tiles=3,
    prefetch_gap_cycles=77,
    attention_parts=2,
    long_from=9,
)
FOUND = Tuned("A card", 8, Case(), False, OTHER, 1.0, DEFAULTS, 1.1, [])
SIMULATED = ("--device", "cpu", "--sms", 4)


def scheduled(tuning):
    return f"{TINY}schedule: {tuning.model_dump_json()}\n"


# ---- The section


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ("ring_tiles: 2", "greater than or equal to 3"),
        ("tiles_in_flight: 2.5", "must be a whole number, but is 2.5"),
        ("tiles_in_flight: many", 'must be a whole number, but is "many"'),
        ("prefetch_tiles: null", "must be a whole number, but is null"),
        ("prefetch_tiles: false", "not a switch"),
        ("handoff: flags", "'data' or 'counters'"),
        ("long_from: 0", "greater than or equal to 1"),
        ("ring_tile: 8", "did you mean `ring_tiles`?"),
    ],
)
def test_a_bad_entry_is_shown_at_its_line(cli, spec_file, entry, complaint):
    status, _, error = cli("check", spec_file(f"{TINY}schedule:\n  {entry}\n"))
    assert status == 2 and "spec.yaml:4:" in error and complaint in error


def test_keys_are_inherited_one_by_one(spec_file):
    spec_file(scheduled(OTHER), "parent.yaml")
    child = spec_file("extends: parent.yaml\nschedule: {ring_tiles: '7', long_from: null}")
    assert lower(child).spec.tuning == OTHER.but(ring_tiles=7, long_from=None)
    assert lower(spec_file("extends: parent.yaml\nschedule:\n  # none\n")).spec.tuning == OTHER


def test_null_takes_back_a_whole_inherited_section(cli, spec_file):
    spec_file(scheduled(OTHER), "tuned.yaml")
    spec_file("extends: tuned.yaml\nschedule: null", "plain.yaml")
    spec = spec_file("extends: plain.yaml\nschedule: {ring_tiles: 7}")
    facts = json.loads(cli("check", spec, "--resolved", "--json")[1])
    assert Tuning(**facts["schedule"]) == LIGHT.but(ring_tiles=7)


@pytest.mark.parametrize(("spec", "prefetch_tiles"), [("qwen3-0.6b", 0), ("qwen3-8b", 16)])
def test_a_light_shard_prefetches_if_its_whole_model_would(spec, prefetch_tiles):
    assert lower(spec, ranks=8).tuning == LIGHT.but(prefetch_tiles=prefetch_tiles)


@pytest.mark.parametrize(
    ("more", "overrides", "words"),
    [
        ("ring_tiles: 5", (), "write `ring_tiles` under `schedule`"),
        ("params: {ring_tiles: 5}", (), "write `ring_tiles` under `schedule`"),
        ("", ("--set", "ring_tiles=5"), "write `ring_tiles` under `schedule`"),
        ("", ("--set", "schedule.ring_tiles=5"), "`schedule` is a section"),
        ("", ("--set", "quantize=null"), "`quantize` is a section"),
    ],
)
def test_a_key_in_the_wrong_place_is_shown_the_right_one(cli, spec_file, more, overrides, words):
    status, _, error = cli("check", spec_file(f"extends: gpt2\n{more}"), *overrides)
    assert status == 2 and words in error


def test_schedules_that_decode_in_different_kinds_can_be_compared(cli, spec_file, tmp_path):
    specs = spec_file(TINY), spec_file(scheduled(OTHER), "tuned.yaml")
    trace = tmp_path / "one.mpktrace"
    for one, other in (specs, specs[::-1]):
        assert cli("simulate", one, "--sms", 8, "-o", trace)[0] == 0
        status, _, error = cli("report", trace, "--against", other)
        assert status == 0 and "decode" in error and "long" in error


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("handoff", ("data", "counters")),
        ("ring_tiles", (5, 6)),
        ("register_tiles", (0, 1)),
        ("attention_parts", (1, 2)),
        ("long_from", (200, 201)),
    ],
)
def test_each_choice_of_kernel_changes_what_runs(spec_file, name, values):
    space = Space(lower(spec_file(TINY)), H100, 8, Case())
    one, other = (space.identity(DEFAULTS.but(**{name: value})) for value in values)
    assert one != other


def test_the_section_reaches_the_launch(card, spec_file):
    with mpkspec.load(spec_file(scheduled(OTHER)), device="cuda") as model:
        model.generate([1], 12)
        assert model._engine.backend.kernels["decode"].steps_run == OTHER.long_from
    assert [name for name, _, _ in card.launches] == ["mpk_decode", "mpk_long"]
    _, source, launch = card.launches[0]
    assert "RING_SLOTS = 5;" in source and "POLLS = 0;" in source
    pacing = [launch[name] for name in ("tiles_in_flight", "prefetch_bytes", "prefetch_gap_cycles")]
    assert pacing == [5, 3 * 16384, 77]


@pytest.mark.parametrize("sms", [1, 5, 16])
def test_a_schedule_does_not_change_the_results(spec_file, sms):
    tokens = some_tokens(12, PARAMS["vocab_size"])

    def results(tuning):
        with mpkspec.load(spec_file(scheduled(tuning)), "random", "cpu", sms=sms) as model:
            return model.logits(tokens, kind="decode"), model.generate(tokens[:4], 10).token_ids

    (logits, ids), (usual_logits, usual_ids) = results(OTHER), results(DEFAULTS)
    np.testing.assert_allclose(logits, usual_logits, atol=1e-4 * np.abs(usual_logits).max())
    assert ids == usual_ids


def test_a_trace_of_a_tuned_spec_reopens(cli, spec_file, tmp_path):
    with mpkspec.load(spec_file(scheduled(OTHER)), "random", "cpu", sms=8) as model:
        model.generate([1, 2], 10, trace=(file := tmp_path / "run.mpktrace"))
    kinds = {kind.name: kind for kind in load_trace(file).manifest.kinds}
    assert (kinds["long"].ring_slots, kinds["long"].tiles_in_flight) == (5, 5)
    assert cli("report", file)[0] == 0


# ---- The search


class StandIn:
    most_prefetch_tiles = 12

    def __init__(self, step_ms, bench_ms=None):
        self.briefly, self.bench_ms, self.benched = step_ms, bench_ms or step_ms, []

    def as_bench_does(self, tuning):
        self.benched.append(tuning)
        return self.bench_ms(tuning)


def test_the_search_finds_the_kernel_and_its_pacing():
    def step_ms(t):
        pacing = abs(t.tiles_in_flight - 5) + abs(t.prefetch_gap_cycles - 600) / 300
        return 1 + 0.1 * (t.register_tiles != 1) + 0.02 * (pacing + abs(t.prefetch_tiles - 4) / 4)

    search = Search(timer := StandIn(step_ms), DEFAULTS)
    best = search.fastest([DEFAULTS, DEFAULTS.but(register_tiles=1), DEFAULTS.but(ring_tiles=4)])
    assert best == DEFAULTS.but(
        register_tiles=1, tiles_in_flight=5, prefetch_tiles=4, prefetch_gap_cycles=600
    )
    assert search.confirm([best]) == (best, 1, step_ms(DEFAULTS))
    assert timer.benched == [DEFAULTS, best] * 5


@pytest.mark.parametrize("runs_ms", [[0.997] * 5, [0.9, 0.95, 0.98, 1.0, 1.1], [1.2] * 5])
def test_the_defaults_stay_when_the_gain_is_noise(runs_ms):
    times = iter(runs_ms)
    timer = StandIn(lambda t: 1, lambda t: next(times) if t == OTHER else 1)
    assert Search(timer, DEFAULTS).confirm([OTHER]) == (DEFAULTS, 1, 1)


def test_a_schedule_that_fails_is_named_and_passed_over(caplog):
    def step_ms(tuning):
        if tuning.ring_tiles == OTHER.ring_tiles:
            raise RunError("it hung")
        return 1

    search = Search(StandIn(step_ms), DEFAULTS)
    assert search.confirm([search.fastest([DEFAULTS, OTHER]), OTHER])[0] == DEFAULTS
    assert re.search("skipping .*ring_tiles: 5.*it hung", caplog.text)


def test_the_short_list_keeps_the_defaults_the_present_section_and_both_kinds(spec_file):
    space = Space(lower(spec_file(scheduled(OTHER))), H100, 8, Case())
    candidates = shortlist(space, load_profile("h100")).candidates
    assert candidates[:2] == [LIGHT, OTHER]
    assert len(set(map(space.identity, candidates))) == len(candidates)
    others = [s.program.bucket.name for t in candidates[2:] for s in space.stretches(t)]
    assert set(others) == {"decode", "long"}


@pytest.mark.parametrize(
    ("name", "in_flight", "held"),
    [("qwen3-0.6b", 2, 6), ("llama-3.2-1b", 3, 0), ("qwen3-8b", 4, 0), ("qwen3-8b-fp8", 3, 0)],
)
def test_the_defaults_suit_the_model_and_give_way_to_its_section(spec_file, name, in_flight, held):
    usual = LIGHT if name == "qwen3-0.6b" else DEFAULTS
    assert lower(name).tuning == usual.but(tiles_in_flight=in_flight, register_tiles=held)
    tuning = lower(spec_file(f"extends: {name}\nschedule: {{register_tiles: 1}}")).tuning
    assert (tuning.tiles_in_flight, tuning.register_tiles) == (in_flight, 1)


def test_long_from_is_left_alone_beyond_the_case(spec_file):
    space = Space(lower(spec_file(scheduled(OTHER.but(long_from=5000)))), H100, 8, Case(20, 10))
    assert space.defaults == LIGHT.but(long_from=5000)
    assert [tuning.long_from for tuning in space.other_buckets(space.defaults)] == [19]
    assert [tuning.long_from for tuning in space.other_buckets(OTHER.but(long_from=25))] == [19, 30]


@pytest.mark.parametrize(("prompt_tokens", "new_tokens"), [(1, 2), (9, 5), (5, 40), (100, 20)])
def test_a_loaded_model_is_timed_and_left_as_it_was(
    card, spec_file, monkeypatch, prompt_tokens, new_tokens
):
    with mpkspec.load(spec_file(scheduled(OTHER)), device="cuda") as model:
        model.generate([1], prompt_tokens + new_tokens + 9)
        model.generate([1] * 70, 2)
        held, before = len(card.owned), card.launches[0]

        def nothing_more(program, gpu):
            pytest.fail("a kernel was left to compile in the midst of the timing")

        monkeypatch.setattr("mpkspec.device.cuda.backend.start_kernel", nothing_more)
        tuned = run.tune_model(model, prompt_tokens, new_tokens)
        assert {tuned.defaults, OTHER} <= {t.tuning for t in tuned.tried if t.measured_ms}
        assert not tuned.simulated and 0 < tuned.ms_per_step <= tuned.defaults_ms_per_step
        assert len({source for _, source, _ in card.launches}) > 4
        model.generate([1], 2)
        _, source, launch = card.launches[-1]
        assert (len(card.owned), source, launch["prefetch_gap_cycles"]) == (held, before[1], 77)


def test_the_command_on_a_card(cli, card, spec_file):
    status, out, _ = cli("tune", spec := spec_file(TINY), "--device", "cuda", "--json")
    result = json.loads(out)
    assert (status, result["simulated"], result["file"]) == (0, False, str(spec))
    assert lower(spec).spec.tuning == Tuning(**result["schedule"])
    assert "# Measured on a fake card (8 SMs) at 192 + 128 tokens" in spec.read_text()


def test_without_a_card_it_says_that_it_simulated(cli, spec_file):
    status, out, _ = cli("tune", spec := spec_file(TINY), *SIMULATED)
    assert status == 0 and "simulated, not measured" in out
    assert spec.read_text().startswith(f"{TINY}schedule:\n  # Simulated, not measured")


def test_a_simulation_does_not_replace_a_measurement(cli, spec_file):
    save(spec := spec_file(TINY))
    spec.write_bytes(measured := spec.read_bytes().replace(b"\n", b"\r\n"))
    status, out, error = cli("tune", spec, *SIMULATED)
    assert (status, out, spec.read_bytes()) == (2, "", measured) and "was measured" in error
    assert cli("tune", spec, *SIMULATED, "-o", spec.with_name("new.yaml"))[0] == 0


def test_a_failure_to_save_does_not_lose_the_result(cli, spec_file, monkeypatch):
    spec = spec_file(TINY)
    monkeypatch.setattr(run, "tune_spec", lambda *_: spec.unlink() or FOUND)
    status, out, _ = cli("tune", spec, "--json")
    assert status == 2 and Tuning(**json.loads(out)["schedule"]) == OTHER


def test_ctrl_c_leaves_the_files(cli, spec_file, monkeypatch, tmp_path):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "shortlist", interrupt)
    for more in ((), ("-o", tmp_path / "new.yaml")):
        assert cli("tune", spec := spec_file(TINY), *SIMULATED, *more)[0] == 130
        assert list(tmp_path.iterdir()) == [spec] and spec.read_text() == TINY


# ---- Saving


def save(reference, output=None, overrides=()):
    spec = lower(resolve_spec(str(reference)), overrides).spec
    (destination := choose_destination(str(reference), spec, output)).save(FOUND)
    return lower(destination.path).spec


@pytest.mark.parametrize(
    ("before", "old", "after"),
    [
        (TINY, "schedule:\n  ring_tiles: 4  # mine\n\n  long_from:", "\n\n# é\nversion: 1\n"),
        ("# top\n---\n", "schedule: {ring_tiles: 4,\n  long_from: 8\n  }  # flow", f"\n{TINY}"),
        ("", '"schedule":', f"\n# schedule: no\n{TINY}"),
        (TINY, "schedule:\n  handoff: >-\n    data", "\n\nversion: 1"),
        (TINY, "schedule: {}", ""),
        (f"{TINY}# end\n", "", ""),
        (TINY.rstrip(), "", ""),
        (TINY, "", "...\n# after\n"),
    ],
)
@pytest.mark.parametrize(
    ("encoding", "mark", "newline"),
    [("utf-8", "", "\n"), ("utf-8", "\ufeff", "\r\n"), ("utf-16-be", "\ufeff", "\r")],
)
def test_every_other_byte_stays(tmp_path, before, old, after, encoding, mark, newline):
    def encoded(text):
        return text.replace("\n", newline).encode(encoding)

    (path := tmp_path / "spec.yaml").write_bytes(encoded(mark + before + old + after))
    assert save(path).tuning == OTHER
    data = path.read_bytes()
    header = " ".join(re.findall(r"[\r\n]  # ([^\r\n]*)", data.decode(encoding)))
    new = "\n".join(section_lines(OTHER, header))
    new = new if old else f"{new}\n" if before.endswith("\n") else f"\n{new}"
    assert data == encoded(mark + before + new + after)
    save(path)
    assert path.read_bytes() == data


def test_links_modes_and_indentation_stay(tmp_path):
    real, link = tmp_path / "real.yaml", tmp_path / "link.yaml"
    text = "".join(f"   {line}" for line in TINY.splitlines(keepends=True))
    real.write_bytes(codecs.BOM_UTF16_LE + text.encode("utf-16-le"))
    real.chmod(0o640)
    link.symlink_to(real)
    assert save(link, real).tuning == OTHER
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640
    assert real.read_text("utf-16").startswith(f"{text}   schedule:\n")


@pytest.mark.parametrize(
    "text",
    [json.dumps({"extends": FAMILY, "params": PARAMS}), f"{TINY}schedule: {{ring_tiles: &n 4}}"],
)
def test_a_file_that_cannot_be_edited_is_refused_before_the_search(cli, spec_file, text):
    status, out, error = cli("tune", spec := spec_file(text), *SIMULATED)
    assert (status, out, spec.read_text()) == (2, "", text)
    assert "-o FILE" in error and "simulated" not in error
    assert save(spec, spec.with_name("new.yaml")).tuning == OTHER


def test_an_edit_during_the_search_is_kept(spec_file):
    destination = choose_destination("", lower(spec := spec_file(TINY)).spec, None)
    spec.write_text(f"# later\n{TINY}")
    destination.save(FOUND)
    assert spec.read_text().startswith(f"# later\n{TINY}schedule:")


def test_a_new_spec_extends_the_original_and_carries_overrides(spec_file, tmp_path):
    spec, output = spec_file(TINY, "my spec.yaml"), tmp_path / "out" / "fast.yaml"
    output.parent.mkdir()
    overrides = ["num_hidden_layers=1", "rope_parameters.rope_theta=5e5", "rms_norm_eps=1e-7"]
    for _ in range(2):  # its own output may be tuned again
        saved = save(spec, output, overrides)
    assert saved.values == lower(spec, overrides).spec.values and saved.tuning == OTHER
    assert 'extends: "../my spec.yaml"' in output.read_text() and spec.read_text() == TINY


@pytest.mark.parametrize("content", [b"notes: mine\n", b"", b"\xff\x00", TINY.encode()])
def test_an_unrelated_file_is_never_overwritten(spec_file, tmp_path, content):
    (output := tmp_path / "other.yaml").write_bytes(content)
    with pytest.raises(InputError, match="not a tuned copy"):
        save(spec_file(TINY), output)
    assert output.read_bytes() == content


@pytest.mark.parametrize("reference", ["smollm2-135m", shipped("specs") / "smollm2-135m.yaml"])
def test_a_shipped_spec_gets_a_new_file(tmp_path, monkeypatch, reference):
    monkeypatch.chdir(tmp_path)
    assert save(reference, None, ["num_hidden_layers=1"]).tuning == OTHER
    assert "extends: smollm2-135m\n" in Path("smollm2-135m-tuned.yaml").read_text()


def test_a_checkpoint_folder_is_imported_and_not_written_to(tmp_path, monkeypatch):
    (folder := tmp_path / "toy").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": FAMILY, **PARAMS}))
    monkeypatch.chdir(folder)
    with pytest.raises(InputError, match="`-o`"):
        save(".")
    monkeypatch.chdir(tmp_path)
    saved = save("toy", None, ["num_hidden_layers=1"])
    assert (saved.name, saved.checkpoint.resolve()) == ("toy-tuned", folder)
    assert (saved.values["num_hidden_layers"], saved.values["hidden_size"]) == (1, 48)
    assert list(folder.iterdir()) == [folder / "config.json"]
