import pytest

from tests.server.scripted import scripted


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted(tmp_path_factory.mktemp("tiny")) as running:
        yield running


@pytest.fixture
def client(server):
    with server.client() as opened:
        yield opened
    server.scripts.clear()
