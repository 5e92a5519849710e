"""The pool of KV pages on a GPU. A page holds PAGE_TOKENS tokens of every layer."""

import numpy as np

from mpkspec.ir.layout import PAGE_TOKENS, ceil_div
from mpkspec.runtime.driver import Device


class KvPages:
    """Grows to the longest request so far, so a large context limit costs nothing until used."""

    def __init__(self, device: Device, page_bytes: int) -> None:
        self.device, self.page_bytes = device, page_bytes
        self.count = self.address = self.table = 0

    def bytes_to_grow(self, tokens: int) -> int:
        return max(0, ceil_div(tokens, PAGE_TOKENS) - self.count) * self.page_bytes

    def reserve(self, tokens: int) -> None:
        """What the pages held is lost."""
        if (count := ceil_div(tokens, PAGE_TOKENS)) <= self.count:
            return
        if self.count:
            self.count = 0
            self.device.free(self.address)
            self.device.free(self.table)
        self.address = self.device.allocate(count * self.page_bytes)
        # Last page first: with the pool's own order, a kernel that skipped the table would pass.
        self.table = self.device.upload(np.arange(count, dtype=np.uint32)[::-1])
        self.count = count
