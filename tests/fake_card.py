"""Stands in for the driver, so that the host's side of a GPU run is tested without a GPU."""

import ctypes
import itertools
from types import SimpleNamespace

import numpy as np

from mpkspec.device.numpy.tables import Planner
from mpkspec.emit.nvrtc import Cubin
from mpkspec.ir import records, step_tables
from mpkspec.ir.bucket import BUCKET_NAMES, MANY_ROWS, Bucket
from mpkspec.ir.gpu import gpu_of
from mpkspec.ir.layout import MAX_SEQUENCES
from mpkspec.ir.step_tables import COMMAND_SLOTS, COMMAND_STEPS, command_record


def uncompiled(source, arch):
    """A cubin that is its own source."""
    return Cubin(source.encode(), "", cached=False)


def _at(address, count, dtype):
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(int(address)), dtype)


class FakeCard:
    """Its megakernels follow the commands, compute nothing, and always choose token 1."""

    has_watchdog, most_prefetch_bytes = False, 16 << 14

    def __init__(self, sms=8):
        self.gpu = gpu_of("a fake card", (9, 0), sms)
        self.owned, self.launches = {}, []  # of the second: the name, source and argument

    def allocate(self, size_bytes):
        memory = np.zeros(max(size_bytes, 1), np.uint8)
        self.owned[memory.ctypes.data] = memory
        return memory.ctypes.data

    def allocate_on_host(self, count, dtype):
        return _at(self.allocate(count * np.dtype(dtype).itemsize), count, dtype)

    def free(self, address):
        del self.owned[address]

    def fill(self, address, size_bytes, byte):
        assert size_bytes <= len(self.owned[address])

    def write(self, address, data):
        ctypes.memmove(address, data.tobytes(), data.nbytes)

    def upload(self, data):
        self.write(address := self.allocate(data.nbytes), data)
        return address

    def read(self, address, into):
        ctypes.memmove(into.ctypes.data, address, into.nbytes)
        return into

    def load_module(self, image):
        return self.upload(np.frombuffer(image, np.uint8))

    def function(self, module, name, shared_bytes=0):
        return module, name

    def copy(self, target, source, size_bytes):
        ctypes.memmove(target, source, size_bytes)

    def launch(self, function, blocks, threads, args, shared_bytes=0, cooperative=False, cluster=1):
        if not cooperative:
            return
        (module, name), launch = function, args[0][0]
        assert int(launch["tasks"]) in self.owned
        self.launches.append((name, self.owned[module].tobytes().decode(), launch))
        if launch["rank"] == 0:
            _at(launch["exits"], 1, records.EXIT.dtype)["step"] = self._run_steps(launch)

    def _planner(self, launch):
        """Over the memory that the launch points to."""
        ring = self.owned[int(launch["commands"])]
        sizes = (command_record(groups).dtype.itemsize for groups in itertools.count(1))
        groups = 1 + next(n for n, size in enumerate(sizes) if size * COMMAND_SLOTS == len(ring))
        results = COMMAND_SLOTS * COMMAND_STEPS * MAX_SEQUENCES
        rings = SimpleNamespace(
            commands=ring.view(command_record(groups).dtype),
            written=_at(launch["commands_written"], 1, np.uint32),
            results=_at(launch["results"], results, np.uint32),
        )
        planner, width = Planner(rings, groups), int(launch["table_pages"])
        planner.sequences = _at(launch["sequences"], MAX_SEQUENCES, step_tables.SEQUENCE.dtype)
        tables = self.owned[int(launch["page_tables"])]
        planner.page_tables = tables[: len(tables) // 4 * 4].view(np.uint32).reshape(-1, width)
        return planner

    def _run_steps(self, launch):
        planner, name = self._planner(launch), BUCKET_NAMES[launch["bucket"]]
        bucket = Bucket(name, MANY_ROWS.get(name, 1), self.gpu.sms)
        program = SimpleNamespace(bucket=bucket, plan=SimpleNamespace(decode_parts=0))
        cursor, steps = _at(launch["cursor"], 1, step_tables.CURSOR.dtype), 0
        planner.command, planner.step, planner.serial = cursor[0].item()
        while steps < launch["max_steps"] and (tables := planner.plan(program))["head"]["rows"]:
            planner.advance(tables, tables, [1] * MAX_SEQUENCES)
            steps += 1
        cursor[0] = planner.command, planner.step, planner.serial
        return steps

    def free_bytes(self):
        return 1 << 34

    def is_busy(self):
        return False

    def activate(self):
        """There is no context to make current, to wait for or to release."""

    synchronize = close = activate
