"""Checks of the numbers that a caller gives."""

import reprlib
from numbers import Integral
from typing import Any

from mpkspec.errors import InputError


def shown(value: Any) -> str:
    """A wrong value, short enough for a message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python prints no integer of thousands of digits
        return "a huge number"


def as_python(value: Any) -> Any:
    """NumPy's and torch's numbers and arrays as Python's numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_whole(number: Any) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)


def check_count(what: str, count: Any, most: int) -> int:
    if not is_whole(count) or not 1 <= count <= most:
        raise InputError(f"{what} must be a whole number from 1 to {most:,}, not {shown(count)}")
    return int(count)
