"""Five minutes of clients that come and go. It runs only with `--soak`."""

import pytest

from tests.server.padded import write_padded_tokenizer
from tests.server.process import serving
from tests.server.soak import soak

SECONDS, VOCABULARY = 300, 151_936


@pytest.mark.alone
@pytest.mark.soak
def test_a_server_loses_nothing_to_clients_that_come_and_go(device, tmp_path):
    """The cache is too small for all that run, so pages are evicted and sequences preempted."""
    write_padded_tokenizer(tmp_path, VOCABULARY)
    flags = "--weights", "random", "--tokenizer", tmp_path, "--device", "cuda", "--cache-gb", 6
    with serving("qwen3-8b", *flags) as server:
        counts = soak(server, SECONDS, 1500, 200, device_bytes=lambda: -device.free_bytes())
    print(counts)
    assert counts["cached_tokens"]
