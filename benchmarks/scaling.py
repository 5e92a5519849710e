"""The simulator's decode step on 1 to 8 H100s. Nothing here is measured, and it needs no GPU."""

from benchmarks.subject import QWEN, Subject
from benchmarks.table import Stage, Table, no_kernels
from mpkspec.ir.layout import PAGE_TOKENS, ceil_div
from mpkspec.lower.pipeline import lower
from mpkspec.schema import limits
from mpkspec.schema.diagnostics import SpecError
from mpkspec.tools.what_if.question import DEFAULT_CONTEXT
from mpkspec.tools.what_if.simulate import simulate_spec
from mpkspec.trace.profile import load_profile
from mpkspec.trace.totals import Totals


def _divided(subject):
    """Lowered for each number of ranks that can divide it, from one up."""
    for ranks in range(1, limits.RANKS + 1):
        try:
            yield lower(subject.spec, dict(subject.overrides), ranks)
        except SpecError as error:
            if {diagnostic.code for diagnostic in error.diagnostics} != {"parallel"}:
                raise


def predict(subject, profile):
    """A shard that does not fit in a GPU is simulated as if it did."""
    for lowered in _divided(subject):
        totals, plan = Totals(simulate_spec(lowered, profile).timelines[0]), lowered.plan
        cache_bytes = ceil_div(DEFAULT_CONTEXT + 1, PAGE_TOKENS) * plan.page_bytes
        yield {
            "ranks": plan.ranks,
            "simulated_ms": totals.step_ns / 1e6,
            "floor_ms": totals.floor_ns / 1e6,
            "communication_ms": totals.communication_ns / 1e6,
            "weights_gb": plan.weight_bytes / 1e9,
            "fits": plan.weight_bytes + cache_bytes <= profile.memory_bytes,
        }


def measure(rig, subject):
    return predict(subject, load_profile("h100"))


SUBJECTS = Subject("llama-3.1-70b"), Subject("qwen3-32b"), QWEN
SCALING = Table("scaling", SUBJECTS, measure, no_kernels, stage=Stage.ALONE, needs_gpu=False)
