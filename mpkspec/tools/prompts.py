"""Prompts as the command line takes them."""

import re
from pathlib import Path
from typing import Any

from mpkspec.errors import InputError
from mpkspec.files import read_text
from mpkspec.json_files import parse_json, read_json

_MOST_BYTES = 100_000_000
_MOST_LINES = 1_000_000
_MOST_PROMPTS = 100_000
_MOST_CHARACTERS = 5_000_000  # of a line: about a million tokens
_TOKEN_ID = re.compile(r"[-+]?[0-9]{1,30}")


def parse_token_ids(text: str) -> list[int]:
    words = re.findall(r"[^\s,]+", text.strip().removeprefix("[").removesuffix("]"))
    for word in words:
        if not _TOKEN_ID.fullmatch(word):
            raise InputError(f"`{word[:40]}` is not a token id; write whole numbers, like 1,2,3")
    return [int(word) for word in words]


def _token_id(given: Any, place: str) -> int:
    """Spreadsheets and data frames write 12 as 12.0 or "12"."""
    if type(given) is int:
        return given
    if not _TOKEN_ID.fullmatch(word := str(given).strip().removesuffix(".0")):
        raise InputError(f"{place}: `{word[:40]}` is not a token id; a list holds whole numbers")
    return int(word)


def _messages(given: Any, place: object) -> list[Any]:
    if not (isinstance(given, list) and given and all(isinstance(own, dict) for own in given)):
        raise InputError(f'{place}: expected a list of {{"role": ..., "content": ...}} messages')
    return given


def read_messages(path: Path) -> list[Any]:
    given = read_json(path)
    is_wrapped = isinstance(given, dict) and list(given) == ["messages"]
    return _messages(given["messages"] if is_wrapped else given, path)


def _json_prompt(line: str, path: Path, number: int) -> str | list[Any]:
    place = f"{path}:{number}"
    if line.strip() in ("[", "{"):
        raise InputError(f"{place}: this JSON spans several lines; write one prompt to a line")
    given = parse_json(line, path, number)
    if isinstance(given, dict) and list(given) == ["messages"]:
        return _messages(given["messages"], place)
    if isinstance(given, dict):
        if extra := [key for key in given if key != "prompt"]:
            raise InputError(f"{place}: unknown key `{extra[0][:40]}`; give `prompt` or `messages`")
        given = given.get("prompt")
    if isinstance(given, list):
        return [_token_id(entry, place) for entry in given]
    if not isinstance(given, str):
        raise InputError(f'{place}: expected text, a list of token ids, or {{"prompt": ...}}')
    return given


def _numbered_lines(path: Path) -> list[tuple[int, str]]:
    """Those that are not blank."""
    text = read_text(path, _MOST_BYTES)
    if text.count("\n") > _MOST_LINES:
        raise InputError(f"{path} has more than the limit of {_MOST_LINES:,} lines")
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise InputError(f"{path} holds no prompts")
    if len(lines) > _MOST_PROMPTS:
        raise InputError(f"{path} has more than the limit of {_MOST_PROMPTS:,} prompts")
    for number, line in lines:
        if len(line) > _MOST_CHARACTERS:
            most = f"{_MOST_CHARACTERS:,} characters"
            raise InputError(f"{path}:{number}: this prompt is longer than the limit of {most}")
    return lines


def read_prompts(path: Path) -> list[str | list[Any]]:
    """One to a line, as text or, in a `.jsonl` file, as JSON. Blank lines are skipped."""
    if path.suffix.lower() == ".json":
        raise InputError(
            f"{path} is named as JSON, but prompts go one to a line; "
            "use a `.jsonl` file for JSON lines, or a `.txt` file for text"
        )
    lines = _numbered_lines(path)
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return [_json_prompt(line, path, number) for number, line in lines]
    return [line for _, line in lines]
