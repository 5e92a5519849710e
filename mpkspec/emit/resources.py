"""Divides an SM's shared memory and registers between a kernel's rings, scratch and warps."""

from dataclasses import dataclass

from mpkspec.ir.bucket import Bucket
from mpkspec.ir.gpu import Gpu
from mpkspec.ir.layout import (
    BF16_BYTES,
    MEMORY_BOUND_ROWS,
    STRIP_K,
    THIN_BLOCKS,
    THIN_ROWS,
    TILE_BYTES,
    WORKERS,
    round_up,
)
from mpkspec.ir.program import Program
from mpkspec.lower.schedule.defaults import has_light_weights

EVEN_REGISTERS = 168  # of a thread, where three warps share each of an SM's four register files
LEAST_RING_SLOTS = 2  # with one, no tile could land while another is in use
_CONTROL_BYTES = 640  # of barriers and flags, beside the tasks and jobs
_SWIZZLE_BYTES = 1024  # to which a matmul's input must be aligned
_JOB_SLOTS, _JOB_BYTES = 10, 88 + 16


def worker_registers(program: Program, gpu: Gpu) -> int:
    """Many rows need more than an even share. So do wide heads, and tiles held in registers."""
    if not gpu.features.setmaxnreg:
        return EVEN_REGISTERS
    if program.bucket.rows > 1:
        return 224
    bucket, has_wide_heads = program.bucket, any(c.is_wide for c in program.plan.state_places)
    # Only where it polls: the baseline has counters, and its kernels cannot trade registers.
    needs_more = bucket.tuning.register_tiles or (has_wide_heads and bucket.polls)
    return 208 if needs_more else EVEN_REGISTERS


def tile_rows(bucket: Bucket, gpu: Gpu) -> int:
    """The most in one job of a matmul. mma takes half of wgmma's, for its sums to fit."""
    return min(bucket.rows, 256 if gpu.features.wgmma else 128)


def input_slot_bytes(program: Program, gpu: Gpu) -> int:
    """One holds a strip of a job's rows, or a tile of KV."""
    kv_bytes = (round_up(cache.tile_bytes, _SWIZZLE_BYTES) for cache in program.plan.state_places)
    return max(TILE_BYTES, tile_rows(program.bucket, gpu) * STRIP_K * BF16_BYTES, *kv_bytes)


@dataclass(frozen=True)
class Resources:
    """Each is a constant of the emitted source, under its name in capitals."""

    cluster: int  # SMs
    worker_registers: int
    tile_rows: int
    thin_blocks: int
    ring_slots: int
    slot_bytes: int
    input_slots: int
    input_slot_bytes: int
    job_slots: int
    scratch_bytes: int
    control_bytes: int
    tile_align_bytes: int

    @property
    def shared_bytes(self) -> int:
        """Dynamic: the rings and the scratch."""
        inputs = self.input_slots * self.input_slot_bytes
        return inputs + self.ring_slots * self.slot_bytes + self.scratch_bytes

    @property
    def least_ring_bytes(self) -> int:
        return self.input_slots * self.input_slot_bytes + LEAST_RING_SLOTS * self.slot_bytes

    @property
    def threads(self) -> int:
        """It takes four warps to trade registers. Otherwise only those that feed are launched."""
        trades = self.worker_registers > EVEN_REGISTERS
        return WORKERS + 32 * (4 if trades or self.job_slots else 1)


def _wanted_input_slots(program: Program) -> int:
    """A wide matmul holds two while the others load. A thin one uses the ring only for KV."""
    if program.bucket.rows == THIN_ROWS:
        return LEAST_RING_SLOTS
    return 6 if program.bucket.rows <= MEMORY_BOUND_ROWS and has_light_weights(program.plan) else 4


def divide_sm(
    program: Program, gpu: Gpu, cluster: int, task_bytes: int, slot_bytes: int, scratch_bytes: int
) -> Resources:
    bucket, input_bytes = program.bucket, input_slot_bytes(program, gpu)
    has_jobs = bucket.rows > 1
    align_bytes = _SWIZZLE_BYTES if has_jobs else 128
    job_slots, scratch_bytes = _JOB_SLOTS * has_jobs, round_up(scratch_bytes, 16)
    control_bytes = _CONTROL_BYTES + 3 * task_bytes + max(1, job_slots) * _JOB_BYTES
    control_bytes = round_up(control_bytes, align_bytes)
    room = gpu.shared_bytes - control_bytes - scratch_bytes
    input_slots = 0
    if has_jobs:
        wanted = _wanted_input_slots(program)
        input_slots = max(LEAST_RING_SLOTS, min(wanted, (room - 3 * slot_bytes) // input_bytes))
    return Resources(
        cluster=cluster if gpu.features.wgmma else 1,  # mma is too slow for L2 to hold it back
        worker_registers=worker_registers(program, gpu),
        tile_rows=tile_rows(bucket, gpu),
        thin_blocks=THIN_BLOCKS if gpu.features.setmaxnreg else THIN_BLOCKS // 2,  # for the sums
        ring_slots=min(bucket.tuning.ring_tiles, (room - input_slots * input_bytes) // slot_bytes),
        slot_bytes=slot_bytes,
        input_slots=input_slots,
        input_slot_bytes=input_bytes,
        job_slots=job_slots,
        scratch_bytes=scratch_bytes,
        control_bytes=control_bytes,
        tile_align_bytes=align_bytes,
    )
