import sys
from pathlib import Path

import pytest

from mpkspec.device.cuda.driver import Device, NoGpuError


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(scope="package", autouse=True)
def device():
    """Also keeps the context alive from one test to the next."""
    try:
        opened = Device()
    except NoGpuError as error:
        pytest.skip(f"no usable GPU: {error}")
    yield opened
    opened.close()


@pytest.fixture(autouse=True)
def _return_torch_memory():
    yield
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
