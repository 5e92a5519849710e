"""The tiers and shards of the GPU tests, and the one model that is loaded at a time."""

import gc
import sys
from collections import Counter
from pathlib import Path

import pytest

from mpkspec.device.cuda.driver import Device, NoGpuError

_ON_REQUEST = "extended", "soak"  # each is a mark and an option


def _model_of(item):
    """A test that names none goes with the rest of its file."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params.get("loaded", item.path.name)


def _shard_of_each_model(items, shards):
    """The models with most tests are dealt first, each to the shard that has fewest."""
    sizes, shard_of = [0] * shards, {}
    for model, tests in Counter(map(_model_of, items)).most_common():
        shard_of[model] = sizes.index(min(sizes))
        sizes[shard_of[model]] += tests
    return shard_of


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Marks come before `-m` and `-k` choose tests, and shards after, so that they stay even."""
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.gpu)
    yield
    others, own, dropped = [], [], []
    for item in items:
        is_left_out = any(
            item.get_closest_marker(t) and not config.getoption(t) for t in _ON_REQUEST
        )
        (dropped if is_left_out else own if item.get_closest_marker("gpu") else others).append(item)
    shard, shards = config.getoption("shard")
    shard_of = _shard_of_each_model(own, shards)
    dropped += [item for item in own if shard_of[_model_of(item)] != shard - 1]
    order = list(dict.fromkeys(map(_model_of, own)))
    own = [item for item in own if shard_of[_model_of(item)] == shard - 1]
    config.hook.pytest_deselected(items=dropped)
    items[:] = others + sorted(own, key=lambda item: order.index(_model_of(item)))


@pytest.fixture(scope="package", autouse=True)
def device():
    """Also keeps the context alive from one test to the next."""
    try:
        opened = Device()
    except NoGpuError as error:
        pytest.skip(f"no usable GPU: {error}")
    yield opened
    opened.close()


def _close(held):
    while held:
        held.popitem()[1].close()
        gc.collect()


@pytest.fixture(scope="package")
def _held(device):
    yield (held := {})
    _close(held)


@pytest.fixture(autouse=True)
def _return_torch_memory():
    yield
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


@pytest.fixture
def loaded(request, device, _held, tmp_path_factory):
    """The model that `on` names. The next test has it too, unless this one fails."""
    from tests.gpu.loaded import Loaded
    from tests.gpu.models import CASES

    name, case = request.param, CASES[request.param]
    if not case.share_gpu and device.gpu_count() < case.ranks:
        pytest.skip(f"needs {case.ranks} GPUs")
    if name not in _held:
        _close(_held)
        _held[name] = Loaded(case, tmp_path_factory.mktemp("model"), device.gpu)
    failures = request.session.testsfailed
    yield _held[name]
    if request.session.testsfailed > failures:
        _close(_held)


@pytest.fixture
def model(loaded):
    return loaded.model
