"""Launches kernels, one at a time, and sees how each ended."""

from typing import Any

import numpy as np

from mpkspec.device.cuda.faults import DeadlineError
from mpkspec.device.cuda.kernel import LoadedKernel
from mpkspec.device.cuda.ranks import Ranks
from mpkspec.device.sampling_rings import LateMaskError
from mpkspec.ir import records
from mpkspec.ir.bucket import Pacing
from mpkspec.ir.layout import TILE_BYTES
from mpkspec.ir.values import Array
from mpkspec.schema.tuning import Tuning

_POINTERS = [f.name for f in records.LAUNCH.fields if f.type_name.endswith("*") and not f.count]


class Launcher:
    def __init__(self, cuda: Ranks, sms: int, deadline_s: float, tuning: Tuning) -> None:
        self.cuda, self.deadline_s = cuda, deadline_s
        self.tuning = tuning  # its loaders' settings take effect at the next launch
        self.exits = cuda.allocate_on_host(len(cuda) * sms, records.EXIT.dtype).reshape(-1, sms)
        self.running: LoadedKernel | None = None  # until `finish` has seen it end

    def record(self, values: dict[str, Any], pacing: Pacing) -> Array:
        """A Launch for each rank, from rank 0's values."""
        cuda, ranks, extents = self.cuda, range(len(self.cuda)), values.pop("extents")
        values |= {
            "deadline_ns": int(self.deadline_s * 1e9),
            "tiles_in_flight": pacing.tiles_in_flight,
            "prefetch_bytes": min(pacing.prefetch_tiles * TILE_BYTES, cuda.most_prefetch_bytes),
            "prefetch_gap_cycles": pacing.prefetch_gap_cycles,
        }
        launches = np.zeros(len(cuda), records.LAUNCH.dtype)
        for name, value in values.items():
            launches[name] = value
        for rank in ranks:
            launches["extents"][rank, : len(extents)] = [cuda.on_rank(at, rank) for at in extents]
            for name in _POINTERS if rank else ():
                launches[name][rank] = cuda.on_rank(values.get(name, 0), rank)
        for name in ("activations", "events"):
            launches[f"rank_{name}"][:, : len(ranks)] = launches[name]
        launches["rank"], launches["exits"] = ranks, [own.ctypes.data for own in self.exits]
        return launches

    def launch(self, kernel: LoadedKernel, values: dict[str, Any]) -> None:
        """Returns at once."""
        bucket, slots = kernel.program.bucket, kernel.kernel.source.resources.ring_slots
        launches = self.record(kernel.arguments | values, bucket.pacing(self.tuning, slots))
        self.exits.view(np.uint8)[:] = 0
        kernel.clear()
        try:
            self.cuda.launch(kernel.first_step, 1, launches, cooperative=False)
            self.cuda.launch(kernel.function, bucket.sms, launches)
            self.running = kernel
        except BaseException:  # any ranks that did start miss a deadline, which is not the cause
            self.cuda.synchronize()
            raise

    def is_busy(self) -> bool:
        return bool(self.running) and self.cuda.is_busy()

    def finish(self) -> None:
        """Waits for the running kernel, which returns once it has no command of its bucket."""
        if not (kernel := self.running):
            return
        self.running = None
        self.cuda.synchronize()
        if not self.exits["fault"].any():
            kernel.steps_run += int(self.exits["step"].max())
            return
        if (late := self.exits["step"][self.exits["fault"] == records.FAULT_MASK]).size:
            kernel.steps_run += int(late.min())
            raise LateMaskError
        read, events = self.cuda.read_all, len(kernel.program.events.count)
        counters = read(kernel.arguments["events"], (events, records.EVENT_WORDS), np.uint32)[
            ..., 0
        ]
        copies = read(
            kernel.arguments["activations"], (2, kernel.arguments["copy_bytes"]), np.uint8
        )
        error = DeadlineError(
            kernel.program, self.exits, counters, copies, int(self.deadline_s * 1e9)
        )
        kernel.steps_run += error.step
        raise error
