"""A step's time over its bound, from one row to the most, beside cuBLAS's matmuls alone.

A step of N rows is the prefill of N tokens, timed to its token, so the launch counts too. Its
bound is the larger of its bytes' time and its FLOPs' time.
"""

import statistics
from collections import Counter, defaultdict
from functools import partial
from typing import NamedTuple

from benchmarks import kernels
from benchmarks.subject import EXPERTS_9_GIB, QWEN
from benchmarks.table import Stage, Table
from mpkspec.ir import expr
from mpkspec.ir.bucket import MANY_ROWS, MOST_ROWS
from mpkspec.ir.cost import row_flops
from mpkspec.ir.layout import ceil_div
from mpkspec.tools.bench.batch import chosen_experts, count_distinct
from mpkspec.tools.bench.timing import Timing, random_prompt

MOST_RISE = 0.15  # of the ratio, for one more row
_EDGES = (1, *MANY_ROWS.values(), 256, 512)  # of the buckets, and of a matmul's tiles of rows
_BETWEEN = (4, 8, 32, 64, 192, 384, 768, 1024, 1536)
ROWS = sorted({*_BETWEEN, *_EDGES, *(edge + 1 for edge in _EDGES if edge < MOST_ROWS)})


class Shape(NamedTuple):
    """`copies` matrices [n, k], each times `rows` rows."""

    copies: int
    rows: int
    n: int
    k: int


def matmul_shapes(graph, rows, experts):
    """How often a step has each. Matrices with one input are joined, as q, k and v usually are.

    A route's rows are dealt evenly to the distinct experts that were chosen.
    """
    dots = [node for node in expr.walk(*graph.definitions.values()) if isinstance(node, expr.Dot)]
    joined, head = defaultdict(list), dots.pop().tensor
    for dot in (dot for dot in dots if not dot.expert or dot.expert.index == 0):
        joined[dot.arg, dot.expert].append(dot.tensor.shape)
    shapes = Counter([Shape(1, 1, *head.shape)])  # only the last row has logits
    copies = round(statistics.fmean(experts.values())) if experts else 1
    for (_, expert), matrices in joined.items():
        n, k = sum(n for n, _ in matrices), matrices[0][1]
        if expert:
            pairs = rows * expert.value.size // 2  # a route has each choice and its weight
            shapes[Shape(copies, ceil_div(pairs, copies), n, k)] += 1
        else:
            shapes[Shape(1, rows, n, k)] += 1
    return shapes


def step_flops(graph, rows):
    """Without the last row's logits. Each row attends to itself and to those before it."""
    matmuls, attention = row_flops(graph)
    return rows * matmuls + attention * rows * (rows + 1) // 2


def _steps(rig, subject):
    """For each count of rows: the bucket, the times beside the floor, and the distinct experts."""
    lowered, engine = subject.lowered(), rig.model(subject)._engine
    prompt = random_prompt(lowered, max(ROWS))
    runs_ms = {rows: rig.first_token_runs_ms(subject, prompt[:rows]) for rows in ROWS}
    if engine.backend.most_rows < max(ROWS):
        raise MemoryError(f"a step holds only {engine.backend.most_rows} rows here")
    chosen = chosen_experts(engine, prompt, 0) if lowered.plan.choices else None
    for rows, own_ms in runs_ms.items():
        experts = None if chosen is None else count_distinct(lowered, chosen[None, :rows])
        timing = Timing(rows, rows, 1, 0, own_ms, statistics.median(own_ms), experts)
        yield engine.backend.bucket_for(rows).name, rig.beside_floor(subject, timing), experts


def measure(rig, subject):
    from benchmarks import cublas  # torch is slow to import, and most tables do without it

    steps, graph = list(_steps(rig, subject)), subject.lowered().undivided
    rig.unload()
    flops_a_second, ratios = cublas.flops_a_second(rig.runs_on), {}
    for bucket, timed, experts in steps:
        rows, shapes = timed.batch, matmul_shapes(graph, timed.batch, experts)
        bounds_ms = {
            "bytes": timed.floor_ms,
            "FLOPs": step_flops(graph, rows) / flops_a_second * 1e3,
        }
        bound_by = max(bounds_ms, key=bounds_ms.get)
        ratios[rows] = timed.ms_per_step / bounds_ms[bound_by]
        row = {
            "rows": rows,
            "bucket": bucket,
            "ms": timed.ms_per_step,
            "runs_ms": timed.runs_ms,
            "bound_ms": bounds_ms[bound_by],
            "bound_by": bound_by,
            "ratio": ratios[rows],
            "distinct_experts": timed.distinct_experts,
            "cublas_ms": sum(n * cublas.matmul_ms(s, rig.runs_on) for s, n in shapes.items()),
            "tflops": flops_a_second / 1e12,
        }
        if rows - 1 in ratios:
            rise = ratios[rows] / ratios[rows - 1] - 1
            row |= {"rise": rise, "met": rise <= MOST_RISE}
        yield row
    cublas.release()


CURVE = Table(
    "curve",
    (QWEN, EXPERTS_9_GIB),
    measure,
    partial(kernels.for_request, prompt_tokens=MOST_ROWS, new_tokens=2),
    stage=Stage.TORCH,
)
