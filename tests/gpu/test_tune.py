"""Tuning on the card."""

import numpy as np
import pytest

from mpkspec.tools.tune import shortlist
from mpkspec.tools.tune.run import tune_model
from tests.gpu.models import on


@pytest.mark.alone
@on("dense", quick=False)
def test_it_times_other_kernels_and_leaves_the_model_as_it_was(loaded, monkeypatch):
    monkeypatch.setattr(shortlist, "_MOST_KERNELS", 4)
    tokens = loaded.tokens(20)
    with loaded.load_afresh() as untouched, loaded.load_afresh() as model:
        model.generate(tokens, 40)  # so that the cache has its full size
        owned = model._engine.backend.cuda.first._owned
        held, tuned = len(owned), tune_model(model, 20, 40)
        timed = [trial.tuning for trial in tuned.tried if trial.measured_ms]
        assert tuned.defaults in timed and any(tuning.long_from == 19 for tuning in timed)
        assert 0 < tuned.ms_per_step <= tuned.defaults_ms_per_step
        assert len(owned) == held
        assert np.array_equal(*(own.logits(tokens, kind="decode") for own in (model, untouched)))
