"""The errors that reach a user, each with the exit status that the command line gives it."""

import bisect
import difflib
from collections.abc import Iterable

_BIDI_CONTROLS = (*range(0x202A, 0x202F), *range(0x2066, 0x206A))  # they reorder what follows
_SYMBOLS = {
    **{code: 0x2400 + code for code in range(0x20) if chr(code) not in "\n\t"},
    **dict.fromkeys((*range(0x7F, 0xA0), 0x2028, 0x2029, *_BIDI_CONTROLS), ord("?")),
}


class MpkspecError(Exception):
    """Base of every error that mpkspec raises on purpose."""

    exit_status = 1

    def report(self) -> str:
        return f"error: {self}"


class InputError(MpkspecError, ValueError):
    """A spec, checkpoint, prompt or option is wrong. Nothing has run."""

    exit_status = 2


class FieldError(InputError):
    """One part of a request is wrong. `field` is its path, such as `messages[0].content`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field, self.problem = field, problem

    def __str__(self) -> str:
        return f"`{self.field}` {self.problem}"


class RunError(MpkspecError, RuntimeError):
    """The input was accepted, but compiling or running it failed."""


def suggest(word: str, known: Iterable[str], label: str = "choices") -> str:
    """A help line for a name that is not among `known`."""
    names = sorted(set(known))
    at = bisect.bisect(names, word)
    nearby = names[max(0, at - 250) : at + 250]  # a model may have 200,000 tensors
    if close := difflib.get_close_matches(word, nearby, n=1, cutoff=0.7):
        return f"did you mean `{close[0]}`?"
    if not names:
        return f"there are no {label} here"
    shown = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
    return f"the {label} are: {shown}"


def printable(text: str) -> str:
    """`text` with each control character but newline and tab replaced by one visible symbol."""
    return text.translate(_SYMBOLS)


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count:.0f} B"
