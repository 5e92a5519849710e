"""Makes a spec from a Hugging Face config, and shows it to be valid before it is written."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mpkspec.checkpoint.as_spec import FoundConfig, as_spec, find_config
from mpkspec.checkpoint.overwrite import check_output
from mpkspec.checkpoint.side_files import warn_of_adapter
from mpkspec.errors import InputError
from mpkspec.files import check_writable, read_text, write_file
from mpkspec.lower.draft.model import draft_model
from mpkspec.lower.pipeline import lower
from mpkspec.schema import limits
from mpkspec.schema.config.families import GUIDE, NoFamilyError
from mpkspec.schema.diagnostics import Report
from mpkspec.schema.spec import load_spec
from mpkspec.tools.importing.starting_spec import starting_spec


class StartingSpecError(InputError):
    """No family reads the model. `text` is a starting spec, which has yet to be edited."""

    def __init__(self, message: str, text: str) -> None:
        super().__init__(message)
        self.text = text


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


def _with_starting_spec(
    error: NoFamilyError, found: FoundConfig, output: Path | None
) -> StartingSpecError:
    """A starting spec never replaces a file, which may be the same spec after its edits."""
    text = starting_spec(found, error.nearest, output)
    outcome = f"Wrote a starting spec to {output or 'stdout'}, with what it lacks in comments"
    if output and not os.path.lexists(output):
        write_file(output, text)
    elif output and not _already_holds(output, text):
        outcome = f"{output} is left as it is; name a new file to get a starting spec"
    return StartingSpecError(f"{error.cause}\n  {outcome}\n  {GUIDE} shows how to finish it", text)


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
    try:
        source = as_spec(found, output, family, ignore)
    except NoFamilyError as error:
        raise _with_starting_spec(error, found, output) from None
    is_drafter = load_spec(source, (), Report()).drafter is not None
    lowered = draft_model(source) if is_drafter else lower(source)
    if found.repository:
        warn_of_adapter(found.repository)
    if output:
        parents = (parent.path for parent in lowered.spec.sources[1:])
        check_output(output, found.file, *parents, weights=found.checkpoint or found.file)
        _save(output, source.text, force)
    parent = Path(lowered.spec.sources[1].name).stem
    return Imported(source.text, parent, lowered.graph.parameters, found.checkpoint is not None)
