from pathlib import Path

import pytest

from mpkspec.trace.file import load_trace

# Recorded on an H100, with the signal of `down_proj`, layer 2, block 40 dropped.
HANG = Path(__file__).with_name("hang.mpktrace")
# llama-3.2-1b on an H100, in version 1: the demo of the first release.
FIRST_DEMO = Path(__file__).with_name("llama-v1.mpktrace")
# The same model and card, with two of the problems of benchmarks/planted.py.
ONE_IN_FLIGHT = Path(__file__).with_name("one-in-flight.mpktrace")
SLOW_WORKER = Path(__file__).with_name("slow-worker.mpktrace")
# Another of those problems, in qwen3-30b-a3b. By chance, one task was also 3 µs slow.
LATE_ROUTER = Path(__file__).with_name("late-router.mpktrace")

HOSTILE = """\
model:
  - x: {op: embed, in: tokens, weight: table, rows: 9, size: 4}  # [/red]
  - logits: {op: linear, in: x, weight: "[red]\\e[2J<B>", size: 9}
"""


@pytest.fixture(scope="session")
def demo():
    return load_trace(FIRST_DEMO)


@pytest.fixture
def hostile_spec(spec_file):
    return spec_file(HOSTILE, '\x1b[2J[red]<b>"\\N&.yaml')
