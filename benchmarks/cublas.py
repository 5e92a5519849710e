"""Times bfloat16 matmuls through torch, which hands them to cuBLAS on a GPU."""

import statistics
import time

import torch

from mpkspec.ir.layout import BF16_BYTES, ceil_div
from mpkspec.tools.bench.timing import RUNS

LARGE_SIDE = 8192
CYCLED_BYTES = 500_000_000  # of weights, so that none is still in L2 when its turn comes again
_MOST_CYCLED = 1024


def _random(device, *shape):
    """A card draws less power, and so runs faster, on values that repeat."""
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def _median_ms(work, device):
    """On a GPU the work is replayed as a CUDA graph, so Python's time does not count."""
    work()  # cuBLAS chooses its kernel and allocates, which a capture does not allow
    if device == "cuda":
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def run_ms():
        if device != "cuda":
            began = time.perf_counter()
            work()
            return (time.perf_counter() - began) * 1e3
        graph.replay()  # which keeps the card busy while the timed one is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    return statistics.median(run_ms() for _ in range(RUNS))


def _cycled_ms(copies, rows, n, k, device, turns):
    """One matmul's time, over `turns` of them, each with weights of its own."""
    weights, inputs = _random(device, turns, copies, n, k), _random(device, copies, rows, k)
    outputs = inputs.new_empty(copies, rows, n)

    def work():
        for own in weights:
            if copies == 1:
                torch.mm(inputs[0], own[0].mT, out=outputs[0])
            else:
                torch.bmm(inputs, own.mT, out=outputs)

    return _median_ms(work, device) / turns


def matmul_ms(shape, device):
    """Of a `curve.Shape`, with its weights read from the device's memory."""
    turns = ceil_div(CYCLED_BYTES, shape.copies * shape.n * shape.k * BF16_BYTES)
    return _cycled_ms(*shape, device, min(turns, _MOST_CYCLED))


def flops_a_second(device):
    side = LARGE_SIDE
    return 2 * side**3 / _cycled_ms(1, side, side, side, device, turns=4) * 1e3


def release():
    """Gives the GPU's memory back, for whatever is timed next."""
    torch.cuda.empty_cache()
