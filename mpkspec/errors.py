"""The errors that reach a user, each with the exit status that the command line gives it."""

import difflib
from collections.abc import Iterable


class MpkspecError(Exception):
    """Base of every error that mpkspec raises on purpose."""

    exit_status = 1

    def report(self) -> str:
        return f"error: {self}"


class InputError(MpkspecError, ValueError):
    """A spec, checkpoint, prompt or option is wrong. Nothing has run."""

    exit_status = 2


class RunError(MpkspecError, RuntimeError):
    """The input was accepted, but compiling or running it failed."""


def suggest(word: str, known: Iterable[str], label: str = "choices") -> str:
    """A help line for a name that is not among `known`."""
    names = sorted(set(known))
    if close := difflib.get_close_matches(word, names, n=1, cutoff=0.7):
        return f"did you mean `{close[0]}`?"
    if not names:
        return f"there are no {label} here"
    shown = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
    return f"the {label} are: {shown}"


def printable(text: str) -> str:
    """`text` with each control character but newline and tab replaced by one visible symbol."""
    return "".join(
        chr(0x2400 + ord(c)) if c < " " and c not in "\n\t" else "?" if "\x7f" <= c < "\xa0" else c
        for c in text
    )


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count:.0f} B"
