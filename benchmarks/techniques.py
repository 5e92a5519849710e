"""What each technique is worth: a token's time with it alone changed, on one loaded model."""

from benchmarks import kernels
from benchmarks.subject import DENSE, EXPERTS
from benchmarks.table import Table
from mpkspec.ir.bucket import DECODE
from mpkspec.tools.tune.candidates import PACING
from mpkspec.tools.tune.card import idle_backend


def changes(lowered, sms):
    """By technique: whether the defaults have it, and the change that turns it the other way."""
    tuning, decode = lowered.tuning, next(b for b in lowered.buckets(sms) if b.name == DECODE)
    splits = any(op.name == "merge" for op in lowered.program(decode).plan.ops)
    holds, prefetches = tuning.register_tiles > 0, tuning.prefetch_tiles > 0
    return {
        "polling": (True, {"handoff": "counters"}),
        "split attention": (splits, {"attention_parts": 1 if splits else 4}),
        "register tiles": (holds, {"register_tiles": 0 if holds else 6}),
        "prefetch": (prefetches, {"prefetch_tiles": 0 if prefetches else 16}),
        "pacing": (True, {"tiles_in_flight": tuning.ring_tiles}),
        "deep ring": (True, {"ring_tiles": 3}),
    }


def _needs_no_kernel(change):
    return change.keys() <= set(PACING)


def sources(subject, gpu):
    yield from kernels.for_request(subject, gpu)
    for _, change in changes(lowered := subject.lowered(), gpu.sms).values():
        if not _needs_no_kernel(change):
            yield from kernels.for_schedule(subject, gpu, lowered.tuning.but(**change))


def measure(rig, subject):
    lowered, model = subject.lowered(), rig.model(subject)
    usual = rig.time_alone(subject)
    with idle_backend(model) as backend:
        own = [k.kernel for k in backend.kernels.values() if k.program.bucket.rows == 1]
    for technique, (is_on, change) in changes(lowered, rig.device.gpu.sms).items():
        with idle_backend(model) as backend:
            built = own if _needs_no_kernel(change) else ()
            backend.reschedule(lowered.tuning.but(**change), built)
        timed = rig.time_alone(subject)
        yield {
            "technique": technique,
            "on_by_default": is_on,
            "change": change,
            "runs": len(timed.runs_ms),
            "ms": timed.ms_per_step,
            "runs_ms": timed.runs_ms,
            "defaults_ms": usual.ms_per_step,
            "defaults_runs_ms": usual.runs_ms,
        }
    with idle_backend(model) as backend:  # after a failure, the model is unloaded instead
        backend.reschedule(lowered.tuning, own)


WORTH = Table("worth", (*DENSE, EXPERTS), measure, sources)
