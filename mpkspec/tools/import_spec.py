"""Makes a spec from a Hugging Face config, and shows it to be valid before it is written."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mpkspec.checkpoint.as_spec import as_spec, find_config
from mpkspec.checkpoint.overwrite import check_output
from mpkspec.checkpoint.side_files import warn_of_adapter
from mpkspec.errors import InputError
from mpkspec.files import check_writable, read_text, write_file
from mpkspec.lower.pipeline import lower
from mpkspec.schema import limits


@dataclass(frozen=True)
class Imported:
    text: str
    family: str
    parameters: int
    has_checkpoint: bool


def _already_holds(path: Path, text: str) -> bool:
    try:
        return path.is_file() and read_text(path, limits.SPEC_BYTES) == text
    except InputError:
        return False


def _save(path: Path, text: str, force: bool) -> None:
    """A spec that is already there may have been edited by hand."""
    if force or not os.path.lexists(path):
        write_file(path, text)
    elif not _already_holds(path, text):
        raise InputError(
            f"{path} exists, and differs from the imported spec; "
            "name another file, or replace it with `--force`"
        )


def import_spec(
    reference: str,
    output: Path | None,
    family: str | None = None,
    revision: str | None = None,
    ignore: Sequence[str] = (),
    force: bool = False,
) -> Imported:
    if output:
        check_writable(output, family)
    found = find_config(reference, revision)
    source = as_spec(found, output, family, ignore)
    lowered = lower(source)
    if found.repository:
        warn_of_adapter(found.repository)
    if output:
        parents = (parent.path for parent in lowered.spec.sources[1:])
        check_output(output, found.file, *parents, weights=found.checkpoint or found.file)
        _save(output, source.text, force)
    parent = Path(lowered.spec.sources[1].name).stem
    return Imported(source.text, parent, lowered.graph.parameters, found.checkpoint is not None)
