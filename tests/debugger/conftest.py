from pathlib import Path

import pytest

from mpkspec.tools.subjects import DEMO
from mpkspec.trace.file import load_trace

# Recorded on an H100, with the signal of `down_proj`, layer 2, block 40 dropped.
HANG = Path(__file__).with_name("hang.mpktrace")

HOSTILE = """\
model:
  - x: {op: embed, in: tokens, weight: table, rows: 9, size: 4}  # [/red]
  - logits: {op: linear, in: x, weight: "[red]\\e[2J<B>", size: 9}
"""


@pytest.fixture(scope="session")
def demo():
    return load_trace(DEMO)


@pytest.fixture
def hostile_spec(spec_file):
    return spec_file(HOSTILE, '\x1b[2J[red]<b>"\\N&.yaml')
