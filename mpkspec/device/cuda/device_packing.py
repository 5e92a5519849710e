"""Fills packs with their format's kernels, which also quantise weights that are not stored so."""

from collections.abc import Callable, Iterable

import ml_dtypes
import numpy as np

from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.checkpoint.weights import Weights, chunks
from mpkspec.device.cuda.driver import Device
from mpkspec.ir.formats.base import CodedFormat, count_groups
from mpkspec.ir.layout import ALIGN_BYTES, Pack, round_up
from mpkspec.ir.values import Tensor, View

_NO_ROW = 0xFFFFFFFF  # as in cuda/formats/pack.cuh


class DevicePacker:
    """Scales belong to the stored tensor, so it works through that, and scatters to the view.

    On the way, a code is a byte, and a group has one scale in float32.
    """

    def __init__(
        self, device: Device, run: Callable[..., None], format: CodedFormat, packs: Iterable[Pack]
    ) -> None:
        """`run` launches a kernel by name."""
        assert format.kernels
        self._device, self._run, self._format, self._kernels = device, run, format, format.kernels
        stored = {p.stored[0] for pack in packs if pack.format == format for p in pack.tensors}
        assert not any(t.groups_transposed for t in stored), "the kernels take groups as stored"
        shapes = [((next(chunks(t, t.group[0]))[1], t.shape[1]), t.group) for t in stored]
        elements = max((rows * columns for (rows, columns), _ in shapes), default=0)
        groups = max((count_groups(*own) for own in shapes), default=0)
        longest = max((max(tensor.shape) for tensor in stored), default=0)
        sizes_bytes = 4 * elements, elements, 4 * groups, 4 * groups, 4 * longest
        *starts, total = np.cumsum([0, *(round_up(size, ALIGN_BYTES) for size in sizes_bytes)])
        self._staging = device.allocate(int(total))
        addresses = (self._staging + int(start) for start in starts)
        self._plain, self._codes, self._maxima, self._scales, self._table = addresses

    def close(self) -> None:
        self._device.free(self._staging)

    def _launch(self, name: str, addresses: list[int], numbers: list[int], *more: object) -> None:
        self._run(name, *np.array(addresses, np.uint64), *np.array(numbers, np.uint32), *more)

    def _encode(self, rows: int, columns: int, groups: int, is_float32: bool) -> None:
        shape, kernels = [rows, columns, is_float32], self._kernels
        self._device.fill(self._maxima, 4 * groups, 0)
        self._launch(kernels.find_maxima, [self._maxima, self._plain], shape)
        self._launch(kernels.encode, [self._codes, self._scales, self._maxima, self._plain], shape)

    def _stage(self, weights: Weights, stored: Tensor, first: int, last: int) -> None:
        """Leaves the codes and the scales of these rows on the device."""
        device, rows, columns = self._device, last - first, stored.shape[1]
        groups = count_groups((rows, columns), stored.group)
        if isinstance(weights, RandomWeights):
            numbers = [first, rows, 0, columns, False, weights.key(stored)]
            self._launch("random_rows", [self._plain, 0], numbers, weights.step(stored))
            self._encode(rows, columns, groups, is_float32=False)
        elif coded := weights.stored_codes(stored, first, last):
            device.write(self._codes, coded.codes)
            device.write(self._scales, self._format.checked_scales(stored.name, coded.scales))
        else:
            plain = weights.rows(stored, first, last)
            is_float32 = plain.dtype != ml_dtypes.bfloat16
            device.write(self._plain, plain.astype(np.float32, copy=False) if is_float32 else plain)
            self._encode(rows, columns, groups, is_float32)
            scales = np.empty(groups, np.float32)
            self._format.checked_scales(stored.name, device.read(self._scales, scales))

    def load(self, panes: tuple[Tensor, ...], address: int, weights: Weights) -> None:
        """One copy of a pack, over zeros."""
        for pane, tensor in enumerate(panes):
            (stored,), table, transposed, first_k = tensor.stored, 0, False, 0
            wanted = list(chunks(stored, stored.group[0]))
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
                self._launch(self._kernels.pack, places, [*shape, pane, len(panes)])
