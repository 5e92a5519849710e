"""The CPU time from a spec to a verified decode step, at two depths a factor of ten apart."""

import time

from benchmarks.subject import EXPERTS, QWEN
from benchmarks.table import Stage, Table, no_kernels
from mpkspec.ir.gpu import H100
from mpkspec.lower.pipeline import lower

LAYERS, MOST_RATIO = (20, 200), 13


def lowering_seconds(spec, layers):
    began = time.process_time()
    lowered = lower(spec, {"num_hidden_layers": layers})
    lowered.program(lowered.buckets(H100.sms)[0])
    return time.process_time() - began


def measure(rig, subject):
    cpu_s = [min(lowering_seconds(subject.spec, layers) for _ in range(2)) for layers in LAYERS]
    ratio = cpu_s[1] / cpu_s[0]
    yield {"layers": LAYERS, "cpu_s": cpu_s, "ratio": ratio, "met": ratio < MOST_RATIO}


LOWERING = Table(
    "lowering", (QWEN, EXPERTS), measure, no_kernels, stage=Stage.ALONE, needs_gpu=False
)
