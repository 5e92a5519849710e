"""Fits the simulator's profile to some recorded runs, and holds it to the others. Needs no GPU.

  python -m benchmarks.simulator FOLDER PROFILE.json   fits a profile, and writes it there
  python -m benchmarks.simulator FOLDER                the shipped one's errors on the other runs

FOLDER is where `python -m benchmarks simulator` left its traces. Runs that are held out are
simulated from their specs, so they must have been recorded with today's kernels.
"""

import argparse
import json
import sys
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.fitting import calibrate
from benchmarks.recording import Load
from benchmarks.simulator_runs import FITTED, HELD_OUT, SIMULATOR
from mpkspec.ir.bucket import ROUNDS
from mpkspec.tools.what_if.simulate import simulate_spec
from mpkspec.tools.what_if.steps import Batch
from mpkspec.trace.file import load_trace
from mpkspec.trace.findings import findings
from mpkspec.trace.format import ENDED
from mpkspec.trace.profile import profile_for
from mpkspec.trace.simulator import Changes, simulate, simulate_step
from mpkspec.trace.step import Step
from mpkspec.trace.totals import Totals

MOST_ERROR, MOST_DELAY_ERROR = 0.10, 0.15
SUBJECTS = {subject.label: subject for subject in SIMULATOR.subjects}
_load_trace = lru_cache(maxsize=1)(load_trace)


class Prediction(NamedTuple):
    model: str
    step: str
    bucket: str
    measured_ms: float
    simulated_ms: float
    met: bool

    @property
    def error(self):
        return self.simulated_ms / self.measured_ms - 1


def measured_and_simulated(path):
    """The totals of a trace of one row, and of its own schedule simulated at its context."""
    totals = Totals(timeline := load_trace(path).timelines[0])
    steps = simulate(timeline, profile_for(timeline.manifest), round(totals.context), Changes())
    return totals, Totals(replace(timeline, steps=steps))


def runs_in(folder):
    return json.loads((folder / "runs.json").read_text())


def traced_step(folder, run):
    timelines = _load_trace(folder / run["trace"]).timelines
    timeline = next(own for own in timelines if own.kind.name == run["bucket"])
    return Step(timeline, timeline.steps.number.tolist().index(run["steps"][-1]))


def simulated_run(folder, run, profile):
    """From its spec, with the chunks and experts of the step that was measured."""
    subject, (number,) = SUBJECTS[run["subject"]], run["steps"]
    with np.load(folder / run["arrays"]) as arrays:
        chunks, experts = (
            arrays[f"{key}-{number}"].astype(np.int64) for key in ("chunks", "experts")
        )
    batches = [Batch(chunks, run["bucket"] in ROUNDS, experts)]
    what_if = f"sms={subject.sms}" if subject.sms else ""
    return simulate_spec(subject.lowered(), profile, what_if=what_if, batches=batches).timelines[0]


def _predict_step(folder, run, profile):
    ms = simulated_run(folder, run, profile).end_ns(0) / 1e6
    names = run["subject"], Load(**run["load"]).label, run["bucket"]
    return Prediction(*names, run["ms"], ms, abs(ms / run["ms"] - 1) <= MOST_ERROR)


def _predict_delay(folder, run, profile):
    """The first finding must also name the task."""
    step, task = traced_step(folder, run), run["task"]
    plain, delayed = (
        simulate_step(step.timeline, profile, step.index, Changes(delays_ns=own))[0, -1, ENDED]
        for own in ({}, {task: run["delay_ns"]})
    )
    real_ms, ms = run["ms"] - run["plain_ms"], (delayed - plain) / 1e6
    first = findings(Totals(step.timeline))[0]
    met = abs(ms / real_ms - 1) <= MOST_DELAY_ERROR and (first.kind, first.task) == (
        "slow task",
        task,
    )
    name = f"what {run['delay_ns'] // 1000} µs in `{step.timeline.op_of(task).name}` add"
    return Prediction(run["subject"], name, run["bucket"], real_ms, float(ms), bool(met))


def compare_rows(folder):
    """A Prediction for each run that was held out, and whether all met their targets."""
    runs = runs_in(folder)
    profile = profile_for(
        load_trace(folder / next(r["trace"] for r in runs if "trace" in r)).manifest
    )
    rows = [
        (_predict_delay if "task" in run else _predict_step)(folder, run, profile)
        for run in runs
        if not run["calibrates"]
    ]
    return rows, all(row.met for row in rows)


def missing_runs(folder):
    """For each subject, a line that counts those of its runs that the results lack."""
    found = Counter(run["subject"] for run in runs_in(folder) if "task" not in run)
    for label, subject in SUBJECTS.items():
        wanted = len(FITTED.get(subject, ()) + HELD_OUT.get(subject, ()))
        if found[label] < wanted:
            yield f"{label} lacks {wanted - found[label]} of its {wanted} runs"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("profile", type=Path, nargs="?")
    options = parser.parse_args()
    for line in missing_runs(options.folder):
        print(line, file=sys.stderr)
    if options.profile:
        fitted = [run for run in runs_in(options.folder) if run["calibrates"]]
        steps = [traced_step(options.folder, run) for run in fitted]
        profile = calibrate(steps, [run["ms"] * 1e6 for run in fitted])
        options.profile.write_text(profile.model_dump_json(indent=2) + "\n", "utf-8")
        return 0
    rows, met = compare_rows(options.folder)
    for row in rows:
        print(f"{row.error:+7.1%} {'' if row.met else 'MISS':4} {row.model}: {row.step}")
    print(f"{sum(row.met for row in rows)} of {len(rows)} met their targets")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
