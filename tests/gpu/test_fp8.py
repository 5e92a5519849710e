"""FP8 weights on a GPU: the packed bytes, and a checkpoint that is stored in FP8."""

import pytest
import torch

import mpkspec
from mpkspec.device.cuda.support import Support
from mpkspec.errors import InputError
from mpkspec.ir.formats import FP8
from mpkspec.lower.pipeline import lower
from tests import fp8, reference
from tests.gpu import gate, workloads
from tests.gpu.models import on
from tests.gpu.references import TransformersReference


@pytest.mark.quick
@pytest.mark.parametrize("source", fp8.SOURCES)
@pytest.mark.parametrize("chunk", [10_000, 1 << 24])
def test_packed_bytes(device, spec_file, tmp_path, monkeypatch, source, chunk):
    monkeypatch.setattr("mpkspec.checkpoint.weights.CHUNK_ELEMENTS", chunk)
    device.activate()
    lowered = lower(spec_file(fp8.VIEWS))
    fp8.assert_loads(Support(device), lowered.plan, fp8.weights_for(lowered, tmp_path, source))


@pytest.mark.parametrize(("number", "words"), fp8.UNFIT)
def test_weights_that_cannot_be_quantised(device, spec_file, number, words):
    device.activate()
    with pytest.raises(InputError, match=words):
        Support(device).load_weights(lower(spec_file(fp8.VIEWS)).plan, fp8.Spoilt(number))


@pytest.mark.parametrize("scales_dtype", [torch.bfloat16, torch.float32], ids=str)
@on("fp8", quick=False)
def test_a_checkpoint_that_is_stored_in_fp8(loaded, tmp_path, scales_dtype):
    reference.initialise(loaded.case.extends, loaded.case.params).save_pretrained(
        tmp_path / "plain"
    )
    coded, dequantised = fp8.convert(tmp_path / "plain", tmp_path, scales_dtype)
    against = TransformersReference.of_checkpoint(dequantised)
    with mpkspec.load(coded, device="cuda") as model:
        assert any(pack.format is FP8 for pack in model._lowered.plan.weight_offsets)
        for bucket in (model._engine.backend.buckets[name] for name in ("decode", "rows128")):
            workload = workloads.teacher_forced(loaded.tokens(139), bucket)
            assert gate.ratio(model._engine, against, workload) <= gate.GATE
