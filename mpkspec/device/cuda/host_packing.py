"""Fills packs from the host, for a format that has no kernels to do it."""

import numpy as np

from mpkspec.checkpoint.weights import Weights, chunks
from mpkspec.device.cuda.driver import Device
from mpkspec.ir.formats.base import Coded, CodedFormat
from mpkspec.ir.layout import BLOCK_ROWS, ceil_div, round_up
from mpkspec.ir.values import Array, Tensor, View


def _rows_of(weights: Weights, format: CodedFormat, pane: Tensor, first: int, last: int) -> Coded:
    """The codes of some rows of a pane, with the scales of each row: [rows, K / scale_k, ...]."""
    (stored,), transposed = pane.stored, False
    rows, k = np.arange(first, last), np.arange(pane.shape[1])
    if isinstance(pane, View):
        rows, k, transposed = pane.rows[first:last], k + pane.first_column, pane.transposed
    scaled_k, (group_rows, group_columns) = k[:: format.scale_k], stored.group
    # The stored rows and columns at which the codes lie, and those whose scales are wanted.
    down, across = (k, rows) if transposed else (rows, k)
    scaled_down, scaled_across = (scaled_k, rows) if transposed else (rows, scaled_k)
    codes, scales = [], []
    for start, end in chunks(stored, group_rows):
        own, scaled = (side[(start <= side) & (side < end)] for side in (down, scaled_down))
        if not len(own):
            continue
        top = int(own[0]) // group_rows * group_rows
        coded = weights.coded(stored, top, min(round_up(int(own[-1]) + 1, group_rows), end))
        groups = np.ix_((scaled - top) // group_rows, scaled_across // group_columns)
        codes.append(coded.codes[np.ix_(own - top, across)])
        scales.append(coded.scales[groups])
    whole = Coded(np.concatenate(codes), np.concatenate(scales))
    return whole.transposed() if transposed else whole


def _in_slices(panes: list[Array], slices: int, slice_columns: int) -> Array:
    """Matrices [rows, columns, ...] as [blocks, slices, 16, slice_columns, ...], zero-padded."""
    (rows, columns, *more), share = panes[0].shape, BLOCK_ROWS // len(panes)
    padding = [(0, -rows % share), (0, slices * slice_columns - columns), *[(0, 0)] * len(more)]
    shape = (-1, share, slices, slice_columns, *more)
    return np.concatenate([np.pad(x, padding).reshape(shape) for x in panes], 1).swapaxes(1, 2)


def pack_on_host(
    device: Device, format: CodedFormat, panes: tuple[Tensor, ...], address: int, weights: Weights
) -> None:
    """One copy of a pack, a chunk of blocks at a time."""
    share, slices = BLOCK_ROWS // len(panes), ceil_div(panes[0].shape[1], format.slice_k)
    for first, last in chunks(panes[0], share):
        coded = [_rows_of(weights, format, pane, first, last) for pane in panes]
        packed = format.pack(
            _in_slices([own.codes for own in coded], slices, format.slice_k),
            _in_slices([own.scales for own in coded], slices, format.slice_k // format.scale_k),
        )
        shape = ceil_div(last - first, share), slices, format.slice_bytes
        assert packed.shape == shape and packed.itemsize == 1, f"{format.name} packs wrongly"
        offset_bytes = first // share * slices * format.slice_bytes
        device.write(address + offset_bytes, np.ascontiguousarray(packed))
