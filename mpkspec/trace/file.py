"""Reads and writes trace files: a zip of one JSON manifest and NumPy arrays, never a pickle."""

import io
import json
import math
import zipfile
import zlib
from dataclasses import MISSING, fields
from pathlib import Path
from tokenize import TokenError
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from mpkspec.errors import InputError, format_bytes
from mpkspec.files import replacing
from mpkspec.ir.program import Events, Tasks
from mpkspec.ir.values import Array
from mpkspec.json_files import parse_json
from mpkspec.trace.format import FORMAT, VERSION, Manifest, Steps, Timeline, Trace
from mpkspec.trace.loading.consistency import inconsistency
from mpkspec.trace.loading.migration import migrated
from mpkspec.trace.log import Log, Requests

_MOST_BYTES = 1_000_000_000  # unpacked
_MOST_GROWTH, _SMALL_BYTES = 100, 20_000_000  # of a file as it unpacks, unless it stays small
_MOST_KINDS = 16
_MOST_MANIFEST_BYTES = 100_000_000
_MANIFEST = "manifest.json"

Arrays = TypeVar("Arrays", Tasks, Events, Steps, Log, Requests)


def _member(folder: str, group: type, name: str) -> str:
    return f"{folder}{group.__name__.lower()}.{name}.npy"


def _write_group(archive: zipfile.ZipFile, folder: str, group: Any) -> None:
    for field in (field for field in fields(group) if field.type is Array):
        data = np.ascontiguousarray(getattr(group, field.name), "<i8")
        with archive.open(_member(folder, type(group), field.name), "w") as member:
            np.lib.format.write_array(member, data, (1, 0), allow_pickle=False)


def save_trace(trace: Trace, path: Path) -> None:
    with (
        replacing(path) as temporary,
        zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        # With json's escapes, since a file's name need not be valid Unicode.
        archive.writestr(_MANIFEST, json.dumps(trace.manifest.model_dump(), separators=(",", ":")))
        for number, timeline in enumerate(trace.timelines):
            for group in (timeline.tasks, timeline.events, timeline.steps, timeline.log):
                _write_group(archive, f"{number}/", group)
        _write_group(archive, "", trace.requests)


def _unpack(archive: zipfile.ZipFile, name: str) -> bytes:
    """No more than the size that the zip states, which `archive.read` checks only afterwards."""
    info = archive.getinfo(name)
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others ignore a size
        raise ValueError(f"{name} is compressed, but not by deflate")
    with archive.open(info) as member:
        return member.read(info.file_size)


def _read_array(archive: zipfile.ZipFile, name: str) -> Array:
    """Checks the header against the data, so that a false shape allocates nothing."""
    stream = io.BytesIO(data := _unpack(archive, name))
    np.lib.format.read_magic(stream)
    try:
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
    except (SyntaxError, TokenError, TypeError):
        raise ValueError(f"{name} has a bad header") from None
    if dtype != "<i8" or fortran_order or math.prod(shape) * 8 != len(data) - stream.tell():
        raise ValueError(f"{name} is not the array of int64 that its header describes")
    return np.frombuffer(data, dtype, offset=stream.tell()).reshape(shape)


def _read_group(
    archive: zipfile.ZipFile, folder: str, group: type[Arrays], **arrays: Any
) -> Arrays:
    for field in (field for field in fields(group) if field.type is Array):
        member = _member(folder, group, field.name)
        if field.default_factory is MISSING or member in archive.namelist():
            arrays[field.name] = _read_array(archive, member)
    return group(**arrays)


def _read_manifest(archive: zipfile.ZipFile, path: Path) -> Manifest:
    data: Any = None
    if (
        _MANIFEST in archive.namelist()
        and archive.getinfo(_MANIFEST).file_size <= _MOST_MANIFEST_BYTES
    ):
        data = parse_json(_unpack(archive, _MANIFEST).decode(), f"{path}/{_MANIFEST}")
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise InputError(f"{path} is a zip file, but not an mpkspec trace")
    if type(version := data.get("version")) is int and version > VERSION:
        raise InputError(
            f"{path} has trace format {version}, "
            f"and this mpkspec reads format {VERSION}; upgrade mpkspec"
        )
    try:
        return migrated(Manifest.model_validate(data))
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _read(archive: zipfile.ZipFile, path: Path) -> Trace:
    most_bytes = min(_MOST_BYTES, max(_SMALL_BYTES, _MOST_GROWTH * path.stat().st_size))
    if sum(member.file_size for member in archive.infolist()) > most_bytes:
        most = format_bytes(most_bytes)
        raise InputError(f"{path} unpacks to more than {most}, the limit for a file of its size")
    manifest = _read_manifest(archive, path)
    if len(manifest.kinds) > _MOST_KINDS:
        raise InputError(f"{path} has more than the limit of {_MOST_KINDS} buckets")
    timelines = (
        Timeline(
            manifest.seen_from(kind),
            kind,
            _read_group(archive, f"{number}/", Tasks, ranks=manifest.ranks),
            _read_group(archive, f"{number}/", Events),
            _read_group(archive, f"{number}/", Steps),
            _read_group(archive, f"{number}/", Log),
        )
        for number, kind in enumerate(manifest.kinds)
    )
    trace = Trace(manifest, tuple(timelines), _read_group(archive, "", Requests))
    if problem := inconsistency(trace):
        raise ValueError(problem)
    return trace


def looks_like_trace(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"PK\3\4"
    except OSError:
        return False


def load_trace(path: Path) -> Trace:
    try:
        with zipfile.ZipFile(path) as archive:
            return _read(archive, path)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError) as error:
        if not looks_like_trace(path):
            raise InputError(f"{path} is not an mpkspec trace; `run --trace` writes one") from None
        raise InputError(f"{path} is cut short or damaged: {error}") from None
