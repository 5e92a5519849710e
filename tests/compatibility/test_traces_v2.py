"""A trace of format version 2, and how the traces and profiles of version 1 are migrated.

Never regenerate or edit the files. The trace was recorded on the CPU, with a tiny Mixtral: three
prompts, and two more that joined them as they decoded.
"""

import hashlib
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from mpkspec.trace.file import load_trace, save_trace
from mpkspec.trace.profile import load_profile
from tests.compatibility.test_traces import ONE_RANK, TWO_RANKS

MIXED = Path(__file__).with_name("v2-mixed.mpktrace")
PROFILE = Path(__file__).with_name("v1-profile.json")


def arrays_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: np.load(archive.open(name)) for name in archive.namelist() if ".npy" in name}


def test_the_kept_trace_is_unchanged():
    assert hashlib.sha256(MIXED.read_bytes()).hexdigest().startswith("eae661008947e5d6")


@pytest.mark.parametrize("path", [MIXED, ONE_RANK, TWO_RANKS])
def test_saving_a_kept_trace_again_loses_nothing(path, tmp_path):
    save_trace(trace := load_trace(path), tmp_path / "t")
    saved = arrays_of(tmp_path / "t")
    assert all(np.array_equal(saved[name], array) for name, array in arrays_of(path).items())
    assert load_trace(tmp_path / "t").manifest == trace.manifest


def test_the_kept_trace_gives_its_report(cli):
    report = json.loads(cli("report", MIXED, "--kind", "prefill", "--step", 2, "--json")[1])
    held = {"prompts": 2, "prompt_rows": 8, "decoding": 2}
    assert (report["kind"], report["holds"]) == ("rows16", held)
    assert report["run"] == {"steps": 38, "mixed_steps": 1, "fullest_mixed_step": held}
    assert report["contents"][0]["gigaflops"] == pytest.approx(1.1918e-3, rel=1e-4)
    assert load_trace(MIXED).timelines[0].log.number.tolist() == [36, 37]


def test_version_1_gets_today_s_names_and_says_what_its_steps_held(cli):
    trace = load_trace(ONE_RANK)
    cores = {op.core for timeline in trace.timelines for op in timeline.manifest.ops}
    assert cores == {"matmul", "attention", "shortlist", "advance"}
    decode, prefill = (
        json.loads(cli("report", ONE_RANK, "--kind", kind, "--step", 1, "--json")[1])
        for kind in ("decode", "prefill")
    )
    rows = trace.timelines[1].steps.rows[0]
    assert decode["holds"] == {"prompts": 0, "prompt_rows": 0, "decoding": 1}
    assert prefill["holds"] == {"prompts": 1, "prompt_rows": rows, "decoding": 0}
    assert prefill["kind"] == "prefill" and prefill["floor_us"] and prefill["run"] is None


def test_a_profile_of_the_first_release_still_simulates(cli, tiny_spec, tmp_path):
    written = json.loads(PROFILE.read_text())["cores"]["product"]
    assert load_profile(str(PROFILE)).cores["matmul"].model_dump() == written
    assert cli("simulate", tiny_spec, "--gpu", PROFILE, "-o", tmp_path / "t")[0] == 0
    assert cli("report", tmp_path / "t", "--what-if", "plan=free")[0] == 0
