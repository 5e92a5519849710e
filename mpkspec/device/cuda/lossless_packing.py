"""Fills packs in the lossless format, from blocks that have been packed in bfloat16."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from mpkspec.checkpoint.weights import chunks
from mpkspec.device.cuda.driver import Device
from mpkspec.ir.formats import BF16, LOSSLESS
from mpkspec.ir.layout import STRIP_K, Pack, ceil_div

# `Spills`, of cuda/formats/lossless.cuh.
SPILLS = np.dtype([("strips", np.uint64), ("count", np.uint32), ("capacity", np.uint32)])


@dataclass(frozen=True)
class Run:
    """Whole blocks of a pack."""

    first: int  # row of each pane
    last: int
    first_strip: int
    strips: int


def runs_of(pack: Pack) -> Iterator[Run]:
    share, block_strips = pack.block_columns, pack.padded_k // STRIP_K
    for first, last in chunks(pack.tensors[0], share):
        blocks = ceil_div(last - first, share)
        yield Run(first, last, first // share * block_strips, blocks * block_strips)


class Compressor:
    """The strips that spill have an allocation of their own, which lasts as long as the device."""

    def __init__(
        self, device: Device, run: Callable[..., None], base: int, packs: Iterable[Pack]
    ) -> None:
        """`run` launches a kernel by name, and the weights start at `base`."""
        self._device, self._run, self._base = device, run, base
        most = max((next(runs_of(p)).strips for p in packs if p.format is LOSSLESS), default=0)
        self._plain = device.allocate(most * BF16.slice_bytes)
        self._spills = np.zeros(1, SPILLS)

    def close(self) -> None:
        self._device.free(self._plain)

    def cleared(self, run: Run) -> int:
        """Where to pack it in bfloat16."""
        self._device.fill(self._plain, run.strips * BF16.slice_bytes, 0)
        return self._plain

    def _make_room(self, count: int) -> None:
        old, kept, _ = self._spills[0].item()
        capacity = count + count // 2
        strips = self._device.allocate(capacity * BF16.slice_bytes)
        if old:
            self._device.copy(strips, old, kept * BF16.slice_bytes)
            self._device.free(old)
        self._spills[0] = strips, kept, capacity
        self._device.write(self._base, self._spills)

    def compress(self, run: Run, address: int) -> None:
        """Into the copy of a pack that starts there, over zeros."""
        places = [address + run.first_strip * LOSSLESS.slice_bytes, self._plain, self._base]
        self._run("compress_strips", *np.array(places, np.uint64), np.uint32(run.strips))
        spills = self._device.read(self._base, np.empty(1, SPILLS))
        if spills["count"][0] > spills["capacity"][0]:
            self._make_room(int(spills["count"][0]))
            self.compress(run, address)
        else:
            self._spills = spills
