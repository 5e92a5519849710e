"""The tables that a kernel walks: a Task and a Fetch for each task, in the order of the queues."""

from collections import Counter

import numpy as np

from mpkspec.emit.prelude import fetch_record
from mpkspec.emit.source import KernelSource
from mpkspec.errors import InputError, format_bytes
from mpkspec.ir import records
from mpkspec.ir.cores.base import Core, Stream
from mpkspec.ir.cores.matmul import Matmul
from mpkspec.ir.expr_cuda import Number, Operand
from mpkspec.ir.layout import ALIGN_BYTES, STRIP_K, TILE_BYTES, Pack
from mpkspec.ir.program import Events, Program
from mpkspec.ir.state import KvCache
from mpkspec.ir.values import Array, Value

_ADDRESSABLE_BYTES = ALIGN_BYTES << 32
_WORDS = ALIGN_BYTES // 4
_ROW_SETS = {
    "step": records.ROWS_OF_STEP,
    "outputs": records.ROWS_OF_OUTPUTS,
    "pairs": records.ROWS_OF_PAIRS,
}


def _offset(program: Program, operand: Operand) -> int:
    plan = program.plan
    if isinstance(operand, Number):
        return operand.number
    if isinstance(operand, Pack):
        offset_bytes = plan.weight_offsets[operand]
    elif isinstance(operand, KvCache):
        offset_bytes = plan.state_places[operand].offset_bytes
    else:
        offset_bytes = plan.buffers[operand].offset_bytes
    if offset_bytes >= _ADDRESSABLE_BYTES:
        raise InputError(f"one GPU's kernel can address at most {format_bytes(_ADDRESSABLE_BYTES)}")
    return offset_bytes // ALIGN_BYTES


def _counts(program: Program, events: Events) -> Array:
    """The signals that each counter gets in a step."""
    return np.asarray(events.count * np.where(events.is_shared, program.plan.ranks, 1))


def task_table(program: Program, source: KernelSource) -> Array:
    tasks, events = program.tasks, program.counted
    of_op = np.zeros(len(program.plan.ops), source.task.dtype)
    of_op["kind"] = source.kind_of_op
    for row, operands in zip(of_op["operand"], source.operands_of_op, strict=True):
        row[: len(operands)] = [_offset(program, operand) for operand in operands]
    table: Array = of_op[tasks.op]
    table["op"] = tasks.op
    table["first"], table["last"], table["wait_event"] = tasks.first, tasks.last, events.wait
    counts = _counts(program, events)
    table["wait_count"] = np.where(events.wait == records.STEP_EVENT, 0, counts[events.wait])
    table["signal_count"] = np.bincount(events.signal_task, minlength=len(tasks))
    signaller = events.signal_task
    nth = np.arange(len(signaller)) - np.searchsorted(signaller, signaller)
    table["signal"][signaller, nth] = (
        events.signal_event + records.SHARED_EVENT * events.is_shared[events.signal_event]
    )
    return np.asarray(table[tasks.queue])


def _source_fields(program: Program, stream: Stream) -> dict[str, int]:
    source = stream.source
    fields = {"offset": _offset(program, source)}
    if isinstance(source, KvCache):
        group = program.plan.state_places[source].page_group
        kind = records.FETCH_BLOCK if stream.block_rows else records.FETCH_HISTORY
        window = stream.block_rows or source.window or 0
        return fields | {"source": kind, "page_group": group, "window": window}
    if stream.expert is None:
        return fields | {"source": records.FETCH_MATRIX}
    stride = source.copy_bytes // ALIGN_BYTES
    return fields | {"source": records.FETCH_EXPERT, "expert_stride": stride}


def _one_row_fields(program: Program, stream: Stream) -> dict[str, int]:
    names = "unit_bytes", "group", "panel_bytes", "tile_bytes", "splits"
    fields = {name: getattr(stream, name) for name in names}
    if stream.expert:
        route = stream.expert.value
        fields["choice"] = _offset(program, route) * _WORDS + stream.expert.index
        fields["event"] = (
            records.STEP_EVENT if program.bucket.polls else program.choice_events[route]
        )
    return fields


def _attention_fields(cache: KvCache, stream: Stream, input_slot_bytes: int) -> dict[str, int]:
    return {
        "kv_heads": cache.heads,
        "group": stream.group,
        "bundles": stream.bundles,
        "slab_bytes": cache.slab_bytes,
        "prefill_slabs": cache.tile_slabs(input_slot_bytes),
        "decode_slabs": cache.tile_slabs(TILE_BYTES),
        "prefill_queries": cache.prefill_queries,
        "prefill_passes": cache.prefill_passes,
    }


def _matmul_fields(program: Program, core: Core, stream: Stream) -> dict[str, int]:
    pack, table = stream.source, core.rows.table
    assert isinstance(core, Matmul) and isinstance(pack, Pack) and isinstance(stream.input, Value)
    return {
        "blocks": pack.blocks,
        "cluster": core.cluster,
        "block_bytes": pack.block_bytes,
        "strips": pack.padded_k // STRIP_K,
        "band_blocks": core.band_blocks or pack.blocks,
        "slice_strips": pack.format.slice_k // STRIP_K,
        "slice_bytes": pack.format.slice_bytes,
        "input": _offset(program, stream.input),
        "input_rows": program.plan.buffers[stream.input].rows,
        "row_set": _ROW_SETS[core.rows.kind],
        "pairs": _offset(program, table) if table else 0,
        "pairs_event": (event := program.choice_events[table] if table else 0),
        "pairs_event_count": int(program.events.count[event]),
    }


def fetch_table(program: Program, source: KernelSource) -> Array:
    plan, tasks, has_one_row = program.plan, program.tasks, program.bucket.rows == 1
    of_op = np.zeros(len(plan.ops), fetch_record(program).dtype)
    partial_slots = Counter[int]()  # taken, by wave
    for op, entry in zip(plan.ops, of_op, strict=True):
        if not (stream := op.core.stream):
            continue
        fields = _source_fields(program, stream)
        if has_one_row:
            fields |= _one_row_fields(program, stream)
        elif isinstance(stream.source, KvCache):
            fields |= _attention_fields(stream.source, stream, source.resources.input_slot_bytes)
        else:
            fields |= _matmul_fields(program, op.core, stream)
            fields["first_partial"] = partial_slots[op.wave]
            partial_slots[op.wave] += op.core.workers * op.core.uses_partial_sums
        for name, value in fields.items():
            entry[name] = value
    table: Array = of_op[tasks.op]
    if has_one_row:
        table["first"], table["last"] = tasks.first, tasks.last
    else:  # the loader of inputs waits as its task does
        table["worker"], table["workers"] = tasks.first, np.bincount(tasks.op)[tasks.op]
        table["event"] = program.events.wait
        table["event_count"] = _counts(program, program.events)[program.events.wait]
    return np.asarray(table[tasks.queue])
