"""The benchmark that plants problems: what it records, and how it judges the findings."""

import shutil
from contextlib import closing
from dataclasses import replace

import pytest

from benchmarks import planted_runs
from benchmarks.planted import Run
from benchmarks.planted_verdicts import Verdicts
from benchmarks.results import Results, entry
from benchmarks.rig import Rig
from benchmarks.subject import LLAMA, Subject
from mpkspec.tools.subjects import DEMO
from mpkspec.trace.file import load_trace
from tests.debugger.conftest import ONE_IN_FLIGHT

SIZES = {"num_hidden_layers": 1, "vocab_size": 64, "hidden_size": 256, "intermediate_size": 256}
TINY = Subject("llama-3.2-1b", tuple(SIZES.items()))


def test_a_run_keeps_its_own_schedule_and_outlives_one_that_fails(card, monkeypatch, tmp_path):
    monkeypatch.setattr("mpkspec.device.cuda.support.Support.bandwidth", lambda *arguments: 3e12)
    usual = Run("usual", TINY, prompt_lengths=range(8, 9), timed_steps=2)
    paced = replace(usual, name="paced", schedule=(("tiles_in_flight", 1),))
    broken = replace(usual, name="broken", schedule=(("ring_tiles", 99),))
    monkeypatch.setattr(planted_runs, "RUNS", (broken, paced, usual))
    rows = []
    with closing(Rig(tmp_path)) as rig, pytest.raises(RuntimeError, match=r"no trace of broken$"):
        rows.extend(planted_runs.measure(rig, TINY))
    (first,), (second,) = (load_trace(tmp_path / row["trace"]).timelines for row in rows)
    assert len(first.steps) == 2 and len(first.log) == 4
    assert first.kind.tiles_in_flight == first.kind.schedule["tiles_in_flight"] == 1
    assert second.kind.schedule == TINY.lowered().tuning.model_dump()


@pytest.mark.parametrize(("planted", "verdict"), [(ONE_IN_FLIGHT, "yes"), (DEMO, "**no**")])
def test_a_first_finding_is_held_to_what_was_planted(tmp_path, planted, verdict):
    traces = {"llama": DEMO, "one-in-flight": planted}
    for name, path in traces.items():
        shutil.copy(path, tmp_path / name)
    rows, results = [{"run": name, "trace": name} for name in traces], Results(tmp_path)
    results.save(planted_runs.PLANTED, LLAMA, entry(rows, False, 1.0, None))
    verdicts = Verdicts(results)
    _, row = verdicts.problems()
    assert verdict in row and bool(verdicts.misses) == (verdict != "yes")
