"""Reading text as people save it, writing files whole or not at all, and finding shipped data."""

import codecs
import json
import logging
import os
import re
import shutil
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from mpkspec.errors import InputError, RunError, format_bytes

_JSON_BYTES = 100_000_000
_JSON_VALUES = 2_000_000  # an index of 200,000 tensors and their scales has 400,000
_JSON_DEPTH = 64
_LOCATED_CHARACTERS = 2_000_000  # the largest config. In longer JSON, keys get no line numbers
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)

KeyPath = tuple[str, ...]

log = logging.getLogger("mpkspec")


def shipped(folder: str) -> Path:
    """`cuda` or `specs`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


def expand_home(path: str | Path) -> Path:
    """As in a shell, `~name` stays as it is where there is no such user."""
    try:
        return Path(path).expanduser()
    except (RuntimeError, ValueError):
        return Path(path)


def holds(test: Callable[[], bool]) -> bool:
    """A test such as `path.is_file`, which would raise for a name that is too long."""
    try:
        return test()
    except OSError:
        return False


def read_verbatim(path: Path, limit_bytes: int) -> tuple[str, str]:
    """Text that encodes to the file's bytes, and the encoding: UTF-8 unless a mark names one."""
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit_bytes:
        raise InputError(f"{path} is larger than the limit of {format_bytes(limit_bytes)}")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        name = encoding[: len("utf-16")].upper()
        raise InputError(
            f"{path}:{line}: this is not {name} text; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise InputError(f"{path} has NUL bytes, as UTF-16 without a mark does; save it as UTF-8")
    return text, encoding


def read_text(path: Path, limit_bytes: int) -> str:
    """The file's text with LF line ends, and without a byte order mark."""
    return normalised(read_verbatim(path, limit_bytes)[0])


def normalised(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def is_nested_beyond(value: Any, depth: int) -> bool:
    """Whether its lists and mappings go more than `depth` levels deep, as a circular one's do."""
    level = [value]
    for _ in range(depth + 1):
        inner = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        if not inner:
            return False
        level = [x for item in inner for x in (item.values() if isinstance(item, dict) else item)]
    return True


def parse_json(text: str, name: object, line: int = 1) -> Any:
    """`text` begins at that line of the file `name`. Of a repeated key, the last wins."""
    # Counted in the text, since a parsed value takes thirty times the memory of `[],`.
    if sum(map(text.count, ",[{")) > _JSON_VALUES:
        raise InputError(f"{name} has more than the limit of {_JSON_VALUES:,} JSON values")
    repeats: list[str] = []

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(made := dict(pairs)) < len(pairs) and not repeats:
            repeats.append(Counter(key for key, _ in pairs).most_common(1)[0][0])
        return made

    try:
        data = json.loads(text, object_pairs_hook=mapping)
    except json.JSONDecodeError as error:
        place = f"{name}:{line + error.lineno - 1}:{error.colno}"
        raise InputError(f"{place}: bad JSON: {_json_mistake(error)}") from None
    except ValueError:
        raise InputError(f"{name} holds a number with too many digits") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply") from None
    if is_nested_beyond(data, _JSON_DEPTH):
        raise InputError(f"{name} is nested too deeply")
    if repeats:  # no error, as transformers takes such a file and one on the Hub cannot be mended
        _warn_of_repeat(text, repeats[0], name, line)
    return data


def _json_mistake(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip(", \n")
    if not before and not after:
        return "the file is empty"
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if after.startswith(("}", "]")) and "," in (before[-1:], error.doc[error.pos]):
        return "JSON has no comma before a closing bracket"
    if error.doc.startswith("\t", error.pos):
        return "write a tab inside quotes as \\t"
    return error.msg


def _located_keys(text: str) -> Iterator[tuple[KeyPath, int]]:
    """Each key of valid JSON, with its line counted from 0. `json` keeps no places, but YAML does.

    JSON is YAML, but for tabs and some escapes and characters, which are blanked out here. Nothing
    is found in the rest of what YAML refuses, such as a key on another line than its colon.
    """
    import yaml  # slow to import

    def under(node: yaml.Node | None, path: KeyPath) -> Iterator[tuple[KeyPath, int]]:
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                yield from under(item, (*path, str(index)))
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                inner = (*path, json.loads(text[key.start_mark.index : key.end_mark.index]))
                yield inner, key.start_mark.line
                yield from under(value, inner)

    if len(text) <= _LOCATED_CHARACTERS:
        blanked = re.sub(r"\\.|[^\n -~]", lambda found: " " * len(found[0]), text)
        loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
        with suppress(yaml.YAMLError):
            yield from under(yaml.compose(blanked, loader), ())


def _warn_of_repeat(text: str, key: str, name: object, first_line: int) -> None:
    seen = set()
    for path, line in _located_keys(text):
        if path in seen:
            key, name = path[-1], f"{name}:{first_line + line}"
            break
        seen.add(path)
    quoted = json.dumps(key, ensure_ascii=False)[:80]
    _warn_once(f"{name}: {quoted} is given twice, and the last one counts")


def key_lines(path: Path, inside: str) -> dict[KeyPath, int]:
    """Each key of a valid JSON object, by its path. Those under `inside` also stand at the top."""
    lines = {key: line + 1 for key, line in _located_keys(read_text(path, _JSON_BYTES))}
    return lines | {key[1:]: line for key, line in lines.items() if key[0] == inside and key[1:]}


@cache
def _warn_once(message: str) -> None:
    """A command may read a config several times."""
    log.warning("%s", message)


def read_json(path: Path) -> Any:
    return parse_json(read_text(path, _JSON_BYTES), path)


def read_json_object(path: Path) -> dict[str, Any]:
    if not isinstance(data := read_json(path), dict):
        raise InputError(f"{path} must hold a JSON object")
    return data


def _temporary_beside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.tmp")


def check_writable(path: Path, *inputs: str | Path | None) -> None:
    """Refuses, before any work is done, an output that cannot be written, or that is an input."""
    if any(given and holds(partial(path.samefile, given)) for given in inputs):
        raise InputError(f"{path} is an input of this command; name another file to write")
    if holds(path.is_dir):
        raise InputError(f"{path} is a folder; name a file to write")
    # It would be replaced, not written to. /dev/stdout passes for the file that it is sent to.
    if holds(path.exists) and (not holds(path.is_file) or path.parent.resolve() == Path("/dev")):
        raise InputError(f"{path} is a device or a pipe; name a file to write")
    if not holds(path.parent.is_dir):
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    try:
        with suppress(FileNotFoundError):
            path.lstat()  # fails for a name that the file system cannot hold
        probe = _temporary_beside(path)
        probe.touch()
        probe.unlink()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write, which takes the place of `path` only if all goes well."""
    temporary = _temporary_beside(path)
    try:
        yield temporary
        temporary.replace(path)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            temporary.unlink(missing_ok=True)


def rewrite_file(path: Path, content: bytes) -> None:
    """Keeps the file's mode, any symbolic link to it, and where that is allowed its owner."""
    real = path.resolve()
    with replacing(real) as temporary:
        temporary.touch(0o600)
        temporary.write_bytes(content)
        with suppress(OSError, AttributeError):  # Windows has no chown
            os.chown(temporary, real.stat().st_uid, real.stat().st_gid)
        shutil.copymode(real, temporary)


def write_files(contents: Mapping[Path, str | bytes]) -> None:
    """None takes the place of an old file until all are written."""
    with ExitStack() as written:
        for path, content in contents.items():
            written.enter_context(replacing(path)).write_bytes(
                content.encode(errors="backslashreplace") if isinstance(content, str) else content
            )


def write_file(path: Path, content: str | bytes) -> None:
    write_files({path: content})
