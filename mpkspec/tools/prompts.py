"""Prompts as the command line takes them."""

import json
import re
from pathlib import Path

from mpkspec.errors import InputError
from mpkspec.files import read_text

_MOST_BYTES = 100_000_000


def parse_token_ids(text: str) -> list[int]:
    words = re.findall(r"[^\s,]+", text.strip().removeprefix("[").removesuffix("]"))
    for word in words:
        if not re.fullmatch(r"[-+]?[0-9]{1,30}", word):
            raise InputError(f"`{word[:40]}` is not a token id; write whole numbers, like 1,2,3")
    return [int(word) for word in words]


def _json_prompt(line: str, place: str) -> str | list[int]:
    try:
        given = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: bad JSON: {getattr(error, 'msg', error)}") from None
    if isinstance(given, dict):
        if extra := [key for key in given if key != "prompt"]:
            raise InputError(f"{place}: unknown key `{extra[0][:40]}`; the only key is `prompt`")
        given = given.get("prompt")
    if not isinstance(given, str | list):
        raise InputError(f'{place}: expected text, a list of token ids, or {{"prompt": ...}}')
    return given


def read_prompts(path: Path) -> list[str | list[int]]:
    """One to a line, as text or, in a `.jsonl` file, as JSON. Blank lines are skipped."""
    if path.suffix.lower() == ".json":
        raise InputError(
            f"{path} is named as JSON, but prompts go one to a line; "
            "use a `.jsonl` file for JSON lines, or a `.txt` file for text"
        )
    lines = [(n, s) for n, s in enumerate(read_text(path, _MOST_BYTES).split("\n"), 1) if s.strip()]
    if not lines:
        raise InputError(f"{path} holds no prompts")
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return [_json_prompt(line, f"{path}:{number}") for number, line in lines]
    return [line for _, line in lines]
