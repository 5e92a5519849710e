"""The trace file holds a whole run, and says so when it does not."""

import io
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

import mpkspec
from mpkspec import InputError
from mpkspec.trace.file import load_trace
from mpkspec.trace.format import ENDED, READY, Part


@pytest.fixture
def path(tiny_spec, tmp_path):
    with mpkspec.load(tiny_spec, device="cpu", sms=3, overrides=["rms_norm_eps=1e-5"]) as model:
        untraced = model.generate([1, 2, 3], 4)
        assert model.generate([1, 2, 3], 4, trace=tmp_path / "t").token_ids == untraced.token_ids
    return tmp_path / "t"


def rewrite(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    members[name] = change(members[name])
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in members.items():
            archive.writestr(member, data)


def npy(array):
    np.save(stream := io.BytesIO(), array, allow_pickle=True)
    return stream.getvalue()


def changed(change):
    return lambda data: npy(change(np.load(io.BytesIO(data))))


def test_a_trace_stands_alone(path, tiny_spec):
    text = tiny_spec.read_text()
    tiny_spec.unlink()
    trace = load_trace(path)
    manifest, (decode, prefill) = trace.manifest, trace.timelines
    assert (manifest.version, manifest.measured_on, manifest.overrides) == (
        2,
        "cpu",
        ("rms_norm_eps=1e-5",),
    )
    assert manifest.sources[0].text == text and manifest.sources[1].name == "llama.yaml"
    assert (prefill.kind.name, prefill.steps.position.tolist(), prefill.steps.rows.tolist()) == (
        "rows32",
        [0],
        [3],
    )
    assert (decode.kind.name, decode.steps.position.tolist()) == ("decode", [3, 4, 5])
    place = next(op.place for op in manifest.ops if op.name == "down_proj")
    assert "down_proj" in manifest.sources[place.source].text.split("\n")[place.line - 1]
    assert "mpk_decode" in decode.kind.cuda and place in decode.kind.line_map.values()
    for times in decode.steps.times:
        for task, event in enumerate(decode.events.wait):
            assert (
                not event
                or times[task, READY] >= times[decode.events.producers(event), ENDED].max()
            )


def test_the_docs_name_every_key_and_array(path):
    page = (Path(__file__).parent.parent / "docs" / "trace-format.md").read_text("utf-8")
    keys = {key for part in Part.__subclasses__() for key in part.model_fields}
    with zipfile.ZipFile(path) as archive:
        arrays = {Path(name).stem for name in archive.namelist() if name.endswith(".npy")}
    assert not (keys | arrays) - set(re.findall(r"`([\w.]+)`", page))


def test_only_the_latest_steps_are_kept(tiny, tmp_path, monkeypatch):
    tiny.generate([1], 1, trace=tmp_path / "t")
    (one,) = load_trace(tmp_path / "t").timelines
    monkeypatch.setattr("mpkspec.trace.record._MOST_RECORDS", 2 * len(one.tasks) + 1)
    monkeypatch.setattr("mpkspec.trace.record._MOST_LOGGED_STEPS", 5)
    tiny.generate([1], 9, trace=tmp_path / "t")
    (timeline,) = load_trace(tmp_path / "t").timelines
    assert timeline.steps.position.tolist() == timeline.steps.number.tolist() == [7, 8]
    assert timeline.log.number.tolist() == [4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    ("member", "change", "words"),
    [
        (
            "manifest.json",
            lambda data: json.dumps(json.loads(data) | {"version": 3}),
            "format 3.*upgrade",
        ),
        ("manifest.json", lambda data: "{}", "not an mpkspec trace"),
        ("manifest.json", lambda data: json.dumps(json.loads(data) | {"ops": 1}), "damaged: ops"),
        ("0/tasks.op.npy", lambda data: npy(np.array([{}])), "not the array of int64"),
        ("0/tasks.op.npy", lambda data: data[:10] + b"{(" + data[12:], "bad header"),
        ("0/steps.times.npy", changed(lambda array: array[::-1]), "out of order"),
        ("0/tasks.queue.npy", changed(lambda array: array + 1), "miss a task"),
        ("0/events.wait.npy", changed(lambda array: array[::-1]), "a later one"),
        ("0/steps.times.npy", lambda data: npy(np.zeros((1, 1, 4), np.int64)), "do not match"),
        ("0/steps.number.npy", changed(lambda numbers: numbers + 1), "not in the log"),
        ("0/steps.flops.npy", changed(lambda flops: flops[:, 1:]), "does not match the tasks"),
        ("0/log.chunks.npy", changed(lambda chunks: chunks + 1), "differs from its chunks"),
        ("0/log.chunk_count.npy", changed(lambda counts: counts + 1), "has no chunks"),
        ("0/log.op_bytes.npy", changed(lambda sizes: -sizes), "out of range"),
        ("requests.event.npy", changed(lambda events: events + 7), "event is unknown"),
        ("requests.steps_before.npy", changed(np.flip), "events are out of order"),
    ],
)
def test_a_wrong_member(path, member, change, words):
    rewrite(path, member, change)
    with pytest.raises(InputError, match=words):
        load_trace(path)


def test_a_truncated_or_foreign_file(path):
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match="cut short"):
        load_trace(path)
    path.write_text('{"traceEvents": []}')
    with pytest.raises(InputError, match="not an mpkspec trace"):
        load_trace(path)
