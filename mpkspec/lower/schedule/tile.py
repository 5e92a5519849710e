"""Cuts ops into tasks, and deals the tasks to SMs."""

import heapq

import numpy as np

from mpkspec.errors import InputError
from mpkspec.ir.bucket import Bucket
from mpkspec.ir.cores.split_attention import TYPICAL_CONTEXT
from mpkspec.ir.cost import streamed_bytes
from mpkspec.ir.layout import TILE_BYTES, ceil_div
from mpkspec.ir.program import Plan, Schedule, Tasks
from mpkspec.ir.values import Array
from mpkspec.schema import limits

_LEAST_UNIT_BYTES = 1024  # what a unit that streams nothing counts as
_MOST_PINNED_BYTES = 8 * _LEAST_UNIT_BYTES
_LEAD_BYTES = 12 * TILE_BYTES  # how far ahead its ring lets an idle SM get


def _share_sms(work: list[tuple[int, int]], sms: int) -> list[int]:
    """How many tasks each of a wave's ops gets, given (units, bytes of a unit) for each."""
    counts = [1] * len(work)

    # The next SM goes to the op whose longest task is longest, and among equals to the fullest.
    def priority(op: int) -> tuple[int, float, int]:
        units, unit_bytes = work[op]
        return -ceil_div(units, counts[op]) * unit_bytes, -units * unit_bytes / counts[op], op

    heap = [priority(op) for op, (units, _) in enumerate(work) if units > 1]
    heapq.heapify(heap)
    for _ in range(sms - len(work)):
        if not heap:
            break
        op = heapq.heappop(heap)[2]
        counts[op] += 1
        if counts[op] < work[op][0]:
            heapq.heappush(heap, priority(op))
    return counts


def _deal(task_bytes: Array, load: Array) -> Array:
    """The largest tasks go to the SMs that have streamed least, so remainders even out."""
    sm = np.empty(len(task_bytes), np.int64)
    largest_first = np.argsort(-task_bytes, kind="stable")
    for start in range(0, len(sm), len(load)):
        tasks = largest_first[start : start + len(load)]
        sm[tasks] = np.argsort(load, kind="stable")[: len(tasks)]
        load[sm[tasks]] += task_bytes[tasks]
    np.maximum(load, load.max() - _LEAD_BYTES, out=load)
    return sm


def _deal_clusters(is_clustered: Array) -> Array:
    """Each task has an SM to itself. Those in clusters come first, so that none straddles two."""
    return np.argsort(np.argsort(~is_clustered, kind="stable"))


def tile(plan: Plan, bucket: Bucket) -> Schedule:
    load = np.zeros(bucket.sms, np.int64)
    shares: dict[tuple[tuple[int, int], ...], list[int]] = {}  # layers repeat
    dealt: dict[tuple[tuple[int, int], ...], Array] = {}
    ops, firsts, lasts, sms = [], [], [], []
    total, context = 0, 4 * bucket.long_from or TYPICAL_CONTEXT
    for wave in plan.waves:
        cores = [plan.ops[op].core for op in wave]
        work = [(c.units, max(streamed_bytes(c, context), _LEAST_UNIT_BYTES)) for c in cores]
        if (key := tuple(work)) not in shares:
            costs = [
                (n, size + c.unit_delay_bytes) for c, (n, size) in zip(cores, work, strict=True)
            ]
            shares[key] = _share_sms(costs, bucket.sms)
        task_bytes = []
        for op, (units, unit_bytes), count in zip(wave, work, shares[key], strict=True):
            bounds = np.arange(count + 1) * units // count
            ops.append(np.full(count, op))
            firsts.append(bounds[:-1])
            lasts.append(bounds[1:])
            task_bytes.append(np.diff(bounds) * unit_bytes)
        # A few light tasks keep their SMs from layer to layer, whose caches then hold their code.
        sizes = np.concatenate(task_bytes)
        if (is_clustered := np.repeat([core.cluster > 1 for core in cores], shares[key])).any():
            sms.append(_deal_clusters(is_clustered))
        else:
            if key not in dealt or sizes.sum() > _MOST_PINNED_BYTES:
                dealt[key] = _deal(sizes, load)
            sms.append(dealt[key])
        if (total := total + len(sms[-1])) > limits.TASKS:
            raise InputError(f"a step has more than {limits.TASKS:,} tasks; use fewer layers")
    sm = np.concatenate(sms)
    queue = np.argsort(sm, kind="stable")
    queue_start = np.searchsorted(sm[queue], np.arange(bucket.sms + 1))
    tasks = Tasks(
        np.concatenate(ops), np.concatenate(firsts), np.concatenate(lasts), queue, queue_start
    )
    return Schedule(plan, bucket, tasks)
