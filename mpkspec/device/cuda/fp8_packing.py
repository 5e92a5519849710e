"""Fills FP8 packs on the device, which also quantises the weights that are not stored so."""

from collections.abc import Callable, Iterable

import ml_dtypes
import numpy as np

from mpkspec.checkpoint.fp8 import as_on_device, check_scales
from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.checkpoint.weights import Weights, chunks
from mpkspec.device.cuda.driver import Device
from mpkspec.ir.layout import ALIGN_BYTES, Pack, ceil_div, round_up
from mpkspec.ir.values import Tensor, View
from mpkspec.schema.document import FP8_BLOCK

_NO_ROW = 0xFFFFFFFF  # as in cuda/support.cuh


def _blocks(rows: int, columns: int) -> int:
    return ceil_div(rows, FP8_BLOCK) * ceil_div(columns, FP8_BLOCK)


class Fp8Packer:
    """Scales belong to the stored tensor, so it works through that, and scatters to the view."""

    def __init__(self, device: Device, run: Callable[..., None], packs: Iterable[Pack]) -> None:
        """`run` launches a kernel of cuda/support.cuh by name."""
        self._device, self._run = device, run
        stored = {pane.stored[0] for pack in packs if pack.is_fp8 for pane in pack.tensors}
        shapes = [(next(chunks(tensor, FP8_BLOCK))[1], tensor.shape[1]) for tensor in stored]
        elements = max((rows * columns for rows, columns in shapes), default=0)
        blocks = max((_blocks(*shape) for shape in shapes), default=0)
        longest = max((max(tensor.shape) for tensor in stored), default=0)
        sizes_bytes = 4 * elements, elements, 4 * blocks, 4 * blocks, 4 * longest
        *starts, total = np.cumsum([0, *(round_up(size, ALIGN_BYTES) for size in sizes_bytes)])
        self._staging = device.allocate(int(total))
        addresses = (self._staging + int(start) for start in starts)
        self._plain, self._codes, self._maxima, self._scales, self._table = addresses

    def close(self) -> None:
        self._device.free(self._staging)

    def _launch(self, name: str, addresses: list[int], numbers: list[int], *more: object) -> None:
        self._run(name, *np.array(addresses, np.uint64), *np.array(numbers, np.uint32), *more)

    def _encode(self, rows: int, columns: int, is_float32: bool) -> None:
        shape = [rows, columns, is_float32]
        self._device.fill(self._maxima, 4 * _blocks(rows, columns), 0)
        self._launch("find_maxima", [self._maxima, self._plain], shape)
        self._launch("encode_rows", [self._codes, self._scales, self._maxima, self._plain], shape)

    def _stage(self, weights: Weights, stored: Tensor, first: int, last: int) -> None:
        """Leaves the codes and the scales of these rows on the device."""
        device, rows, columns = self._device, last - first, stored.shape[1]
        if isinstance(weights, RandomWeights):
            numbers = [first, rows, 0, columns, False, weights.key(stored)]
            self._launch("random_rows", [self._plain, 0], numbers, weights.step(stored))
            self._encode(rows, columns, is_float32=False)
        elif coded := weights.stored_codes(stored, first, last):
            device.write(self._codes, coded.codes)
            device.write(self._scales, as_on_device(coded.scales))
        else:
            plain = weights.rows(stored, first, last)
            is_float32 = plain.dtype != ml_dtypes.bfloat16
            device.write(self._plain, plain.astype(np.float32, copy=False) if is_float32 else plain)
            self._encode(rows, columns, is_float32)
            scales = np.empty(_blocks(rows, columns), np.float32)
            check_scales(stored.name, device.read(self._scales, scales))

    def load(self, panes: tuple[Tensor, ...], address: int, weights: Weights) -> None:
        """One copy of a pack, over zeros."""
        for pane, tensor in enumerate(panes):
            (stored,), table, transposed, first_k = tensor.stored, 0, False, 0
            wanted = list(chunks(stored, FP8_BLOCK))
            if isinstance(tensor, View):
                table, transposed, first_k = self._table, tensor.transposed, tensor.first_column
                view_rows = np.full(stored.shape[transposed], _NO_ROW, np.uint32)
                view_rows[tensor.rows] = np.arange(len(tensor.rows))
                self._device.write(table, view_rows)
                if transposed:
                    end = first_k + tensor.shape[1]
                    wanted = [(a, b) for a, b in wanted if a < end and first_k < b]
                else:
                    wanted = [(a, b) for a, b in wanted if view_rows[a:b].min() != _NO_ROW]
            for first, last in wanted:
                self._stage(weights, stored, first, last)
                places = [address, self._codes, self._scales, table]
                shape = [first, last - first, stored.shape[1], transposed, first_k, tensor.shape[1]]
                self._launch("pack_codes", places, [*shape, pane, len(panes)])
