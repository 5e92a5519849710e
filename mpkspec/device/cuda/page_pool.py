"""The pool of KV pages of each rank. A page holds PAGE_TOKENS tokens of every layer."""

import numpy as np

from mpkspec.ir.layout import PAGE_TOKENS, ceil_div
from mpkspec.device.cuda.ranks import Ranks


class KvPages:
    """Grows to the longest request so far, so a large context limit costs nothing until used."""

    def __init__(self, cuda: Ranks, page_bytes: int) -> None:
        self.cuda, self.page_bytes = cuda, page_bytes
        self.count = self.address = self.table = 0

    def bytes_to_grow(self, tokens: int, kept_tokens: int) -> int:
        """Pages that are kept are copied, so for a moment both pools are there."""
        count = ceil_div(tokens, PAGE_TOKENS)
        return (
            0 if count <= self.count else (count - self.count * (not kept_tokens)) * self.page_bytes
        )

    def release(self) -> None:
        if self.count:
            self.count = 0
            self.cuda.free(self.address)
            self.cuda.free(self.table)

    def reserve(self, tokens: int, kept_tokens: int = 0) -> None:
        """What the pages held beyond the first `kept_tokens` may be lost."""
        if (count := ceil_div(tokens, PAGE_TOKENS)) <= self.count:
            return
        if not kept_tokens:
            self.release()
        # Last page first: with the pool's own order, a kernel that skipped the table would pass.
        address = self.cuda.allocate(count * self.page_bytes)
        if kept := ceil_div(kept_tokens, PAGE_TOKENS):
            target, source = (
                start + (pages - kept) * self.page_bytes
                for start, pages in ((address, count), (self.address, self.count))
            )
            self.cuda.copy(target, source, kept * self.page_bytes)
        self.release()
        self.table = self.cuda.upload(np.arange(count, dtype=np.uint32)[::-1])
        self.address, self.count = address, count
