"""What a server does to a GPU before its first request, on a stand-in for one."""

import pytest

import mpkspec
from mpkspec.engine.warm_up import warm_up

FREE_BYTES, SPARE_BYTES = 700_000_000, 300_000_000


def test_no_request_then_compiles_or_allocates(card, tiny_spec, monkeypatch):
    monkeypatch.setattr(card, "free_bytes", lambda: FREE_BYTES)
    with mpkspec.load(tiny_spec, device="cuda", max_context=20_000) as model:
        engine = model._engine
        assert warm_up(engine, model.max_context) == model.max_context
        assert engine.backend.kernels.keys() == engine.backend.buckets.keys()
        cache_bytes = engine.scheduler.pool.size * engine.backend.page_bytes
        assert cache_bytes == pytest.approx(0.9 * (FREE_BYTES - SPARE_BYTES), rel=1e-3)
        owned = set(card.owned)
        model.generate([[2] * 19_000, [3] * 30], 3, presence_penalty=1, logprobs=2)
        assert set(card.owned) == owned
