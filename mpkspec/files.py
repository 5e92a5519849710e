"""Reading text as people save it, writing files whole or not at all, and finding shipped data."""

import codecs
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from mpkspec.errors import InputError, RunError, format_bytes

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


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
