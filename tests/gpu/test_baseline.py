"""A kernel for each op computes what the megakernel does."""

import json
import re

import numpy as np
import pytest

from mpkspec.device.cuda.baseline import one_kernel_per_op
from tests.gpu.loaded import memory_full_of
from tests.gpu.models import WITH_BASELINE, on

# The two are compiled apart, so may fuse a multiply and an add differently. Where that tips a
# rounding to bfloat16, a position's logits move by about this much of their size.
ROUNDING = 5e-3


def assert_alike(found, expected):
    (logits, experts), (usual_logits, usual_experts) = found, expected
    errors = np.linalg.norm(logits - usual_logits, axis=1) / np.linalg.norm(usual_logits, axis=1)
    print(f"{(errors == 0).sum()} of {len(errors)} positions are identical; worst {errors.max():g}")
    assert np.array_equal(experts, usual_experts) and errors.max() <= ROUNDING


@on(*WITH_BASELINE)
def test_the_tokens_and_logits_are_the_megakernels(loaded):
    model, engine, tokens = loaded.model, loaded.engine, loaded.tokens(70)

    def generated():
        """Of lengths that end at each step of a graph."""
        greedy = [model.generate(tokens[:1], n).token_ids for n in (1, 2, 3, 4, 5, 6, 70)]
        return [*greedy, model.generate(tokens[:9], 30, temperature=1.0, seed=1).token_ids]

    expected, usual = generated(), engine.teacher_force(np.array(tokens), "decode")
    with memory_full_of(engine, 0xFF), one_kernel_per_op(loaded.backend, 80) as launcher:
        assert_alike(engine.teacher_force(np.array(tokens), "decode"), usual)
        assert generated() == expected
        with model.stream(tokens[:1], 70) as stream:  # is cancelled with graphs still queued
            next(stream)
        launcher.tuning = launcher.tuning.but(tiles_in_flight=4, prefetch_tiles=8)
        assert generated() == expected
        assert launcher.graphs("decode").blocks_an_sm == 2
    assert generated() == expected


@on("dense")
def test_it_goes_on_to_split_attention(loaded):
    count = loaded.backend.long_from + 21
    tokens, expected = np.array(loaded.tokens(count)), loaded.model.generate([1], count).token_ids
    usual = loaded.engine.teacher_force(tokens, "long")
    with one_kernel_per_op(loaded.backend, count):
        assert_alike(loaded.engine.teacher_force(tokens, "long"), usual)
        assert loaded.model.generate([1], count).token_ids == expected


@pytest.mark.alone
@on("dense", quick=False)
def test_bench_gives_both(loaded, cli):
    spec = loaded.spec
    options = "--baseline", "--prompt-tokens", 9, "--new-tokens", 40
    baseline = json.loads(cli("bench", spec, *options, "--json")[1])["baseline"]
    assert baseline["ms_per_step"] == sorted(baseline["runs_ms"])[2] > 0
    # Each run times two layers with a merge and without, and keeps whichever was faster.
    shown = re.search(r"graph of (\d+) launches", cli("bench", spec, *options)[1])[1]
    assert {baseline["launches_per_step"], int(shown)} <= {2 * 5 + 3, 2 * 6 + 3}
