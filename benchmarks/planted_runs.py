"""Records the runs of benchmarks/planted.py, and the demo."""

import time
import traceback
from contextlib import contextmanager, nullcontext
from dataclasses import fields, replace

import numpy as np

from benchmarks import kernels
from benchmarks.planted import LEDGERS, PROBLEMS
from benchmarks.subject import LLAMA
from benchmarks.table import Table
from mpkspec.engine.request import Request
from mpkspec.tools.bench.batch import submitted
from mpkspec.tools.bench.requests import mixed_prompts
from mpkspec.tools.tune.card import idle_backend
from mpkspec.trace.file import save_trace
from mpkspec.trace.format import Steps, Trace

RUNS = tuple(dict.fromkeys([*LEDGERS, *(run for p in PROBLEMS for run in (p.healthy, p.planted))]))
DELAYED_TASK = 7  # among its op's

# The prompt's tokens and the new ones, of requests that arrive together. The last decodes alone.
DEMO_REQUESTS = ((1500, 3), (900, 5), (1800, 4), (300, 6), (700, 5), (240, 14))
DEMO_STEPS = {"decode": 5, "rows32": 2, "rows128": 1, "rows2048": 2}


class SlowGrammar:
    """It allows every token."""

    def __init__(self, vocabulary, seconds):
        self._mask, self._seconds = np.full(-(-vocabulary // 32), -1, np.int32), seconds

    def allowed(self):
        return self._mask

    def accept(self, token):
        if self._seconds:
            time.sleep(self._seconds)


def _requests(run):
    lowered = run.subject.lowered()
    prompts = mixed_prompts(lowered, run.prompt_lengths, run.requests)
    first, *others = (Request(np.array(prompt), run.new_tokens) for prompt in prompts)
    if run.mask_s is not None:
        first = replace(first, grammar=SlowGrammar(lowered.graph.vocabulary, run.mask_s))
    return [first, *others]


def _finish(engine, requests):
    with submitted(engine, requests) as sequences:
        engine.finish(sequences)


def _warm_up(engine, run):
    """Submitting the requests compiles their kernels, and allocates their pages."""
    with submitted(engine, _requests(run)) as sequences:
        engine.run_until(lambda: sequences[0].has_ended or len(sequences[0].times_s) > 2)


def thinned(trace, steps_of):
    """With times only for the first so many steps that have them, by bucket."""

    def thin(timeline):
        count = steps_of.get(timeline.kind.name, 0)
        arrays = {own.name: getattr(timeline.steps, own.name)[:count] for own in fields(Steps)}
        steps = Steps(**arrays)
        if not len(steps):
            return replace(timeline, steps=Steps(steps.position, steps.rows, steps.times))
        return replace(timeline, steps=replace(steps, experts=steps.experts[:, : steps.rows.max()]))

    return replace(trace, timelines=tuple(map(thin, trace.timelines)))


def _without_untimed_buckets(trace):
    """Their tasks would take half of the file. The first holds the manifest's ops."""
    first, *others = trace.timelines
    timelines = (first, *(timeline for timeline in others if len(timeline.steps)))
    kinds = tuple(timeline.kind for timeline in timelines)
    return Trace(trace.manifest.model_copy(update={"kinds": kinds}), timelines)


def _tuning(run):
    return run.subject.lowered().tuning.but(**dict(run.schedule))


@contextmanager
def _rescheduled(model, run):
    with idle_backend(model) as backend:
        own = [k.kernel for k in backend.kernels.values() if k.program.bucket.rows == 1]
        backend.reschedule(_tuning(run))
    try:
        yield
    finally:
        with idle_backend(model) as backend:
            backend.reschedule(run.subject.lowered().tuning, own)


def _record(rig, run):
    model, delayed, row = rig.model(run.subject), nullcontext(), {}
    engine = model._engine
    with _rescheduled(model, run) if run.schedule else nullcontext():
        _warm_up(engine, run)
        if run.delay:
            from tests.gpu import injector  # which imports torch, and most tables do without it

            op, layer, delay_ns = run.delay
            program = engine.backend.program(run.bucket)
            row["task"] = injector.task_of(program, op, layer, DELAYED_TASK)
            delayed = injector.delayed(engine, run.bucket, row["task"], delay_ns)
        with delayed, engine.tracing() as recorder:
            for _ in range(run.repeats):
                _finish(engine, _requests(run))
    steps_of = dict.fromkeys((run.bucket, *run.also_timed), run.timed_steps)
    trace = thinned(recorder.finish(), steps_of)
    trace = trace if run.also_timed else _without_untimed_buckets(trace)
    save_trace(trace, rig.folder / trace_name(run))
    return {"run": run.name, "trace": trace_name(run)} | row


def trace_name(run):
    return f"debugger-{run.name}.mpktrace"


def measure(rig, subject):
    failed = []
    for run in (run for run in RUNS if run.subject == subject):
        try:
            yield _record(rig, run)
        except Exception:  # the other runs may yet succeed
            traceback.print_exc()
            failed.append(run.name)
    if failed:
        raise RuntimeError(f"there is no trace of {', '.join(failed)}")


def sources(subject, gpu):
    for run in (run for run in RUNS if run.subject == subject):
        case = run.prompt_lengths[-1], run.new_tokens, run.requests
        yield from kernels.for_request(subject, gpu, *case)
        if run.schedule:
            yield from kernels.for_schedule(subject, gpu, _tuning(run))
        if run.delay:
            from tests.gpu import injector

            lowered = subject.lowered()
            bucket = next(own for own in lowered.buckets(gpu.sms) if own.name == run.bucket)
            yield injector.source_with_a_delay(lowered.program(bucket), gpu).listing.text


def record_demo(rig, subject):
    """Copy it to mpkspec/trace/demo.mpktrace to ship it."""
    engine, random = rig.model(subject)._engine, np.random.default_rng(0)
    vocabulary = subject.lowered().graph.vocabulary
    requests = [Request(random.integers(vocabulary, size=n), new) for n, new in DEMO_REQUESTS]
    _finish(engine, requests)
    with engine.tracing() as recorder:
        _finish(engine, requests)
    save_trace(thinned(recorder.finish(), DEMO_STEPS), path := rig.folder / "demo.mpktrace")
    yield {"trace": path.name}


PLANTED = Table("planted", tuple(dict.fromkeys(run.subject for run in RUNS)), measure, sources)
DEMO = Table("demo", (LLAMA,), record_demo)
