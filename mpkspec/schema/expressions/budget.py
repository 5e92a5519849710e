"""Bounds the work of evaluating, which small expressions multiply through repeats and lists."""

from dataclasses import dataclass
from typing import Any

from mpkspec.schema import limits
from mpkspec.schema.diagnostics import EXHAUSTED, spec_error
from mpkspec.schema.source import Span


def count_entries(value: Any) -> int | None:
    """Of lists and mappings at every depth, or None for too many or too deep."""
    count, level = 0, [value]
    for _ in range(limits.NESTING + 1):
        inner = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not inner:
            return count
        if (count := count + sum(map(len, inner))) > limits.ENTRIES:
            break
        level = [entry for entries in inner for entry in entries]
    return None


@dataclass
class Budget:
    """Counts a unit for each node that is evaluated, and each entry that is built or compared."""

    spent: int = 0

    def spend(self, units: int, span: Span) -> None:
        self.spent += units
        if self.spent > limits.OPERATIONS:
            message = f"this spec's expressions take more than {limits.OPERATIONS:,} operations"
            raise spec_error(EXHAUSTED, span, message, "work out a constant once, under `params`")

    def weighed(self, value: Any, span: Span) -> Any:
        """The value itself, once its entries are paid for."""
        if (count := count_entries(value)) is None:
            message = (
                f"this has more than {limits.ENTRIES:,} entries, "
                f"or is nested more than {limits.NESTING} deep"
            )
            raise spec_error("limit", span, message, "use a shorter list")
        self.spend(count, span)
        return value
