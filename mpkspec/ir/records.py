"""The records and constants that Python and CUDA share, from which the C++ is generated."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mpkspec.schema import limits

STEP_EVENT = 0  # signalled by the last task of a step, and awaited by every SM before its first
EVENT_WORDS = 32  # a counter has a cache line to itself
SHARED_EVENT = 1 << 31  # added to an event that a task signals on every rank
FETCH_MATRIX, FETCH_HISTORY, FETCH_EXPERT = 1, 2, 3
FETCH_BLOCK = 4  # the history of a drafter's block, whose rows all see each other
ROWS_OF_STEP, ROWS_OF_OUTPUTS, ROWS_OF_PAIRS = 0, 1, 2
# Waiting for a task's event, for the last step, for a tile, or for an input that is polled.
FAULT_EVENT, FAULT_STEP, FAULT_RING, FAULT_DATA = 1, 2, 3, 4
FAULT_MASK = 5  # waiting for the host, which is no fault of the kernel
EXTENTS, EXTENT_SHIFT = 16, 28  # of the pool of pages, and where a page's number names its extent
CANDIDATE_COLUMNS = 8  # that shortlist() writes for each segment of the vocabulary

# The columns of the table that sorts a step's (row, choice) pairs by expert. Row i describes the
# i-th pair in sorted order,
PAIR_EXPERT, PAIR_WEIGHT, PAIR_ROW, PAIR_POSITION = range(4)
PAIR_PLACE = 4  # where the i-th pair in the rows' own order went,
GROUP_EXPERT, GROUP_FIRST, GROUP_ROWS = 5, 6, 7  # and the i-th run of pairs that share a matmul.
PAIR_COUNT, PAIR_GROUPS = 8, 9  # Row 0 also counts the sorted rows, with gaps, and the runs.
PAIR_COLUMNS, PAIR_STRIDE = 10, 64

_DTYPES = {"u32": "<u4", "float": "<f4"}


@dataclass(frozen=True)
class Field:
    c_type: "str | Record"  # u32, float, u64, a pointer or another record
    name: str
    comment: str = ""
    count: int | None = None

    @property
    def type_name(self) -> str:
        return self.c_type if isinstance(self.c_type, str) else self.c_type.name

    @property
    def dtype(self) -> Any:
        is_plain = isinstance(self.c_type, str)
        return _DTYPES.get(self.type_name, "<u8") if is_plain else self.c_type.dtype  # type: ignore[union-attr]


@dataclass(frozen=True)
class Record:
    name: str
    comment: str
    fields: tuple[Field, ...]

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        members = [(f.name, f.dtype, (f.count,) if f.count else ()) for f in self.fields]
        return np.dtype(members, align=True)

    def cuda(self) -> list[str]:
        lines = [f"// {self.comment}", f"struct {self.name} {{"]
        for field in self.fields:
            count = f"[{field.count}]" if field.count else ""
            comment = f"  // {field.comment}" if field.comment else ""
            lines.append(f"  {field.type_name} {field.name}{count};{comment}")
        return [*lines, "};", f"static_assert(sizeof({self.name}) == {self.dtype.itemsize});"]


def task_record(signals: int, operands: int) -> Record:
    fields = (
        Field("u32", "kind"),
        Field("u32", "op"),
        Field("u32", "first", "the units [first, last) of its op"),
        Field("u32", "last"),
        Field("u32", "wait_event"),
        Field("u32", "wait_count", "signals a step that the event gets; 0 for no wait"),
        Field("u32", "signal_count"),
        Field("u32", "signal", "events", signals),
        Field("u32", "operand", "offsets in units of ALIGN_BYTES, and numbers", operands),
    )
    return Record("Task", "One SM's share of an op.", fields)


ONE_ROW_FETCH = Record(
    "Fetch",
    "What the loader streams for a task.",
    (
        Field("u32", "source", "a FETCH_ constant, or 0 for nothing"),
        Field("u32", "offset", "into the weights or a page, in units of ALIGN_BYTES"),
        Field("u32", "first"),
        Field("u32", "last"),
        Field("u32", "unit_bytes", "a block of the matrix, or a head's share of a page"),
        Field("u32", "group", "blocks multiplied together, or units to a KV head"),
        Field("u32", "panel_bytes", "a block's share of a panel"),
        Field("u32", "tile_bytes"),
        Field("u32", "page_group"),
        Field("u32", "window", "the tokens that one sees, or 0 for all"),
        Field("u32", "splits", "units that share out the tokens"),
        Field("u32", "expert_stride", "from one expert's matrix to the next, in ALIGN_BYTES"),
        Field("u32", "choice", "where the chosen expert is, in words of the activations"),
        Field("u32", "event", "whose one signal says that it has been chosen"),
    ),
)
MANY_ROWS_FETCH = Record(
    "Fetch",
    "What the dispatcher makes a task's jobs from.",
    (
        Field("u32", "source", "a FETCH_ constant, or 0 for no jobs"),
        Field("u32", "offset", "into the weights or a page, in units of ALIGN_BYTES"),
        Field("u32", "worker", "this task's number in its op's pool"),
        Field("u32", "workers"),
        Field("u32", "event", "after which the input, or this step's KV, may be read"),
        Field("u32", "event_count", "signals a step that it gets"),
        Field("u32", "blocks", "from here on, for a matmul"),
        Field("u32", "cluster", "adjacent workers that take the same rows"),
        Field("u32", "block_bytes"),
        Field("u32", "strips", "of a block"),
        Field("u32", "band_blocks", "that multiply the same strips of the input"),
        Field("u32", "slice_strips"),
        Field("u32", "slice_bytes"),
        Field("u32", "input", "in units of ALIGN_BYTES"),
        Field("u32", "input_rows", "that its buffer has room for"),
        Field("u32", "row_set", "a ROWS_OF_ constant"),
        Field("u32", "first_partial", "the op's first slot of partial sums"),
        Field("u32", "expert_stride", "from one expert's matrix to the next, in ALIGN_BYTES"),
        Field("u32", "pairs", "their table, in units of ALIGN_BYTES"),
        Field("u32", "pairs_event", "after which that table may be read"),
        Field("u32", "pairs_event_count"),
        Field("u32", "page_group", "from here on, for attention"),
        Field(
            "u32", "window", "the tokens that one sees, or 0 for all; or the most rows of a block"
        ),
        Field("u32", "kv_heads"),
        Field("u32", "group", "query heads to a KV head"),
        Field("u32", "bundles", "of those, for a row that decodes"),
        Field("u32", "slab_bytes"),
        Field("u32", "prefill_slabs", "in a tile of the ring of inputs"),
        Field("u32", "decode_slabs", "in a tile of either ring"),
        Field("u32", "prefill_queries", "in a job"),
        Field("u32", "prefill_passes"),
    ),
)
TASK_TIMES = Record(
    "TaskRecord",
    "One run of a task, by the low word of the global timer.",
    (
        Field("u32", "began_ns", "it began to wait"),
        Field("u32", "ready_ns", "its inputs were ready"),
        Field("u32", "starved_ns", "how long it then waited for tiles"),
        Field("u32", "ended_ns"),
    ),
)
EXIT = Record(
    "Exit",
    "How an SM left the kernel.",
    (
        Field("u32", "fault", "the FAULT_ constant of a deadline that it missed, or 0"),
        Field("u32", "step", "that it was in, within the launch"),
        Field("u32", "index", "of the task"),
        Field("u32", "signals", "that it sent in the launch"),
        Field("u64", "ended_ns"),
    ),
)
OPTION_MEMORY = Record(
    "OptionMemory",
    "What the options of sampling need. Each is null until a request does.",
    (
        Field("Penalties*", "penalties", "by slot"),
        Field("float*", "adjusted", "[MAX_SEQUENCES outputs, vocabulary]: logits to sample from"),
        Field("const Mask*", "masks", "[COMMAND_SLOTS, MAX_SEQUENCES orders], in host memory"),
        Field("Logprobs*", "logprobs", "as the ring of results, but by output"),
    ),
)
LAUNCH = Record(
    "Launch",
    "What one rank runs with.",
    (
        Field("const Task*", "tasks", "each SM's queue in turn"),
        Field("const Fetch*", "fetches", "one for each task"),
        Field("const u32*", "queue_start", "[SMs + 1]"),
        Field("const char*", "weights"),
        Field("char*", "activations"),
        Field("u32*", "events", "zero at launch"),
        Field("u32*", "arrivals", "likewise: the parts of each split context that have ended"),
        Field("float*", "partial_sums", "likewise: [SMs] slots, for matmuls whose K is split"),
        Field("Step*", "steps", "the tables of the even steps, and of the odd"),
        Field("Sequence*", "sequences", "by slot"),
        Field("u32*", "page_tables", "[slots, PAGE_GROUPS, table_pages]"),
        Field("Cursor*", "cursor"),
        Field("const Command*", "commands", "a ring, in host memory"),
        Field("const u32*", "commands_written", "in host memory"),
        Field("u32*", "results", "[COMMAND_SLOTS, COMMAND_STEPS, MAX_SEQUENCES], in host memory"),
        Field("float*", "logits", "[COMMANDS_AHEAD * MAX_SEQUENCES, vocabulary], once asked for"),
        Field("TaskRecord*", "task_records", "[traced_steps, task_count]"),
        Field("u64*", "step_ends_ns", "[traced_steps]"),
        Field("u32*", "choices", "the experts chosen: [choice_steps, ROWS, CHOICES]"),
        Field("Exit*", "exits", "[SMs], in host memory"),
        Field("char*", "extents", "of the pool of pages", EXTENTS),
        Field("char*", "rank_activations", "these two are every rank's", limits.RANKS),
        Field("u32*", "rank_events", "", limits.RANKS),
        Field("u32", "rank"),
        Field("u32", "sms"),
        Field("u64", "deadline_ns", "for any one wait"),
        Field("u64", "copy_bytes", "of each of the two copies of polled activations"),
        Field("u32", "bucket", "whose commands it takes"),
        Field("u32", "commands_at_launch", "that had been written"),
        Field("u32", "table_pages"),
        Field("u32", "max_steps"),
        Field("u32", "steps_before", "of this bucket, in earlier launches"),
        Field("u32", "traced_steps", "the latest that are kept; 0 turns tracing off"),
        Field("u32", "choice_steps", "likewise, for `choices`"),
        Field("u32", "task_count"),
        Field("u32", "tiles_in_flight"),
        Field("u32", "op_count"),
        Field("u32", "prefetch_bytes", "how far past the ring to pull weights into L2"),
        Field("u32", "prefetch_gap_cycles"),
        Field("u32", "zero", "which the compiler cannot know"),
        Field("const OptionMemory*", "option_memory"),
        Field("u32*", "histories", "[slots, HISTORY_TOKENS], where drafts are looked up"),
        Field("u32", "forced_tokens", "that each round gives, for a benchmark; or 0"),
    ),
)
