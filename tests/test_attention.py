"""Wide and two-part heads, a matmul for each head, chunks, and caches that layers share."""

import numpy as np
import pytest

from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.emit.kernel import build_kernels
from mpkspec.ir.cores.matmul import Matmul
from mpkspec.ir.cost import cached_token_bytes, floor_bytes
from mpkspec.ir.gpu import H100
from mpkspec.lower.pipeline import lower
from mpkspec.schema.diagnostics import SpecError
from tests import plain, reference
from tests.buckets import engine_of, in_every_bucket, program_of
from tests.shapes import WIDE_HEADS, some_tokens


@pytest.mark.parametrize(("ranks", "sms"), [(1, 41), (2, 3), (4, 1)])
def test_every_bucket_agrees_with_a_plain_evaluation(ranks, sms):
    lowered, tokens = lower(WIDE_HEADS, ranks=ranks), some_tokens(75, 211)
    expected = plain.Evaluation(lowered.used, RandomWeights(0), tokens).logits
    for name, logits in in_every_bucket(engine_of(lowered, sms), tokens, 9).items():
        assert reference.error(logits, expected[-len(logits) :]) < 1e-4, name


def test_what_is_the_same_is_cached_once():
    lowered = lower(WIDE_HEADS)
    assert cached_token_bytes(lowered.plan.graph.source) == {
        None: 2 * (576 + 2 * 2 * 512),
        27: 2 * 4 * (21 + 6 + 35),
        23: 2 * 4 * 2 * 64,
    }
    names = [op.name for op in program_of(lowered, "rows32", 5).plan.ops]
    assert (names.count("append"), names.count("attention")) == (4, 5)


def test_heads_of_published_sizes_are_held_without_padding():
    lowered = lower(WIDE_HEADS)
    packs = [op.core.pack for op in lowered.plan.ops if isinstance(op.core, Matmul)]
    held = sum(pack.bytes for pack in packs if pack.tensors[0].name == "up.weight")
    assert held == 2 * lowered.graph.tensors["up.weight"].elements
    looked_up = 210 * 72
    assert floor_bytes(lowered.plan.graph.source, 0) == 2 * (lowered.graph.parameters - looked_up)


def test_ranks_share_out_the_heads_and_each_keeps_the_latent():
    caches = list(lower(WIDE_HEADS, ranks=4).plan.state_places)
    assert [cache.heads for cache in caches] == [1, 1, 1, 1]
    with pytest.raises(SpecError, match="3 ranks cannot share 20 query heads"):
        lower(WIDE_HEADS, ranks=3)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("q: [q, turned]", "q: q", "`q` and `head_dim` do not have the same number of parts"),
        ("q: [q, turned]", "q: [q, turned, q]", "a head has one part or two, not 3"),
        ("k: [k, l]", "k: [k, p]", "the first part of `k` has 4 heads, but the second 12"),
        ("[512, 64], scale", "[512, 128], scale", "the first part of `q` has 20 heads"),
        ("value_dim: 35", "value_dim: 36", "`v` has 140 columns, which is not 4 heads of 36"),
        ("window: 27", "window: 27, chunk: 8", "a `window` or a `chunk`, but not both"),
        ("heads: 12, size: 10", "heads: 11, size: 10", "420 columns of `in` do not split into 11"),
        ("skip: [64, 0]", "skip: [63, 0]", "`up.weight` is [3820, 512] here, but [3840, 512]"),
    ],
)
def test_mistakes_are_named(tmp_path, right, wrong, message):
    (path := tmp_path / "wrong.yaml").write_text(WIDE_HEADS.read_text().replace(right, wrong))
    with pytest.raises(SpecError) as error:
        lower(path)
    assert message in str(error.value)


def test_a_chunk_sees_nothing_of_the_one_before(tmp_path):
    (path := tmp_path / "chunks.yaml").write_text(
        "model:\n  - x: {op: embed, in: tokens, weight: words, rows: 50, size: 50}\n"
        "  - logits: {op: attention, q: x * 9, k: x * 9, v: x, head_dim: 25, chunk: 6}\n"
    )
    engine, tokens = engine_of(lower(path), 2), some_tokens(15, 50)
    alone = engine.teacher_force(np.array(tokens[6:]), "rows32")[0]
    for logits in in_every_bucket(engine, tokens).values():
        np.testing.assert_allclose(logits[6:], alone, atol=1e-6)


def test_a_rope_of_wide_heads_compiles_as_an_op_of_its_own(tmp_path):
    """As where two layers read one key."""
    (path := tmp_path / "rope.yaml").write_text(
        "model:\n  - x: {op: embed, in: tokens, weight: words, rows: 512, size: 512}\n"
        "  - logits: {op: rope, in: x, head_dim: 512, frequencies: {rope_theta: 300}}\n"
    )
    (kernel,) = build_kernels([program_of(lower(path), "decode", H100.sms)], H100)
    assert kernel.cubin.spill_bytes == 0
