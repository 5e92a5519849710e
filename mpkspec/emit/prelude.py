"""The constants and records that Python and CUDA share, as a kernel's source begins with them."""

from dataclasses import asdict

from mpkspec.emit.resources import EVEN_REGISTERS, Resources
from mpkspec.ir import drafting, layout, penalties, records, step_tables
from mpkspec.ir.cores.matmul import Matmul
from mpkspec.ir.gpu import Gpu
from mpkspec.ir.program import Program

_LAYOUT = (
    *("WARPS", "STRIP_K", "BLOCK_ROWS", "TILE_BYTES", "ALIGN_BYTES", "SLAB_TOKENS"),
    *("PAGE_TOKENS", "MAX_SEQUENCES", "PIECE_ROWS", "PREFILL_QUERIES", "PREFILL_DIMS", "THIN_ROWS"),
    *("WIDE_QUERIES", "MOST_SLAB_BYTES", "MEMORY_BOUND_ROWS", "MOST_RUN_ROWS"),
    *("MOST_K_PARTS", "LEAST_PART_STRIPS"),
)


def _constants(c_type: str, numbers: dict[str, int]) -> list[str]:
    suffix = "u" * (c_type == "u32")
    return [
        f"[[maybe_unused]] constexpr {c_type} {name} = {n}{suffix};" for name, n in numbers.items()
    ]


def layout_constants() -> list[str]:
    return _constants("int", {name: getattr(layout, name) for name in _LAYOUT})


def _numbers_of(module: object, *but: str) -> dict[str, int]:
    names = (name for name in vars(module) if name.isupper() and name not in but)
    return {name: n for name in names if type(n := getattr(module, name)) is int}


def fetch_record(program: Program) -> records.Record:
    return records.ONE_ROW_FETCH if program.bucket.rows == 1 else records.MANY_ROWS_FETCH


def prelude(program: Program, gpu: Gpu, task: records.Record, resources: Resources) -> list[str]:
    plan, bucket = program.plan, program.bucket
    vocabulary = plan.graph.source.logits.size
    sizes = {
        "ROWS": bucket.rows,
        "CHUNKS": bucket.chunks,
        "DECODE_PARTS": max(1, plan.decode_parts),
        "PIECES": step_tables.most_pieces(bucket.rows, plan.decode_parts),
        "HAS_LARGE_HEADS": int(any(c.is_wide or c.prefill_passes > 1 for c in plan.state_places)),
        "HALVES_SLABS": int(any(c.tile_bytes < c.slab_bytes for c in plan.state_places)),
        "HAS_BANDS": int(any(isinstance(o.core, Matmul) and o.core.band_blocks for o in plan.ops)),
        "POLLS": int(bucket.polls),
        "VERIFIES": int(bucket.verifies),
        "CHOICES": plan.choices,
        "RANKS": plan.ranks,
        "PAGE_GROUPS": plan.page_groups,
        "VOCABULARY": vocabulary,
        "SEGMENT": layout.SEGMENT,
        "LISTED": layout.LISTED,
        "EVEN_REGISTERS": EVEN_REGISTERS,
        **{name.upper(): size for name, size in asdict(resources).items()},
        **gpu.constants,
    }
    shared = (
        *(step_tables.SAMPLING, step_tables.SEQUENCE, step_tables.ORDER, step_tables.GRANT),
        *(step_tables.COMMAND_HEAD, step_tables.command_record(plan.page_groups)),
        *(step_tables.CURSOR, step_tables.STEP_HEAD, step_tables.ROW, step_tables.CHUNK),
        *(step_tables.OUTPUT, step_tables.PIECE, step_tables.LOGPROBS),
        *(step_tables.mask_record(vocabulary), penalties.penalties_record(vocabulary)),
        records.OPTION_MEMORY,
        step_tables.step_record(bucket.rows, plan.decode_parts),
        *(task, fetch_record(program), records.TASK_TIMES, records.EXIT, records.LAUNCH),
    )
    return [
        f"// The {bucket.name} step of a model, as mpkspec emitted it.",
        *['#define HANDOFF_SCOPE "sys"'] * (plan.ranks > 1),
        '#include "base/ptx.cuh"',
        "",
        *layout_constants(),
        *_constants("u32", _numbers_of(records) | _numbers_of(step_tables, *_LAYOUT, "SEGMENT")),
        *_constants("u32", _numbers_of(penalties)),
        *_constants("u32", _numbers_of(drafting, "REJECTED")),
        *_constants("int", sizes | {"REJECTED": drafting.REJECTED}),
        *_constants("u64", {"PAGE_BYTES": plan.page_bytes}),
        *(line for record in shared for line in ("", *record.cuda())),
        "",
    ]
