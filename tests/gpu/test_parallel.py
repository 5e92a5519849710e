"""What only several ranks can get wrong. Other files run their tests on ranks too."""

import numpy as np
import pytest

import mpkspec
from mpkspec.ir import expr
from mpkspec.ir.spread import spread
from tests.gpu.injector import losing, task_of
from tests.gpu.loaded import idle
from tests.gpu.models import on


@on("two-ranks", "four-ranks", "four-cards")
def test_every_rank_holds_the_same_bits(loaded):
    loaded.model.generate([7], 1)  # one step, in the first copy of the activations
    with idle(loaded.engine) as backend:
        plan, address = backend.program("decode").plan, backend.kernels["decode"].arguments
        memory = backend.cuda.read_all(address["activations"], [plan.activation_bytes], np.uint8)
    summed = [op.members[-1] for op in plan.ops if expr.received(*op.core.expressions)]
    assert summed
    for value in summed:
        buffer = plan.buffers[value]
        held = memory[:, buffer.offset_bytes :][:, : buffer.bytes // buffer.stride * value.size]
        assert (held != 0xFF).any() and (held == held[0]).all()


@pytest.mark.alone
@pytest.mark.parametrize(("bucket", "lost"), [("decode", "writing"), ("rows32", "signalling")])
@on("two-ranks", "two-cards")
def test_a_rank_that_fails_ends_them_all(loaded, cli, tmp_path, bucket, lost):
    model, program = loaded.model, loaded.backend.program(bucket)
    expected, task = model.generate([1, 2, 3], 5).token_ids, task_of(program, "o_proj", 0, 0)
    with (
        losing(loaded.engine, bucket, task, lost, rank=1, deadline_s=0.3),
        pytest.raises(mpkspec.RunError) as raised,
    ):
        model.generate([1, 2, 3], 5, trace=tmp_path / "t")

    whole = spread(program)
    of_both_ranks = whole.tasks.of_op(program.tasks.op[task])
    culprit = whole.describe((of_both_ranks.start + of_both_ranks.stop) // 2)
    assert "of rank 1" in culprit and f"ended without {lost}: {culprit}" in str(raised.value)
    assert culprit in cli("report", tmp_path / "t")[1]
    assert model.generate([1, 2, 3], 5).token_ids == expected


def test_too_few_gpus_are_refused(device):
    if (count := device.gpu_count()) >= 8:
        pytest.skip("this machine has enough")
    with pytest.raises(mpkspec.RunError, match=f"8 ranks need 8 GPUs, but CUDA sees {count}"):
        mpkspec.load("qwen3-0.6b", "random", "cuda", tensor_parallel=8)
