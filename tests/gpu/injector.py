"""Faults to inject: a task that starts late, and one that loses its signal or its result."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from mpkspec.emit.kernel import Kernel
from mpkspec.emit.nvrtc import compile_cubin
from mpkspec.emit.source import Frame, emit_source
from mpkspec.emit.tables import task_table
from mpkspec.ir.layout import ALIGN_BYTES
from tests.gpu.loaded import idle

_WITH_A_DELAY = Frame(
    before_headers=(
        "__constant__ u32 injected[2];  // the task's place in the queues, and its delay in ns",
        "INLINE void delay_if(bool is_delayed) {",
        "  if (is_delayed)",
        "    for (const u32 began_ns = stamp_ns(); stamp_ns() - began_ns < injected[1];) {}",
        "}",
        "#define AFTER_WAIT(own) delay_if((own).index == injected[0] && !(own).inputs_ready)",
    )
)


def source_with_a_delay(program, gpu):
    return emit_source(program, gpu, _WITH_A_DELAY)


def task_of(program, name, layer, nth):
    labels = [(op.name, op.main.origin.layer) for op in program.plan.ops]
    return range(len(program.tasks))[program.tasks.of_op(labels.index((name, layer)))][nth]


@contextmanager
def delayed(engine, bucket, task, delay_ns):
    """Within this, the bucket has a kernel in which that task idles once its inputs are ready."""
    with idle(engine) as backend:
        usual, card = backend.kernels[bucket].kernel, backend.cuda.first
        source = source_with_a_delay(usual.program, card.gpu)
        cubin = compile_cubin(source.listing.text, card.gpu.arch)
        backend.install([Kernel(usual.program, source, cubin)])
        (module,) = backend.kernels[bucket].function.modules
        address, _ = card.call("cuModuleGetGlobal", module, b"injected")
        index = usual.program.tasks.index_in_queue[task]
        card.write(int(address), np.array([index, delay_ns], np.uint32))
    try:
        yield
    finally:
        with idle(engine) as backend:
            backend.install([usual])


def _lose(table, kernel, task, lost):
    program, plan = kernel.program, kernel.program.plan
    index, op = program.tasks.index_in_queue[task], program.tasks.op[task]
    if lost == "signalling":
        table["signal_count"][index] = 0
        return
    exchanged = [buffer for value, buffer in plan.buffers.items() if value.ranks > 1]
    logits = exchanged[-1] if exchanged else plan.buffers[plan.graph.source.logits]
    operand = kernel.source.operands_of_op[op].index(plan.ops[op].members[-1])
    table["operand"][index, operand] = logits.offset_bytes // ALIGN_BYTES


@contextmanager
def losing(engine, bucket, task, lost, rank=0, deadline_s=0.2):
    """Within this, the task ends without "signalling", or is "writing" over the logits instead."""
    with idle(engine) as backend:
        kernel, cuda = backend.kernels[bucket], backend.cuda
        table, address = task_table(kernel.program, kernel.kernel.source), kernel.arguments["tasks"]
        _lose(broken := table.copy(), kernel.kernel, task, lost)
        cuda.devices[rank].write(cuda.on_rank(address, rank), broken)
    try:
        with mock.patch.object(backend.launcher, "deadline_s", deadline_s):
            yield
    finally:
        with idle(engine):
            cuda.write(address, table)
