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

    On the way, a code is a byte, and a group has one scale in float32. A matrix whose groups run
    down its stored columns is staged as its transpose.
    """

    def __init__(
        self, device: Device, run: Callable[..., None], format: CodedFormat, packs: Iterable[Pack]
    ) -> None:
        """`run` launches a kernel by name."""
        assert format.kernels
        self._device, self._run, self._format, self._kernels = device, run, format, format.kernels
        stored = {p.stored[0] for pack in packs if pack.format == format for p in pack.tensors}
        shapes = [((next(chunks(t, t.group[0]))[1], t.shape[1]), t.group) for t in stored]
        elements = max((rows * columns for (rows, columns), _ in shapes), default=0)
        groups = max((count_groups(*own) for own in shapes), default=0)
        longest = max((max(tensor.shape) for tensor in stored), default=0)
        turned = elements * any(tensor.groups_transposed for tensor in stored)
        sizes_bytes = 4 * elements, 4 * turned, elements, 4 * groups, 4 * groups, 4 * longest
        *starts, total = np.cumsum([0, *(round_up(size, ALIGN_BYTES) for size in sizes_bytes)])
        self._staging = device.allocate(int(total))
        addresses = (self._staging + int(start) for start in starts)
        self._plain, self._turned, self._codes, self._maxima, self._scales, self._table = addresses
        self._staged: tuple[Tensor, int] | None = None  # with its first row

    def close(self) -> None:
        self._device.free(self._staging)

    def _launch(self, name: str, addresses: list[int], numbers: list[int], *more: object) -> None:
        self._run(name, *np.array(addresses, np.uint64), *np.array(numbers, np.uint32), *more)

    def _encode(self, format: CodedFormat, plain: int, shape: list[int], is_float32: bool) -> None:
        kernels, numbers, settings = self._kernels, [*shape, is_float32], format.kernel_settings
        self._device.fill(self._maxima, 4 * count_groups(tuple(shape), format.group), 0)
        self._launch(kernels.find_maxima, [self._maxima, plain], numbers, *settings)
        places = [self._codes, self._scales, self._maxima, plain]
        self._launch(kernels.encode, places, numbers, *settings)

    def _stage(self, weights: Weights, stored: Tensor, first: int, last: int) -> list[int]:
        """Leaves the codes and the scales of these rows on the device, and gives their shape."""
        device, turns = self._device, stored.groups_transposed
        shape = [last - first, stored.shape[1]][:: -1 if turns else 1]
        if self._staged == (stored, first):  # as for two panes that are split from one matrix
            return shape
        self._staged = stored, first
        if isinstance(weights, RandomWeights):
            first_row, first_k = (0, first) if turns else (first, 0)
            numbers = [first_row, shape[0], first_k, shape[1], turns]
            self._launch("random_rows", [self._plain, 0], numbers, *weights.kernel_settings(stored))
            self._encode(weights.encoder(stored), self._plain, shape, is_float32=False)
        elif coded := weights.stored_codes(stored, first, last):
            coded = coded.transposed() if turns else coded
            device.write(self._codes, coded.codes)
            device.write(self._scales, self._format.staged_scales(stored.name, coded.scales))
        else:
            format, plain = weights.encoder(stored), weights.rows(stored, first, last)
            is_float32 = plain.dtype != ml_dtypes.bfloat16
            device.write(self._plain, plain.astype(np.float32, copy=False) if is_float32 else plain)
            if turns:
                places = [self._turned, self._plain]
                self._launch("transpose_rows", places, [*plain.shape, is_float32])
            self._encode(format, self._turned if turns else self._plain, shape, is_float32 or turns)
            scales = np.empty(count_groups(tuple(shape), format.group), np.float32)
            self._format.checked_scales(stored.name, device.read(self._scales, scales))
        return shape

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
                rows, columns = self._stage(weights, stored, first, last)
                if stored.groups_transposed:  # the chunk is some of K; the kernel's sums wrap
                    where = [0, rows, columns, False, (first_k - first) % (1 << 32)]
                else:
                    where = [first, rows, columns, transposed, first_k]
                places = [address, self._codes, self._scales, table]
                numbers = [*where, tensor.shape[1], pane, len(panes)]
                self._launch(self._kernels.pack, places, numbers, *self._format.kernel_settings)
