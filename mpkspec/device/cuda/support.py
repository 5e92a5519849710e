"""Launches the small kernels that pack weights and measure the card."""

from typing import Any

import ml_dtypes
import numpy as np

from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.checkpoint.weights import CHUNK_ELEMENTS, Weights, chunks
from mpkspec.device.cuda.device_packing import DevicePacker
from mpkspec.device.cuda.driver import Device
from mpkspec.device.cuda.host_packing import pack_on_host
from mpkspec.device.progress import loading
from mpkspec.emit.nvrtc import compile_cubin
from mpkspec.emit.source import support_source
from mpkspec.ir.formats import CodedFormat, Format
from mpkspec.ir.layout import BF16_BYTES
from mpkspec.ir.program import Plan
from mpkspec.ir.values import Tensor, View

_STAGING_BYTES = CHUNK_ELEMENTS * BF16_BYTES  # then a table of a view's rows
_STREAM_READ_BYTES = 8 << 30
_BYTES_A_THREAD = 64  # in stream_read


class Support:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._module = device.load_module(compile_cubin(support_source(), device.gpu.arch).image)

    def _run(self, name: str, *args: Any, blocks: int = 2048, threads: int = 256) -> None:
        self.device.launch(self.device.function(self._module, name), blocks, threads, args)

    def _stage_random(
        self, weights: RandomWeights, tensor: Tensor, first: int, last: int, staging: int
    ) -> None:
        (stored,), table, transposed, first_k = tensor.stored, 0, False, 0
        if isinstance(tensor, View):
            table, transposed = staging + _STAGING_BYTES, tensor.transposed
            first_k = tensor.first_column
            self.device.write(table, tensor.rows[first:last].astype(np.uint32))
        shape = np.array([first, last - first, first_k, tensor.shape[1], transposed], np.uint32)
        seed = np.uint32(weights.key(stored)), weights.step(stored)
        self._run("random_rows", np.uint64(staging), np.uint64(table), *shape, *seed)

    def _load_matrices(
        self, panes: tuple[Tensor, ...], address: int, weights: Weights, staging: int
    ) -> None:
        for pane, tensor in enumerate(panes):
            for first, last in chunks(tensor):
                if isinstance(weights, RandomWeights) and not tensor.stored[0].is_quantised:
                    self._stage_random(weights, tensor, first, last, staging)
                else:
                    plain = weights.read(tensor, first, last).astype(ml_dtypes.bfloat16, copy=False)
                    self.device.write(staging, plain)
                shape = [first, last - first, tensor.shape[1], pane, len(panes)]
                places = np.uint64(address), np.uint64(staging)
                self._run("pack_rows", *places, *np.array(shape, np.uint32))

    def load_weights(self, plan: Plan, weights: Weights, rank: int = 0) -> int:
        """A chunk at a time, so that neither the host nor the device holds a second copy."""
        device = self.device
        device.fill(base := device.allocate(plan.weight_bytes), plan.weight_bytes, 0)
        most_rows = max(pack.tensors[0].shape[0] for pack in plan.weight_offsets)
        staging = device.allocate(_STAGING_BYTES + 4 * most_rows)
        packers: dict[Format, DevicePacker] = {
            format: DevicePacker(device, self._run, format, plan.weight_offsets)
            for format in {pack.format for pack in plan.weight_offsets}
            if isinstance(format, CodedFormat) and format.kernels
        }
        for pack in loading(plan.weight_offsets):
            for copy, shared in enumerate(zip(*(t.copies for t in pack.tensors), strict=True)):
                panes = tuple(tensor.of_rank(rank) for tensor in shared)
                address = base + plan.weight_offsets[pack] + copy * pack.copy_bytes
                if pack.format in packers:
                    packers[pack.format].load(panes, address, weights)
                elif isinstance(pack.format, CodedFormat):
                    pack_on_host(device, pack.format, panes, address, weights)
                elif pack.is_matrix:
                    self._load_matrices(panes, address, weights, staging)
                else:
                    vector = weights.read(panes[0], 0, panes[0].elements)
                    device.write(address, vector.astype(np.float32))
        device.synchronize()
        device.free(staging)
        for packer in packers.values():
            packer.close()
        return base

    def tick_ns(self) -> int:
        """The resolution of the timer that traces use."""
        address = self.device.allocate(4)
        self._run("measure_tick", np.uint64(address), blocks=1, threads=1)
        tick = int(self.device.read(address, np.zeros(1, np.uint32))[0])
        self.device.free(address)
        return tick

    def bandwidth(self, most_bytes: int = _STREAM_READ_BYTES) -> float:
        """The best bytes a second of a streaming read, of 8 GB if allowed, over block sizes."""
        size_bytes = max(1, min(most_bytes, _STREAM_READ_BYTES) >> 20) << 20
        data = self.device.allocate(size_bytes + 4)
        args = np.uint64(data), np.uint64(data + size_bytes)
        self._run("fill_with_noise", np.uint64(data), np.uint64(size_bytes // 4))

        def time_ms(threads: int) -> float:
            blocks = size_bytes // (threads * _BYTES_A_THREAD)
            function = self.device.function(self._module, "stream_read")
            self.device.launch(function, blocks, threads, args)  # hides the next launch's latency
            return self.device.time_ms(lambda: self.device.launch(function, blocks, threads, args))

        best_ms = min(time_ms(threads) for threads in (128, 256, 512, 1024) for _ in range(5))
        self.device.free(data)
        return size_bytes / (best_ms / 1e3)
