"""The format of tests/toy_format.py gives the same logits on a GPU as on the CPU."""

import pytest

import mpkspec
from mpkspec.ir.formats import FORMATS
from tests import reference
from tests.shapes import some_tokens
from tests.toy_format import TOY

# K of 200, 768 and 1163: under one tile, and over one with a partial slice. Gate and up share a
# pack, and GPT-2's matrices are stored transposed.
PARAMS = {
    "qwen3": "{hidden_size: 200, head_dim: 128, intermediate_size: 1163, vocab_size: 331, "
    "num_attention_heads: 6, num_key_value_heads: 2, num_hidden_layers: 2}",
    "gpt2": "{hidden_size: 192, num_attention_heads: 3, num_hidden_layers: 2, vocab_size: 331}",
}


@pytest.mark.parametrize("family", PARAMS)
def test_logits_match_those_of_the_cpu(spec_file, monkeypatch, family):
    monkeypatch.setitem(FORMATS, TOY.name, TOY)
    spec = spec_file(f"extends: {family}\nparams: {PARAMS[family]}\nquantize: {{format: toy}}\n")
    tokens = some_tokens(37, 331)
    with mpkspec.load(spec, "random", "cpu") as model:
        expected = model.logits(tokens)
    with mpkspec.load(spec, "random", "cuda") as model:
        packs = model._engine.backend.lowered.plan.weight_offsets
        assert sum(pack.format == TOY for pack in packs) >= 8
        for kind in ("decode", "rows16"):
            assert reference.error(model.logits(tokens, kind=kind), expected) <= 10 * 2**-9, kind
