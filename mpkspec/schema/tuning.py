"""The `schedule:` section: choices that change how fast a model runs, and not what it computes."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

from pydantic import Field, field_validator

from mpkspec.schema import limits
from mpkspec.schema.validation import Section, not_a_flag
from mpkspec.schema.yaml_tree import BROKEN, Node


def _stand_in(number: int) -> Callable[[], int]:
    """For a setting whose default depends on the model, so that the JSON Schema states none.

    Only a bare `Tuning()` has this number. A model runs with `Lowered.tuning`, in which
    lower/schedule/defaults.py has filled each gap that the spec leaves.
    """
    return lambda: number


class Tuning(Section):
    """How the kernel is scheduled. `mpkspec tune` searches these, and writes the best."""

    handoff: Literal["data", "counters"] = Field(
        default="data",
        description="How a decode step's tasks wait: by polling their input, or a counter.",
    )
    ring_tiles: int = Field(
        default=12, ge=3, le=13, description="The most 16 kB tiles in each SM's shared memory."
    )
    register_tiles: int = Field(
        default_factory=_stand_in(6),
        ge=0,
        le=8,
        description="The most tiles that wait in registers for their input. The default depends "
        "on the model.",
    )
    tiles_in_flight: int = Field(
        default_factory=_stand_in(3),
        ge=1,
        le=13,
        description="The tiles that each SM loads at once. More delay each hand-off. The default "
        "depends on the model.",
    )
    prefetch_tiles: int = Field(
        default_factory=_stand_in(16),
        ge=0,
        le=64,
        description="The tiles that each SM pulls into L2 once its ring is full. The default "
        "depends on the model.",
    )
    prefetch_gap_cycles: int = Field(
        default=1200, ge=0, le=100_000, description="The clock cycles between two such prefetches."
    )
    attention_parts: int | None = Field(
        default=None,
        ge=1,
        le=64,
        description="The most SMs that share one head's short context. `null` goes by its size.",
    )
    long_from: int | None = Field(
        default=None,
        ge=1,
        le=limits.SIZE,
        description="The context from which heads that share a KV head also share their reads of "
        "it. `null` goes by its size.",
    )

    _no_flags = field_validator("*", mode="before")(not_a_flag)

    def but(self, **changes: Any) -> Self:
        return self.model_validate(self.model_dump() | changes)


def merged_tuning(chain: Sequence[Node]) -> Tuning:
    """Key by key, from files that have been validated. The first wins."""
    given: dict[str, Node] = {}
    for root in reversed(chain):
        if section := root.get("schedule"):
            given = {} if section.value is None else given | root.entries("schedule")
    return Tuning(**{key: node.plain() for key, node in given.items() if node.value is not BROKEN})
