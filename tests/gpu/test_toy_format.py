"""The format of tests/toy_format.py gives the same logits on a GPU as on the CPU."""

import pytest

import mpkspec
from mpkspec.ir.formats import FORMATS
from tests import reference
from tests.gpu.models import on
from tests.toy_format import TOY


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    """Before the model loads."""
    monkeypatch.setitem(FORMATS, TOY.name, TOY)


@on("toy-qwen3", "toy-gpt2")
def test_logits_match_those_of_the_cpu(loaded):
    """K is 200, 768 and 1163: under one tile, and over one with a partial slice. Gate and up share
    a pack, and GPT-2's matrices are stored transposed."""
    tokens = loaded.tokens(37)
    with mpkspec.load(loaded.spec, "random", "cpu") as model:
        expected = model.logits(tokens)
    assert sum(pack.format == TOY for pack in loaded.lowered.plan.weight_offsets) >= 8
    for kind in loaded.case.buckets:
        assert reference.error(loaded.model.logits(tokens, kind=kind), expected) <= 10 * 2**-9, kind
