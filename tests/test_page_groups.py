"""Layers' states are packed into pages of one size."""

import random
from itertools import pairwise

import pytest

from mpkspec.ir.state import KvCache
from mpkspec.lower.pipeline import lower
from mpkspec.lower.schedule.page_groups import place_states
from tests.shapes import REAL, write_spec


def filled_share(places, windows, page_bytes):
    """Of the pages of the window whose pages are emptiest. Asserts that no states overlap."""
    for number, window in enumerate(windows):
        own = [state for state, place in places.items() if place.page_group == number]
        spans = sorted((places[s].offset_bytes, places[s].offset_bytes + s.page_bytes) for s in own)
        assert {state.window for state in own} == {window}
        assert spans[0][0] >= 0 and spans[-1][1] <= page_bytes
        assert all(before[1] <= after[0] for before, after in pairwise(spans))
    assert {place.page_group for place in places.values()} == set(range(len(windows)))
    return min(
        sum(s.page_bytes for s in places if s.window == window) / windows.count(window) / page_bytes
        for window in windows
    )


@pytest.mark.parametrize("are_alike", [True, False])
def test_random_layers_never_overlap_and_like_ones_waste_little(are_alike):
    draw = random.Random(0)
    for _ in range(200):
        shares = [draw.random() for _ in range(3)]
        windows = draw.choices([None, 9, 1024], shares, k=draw.randint(1, 62))
        shapes = [(draw.randint(1, 8), *[draw.choice([18, 64, 256])] * 2) for _ in windows]
        states = [KvCache("kv", w, *shapes[0 if are_alike else n]) for n, w in enumerate(windows)]
        placed = place_states(states + states[:1])
        assert placed[0].keys() == set(states)
        assert filled_share(*placed) >= 0.85 or not are_alike


@pytest.mark.parametrize("name", ["Qwen3-4B", "Gemma-2-2B", "Gemma-3-4B", "gpt-oss-20b-bf16"])
def test_published_models_have_few_groups_that_waste_little(tmp_path, name):
    plan = lower(write_spec(tmp_path, *REAL[name])).plan
    assert filled_share(plan.state_places, plan.page_windows, plan.page_bytes) >= 0.85
    assert len(plan.page_windows) <= (7 if name == "Gemma-3-4B" else len(set(plan.page_windows)))


def test_a_model_without_attention_has_no_pages():
    assert place_states([]) == ({}, (), 0)
