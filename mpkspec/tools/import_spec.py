"""Makes a spec from a Hugging Face config, and shows it to be valid before it is written."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mpkspec.checkpoint.as_spec import as_spec, find_config
from mpkspec.files import check_writable, write_file
from mpkspec.lower.pipeline import lower


@dataclass(frozen=True)
class Imported:
    text: str
    family: str
    parameters: int
    has_checkpoint: bool


def import_spec(
    reference: str,
    output: Path | None,
    family: str | None = None,
    revision: str | None = None,
    ignore: Sequence[str] = (),
) -> Imported:
    if output:
        check_writable(output, family)
    found = find_config(reference, revision)
    source = as_spec(found, output, family, ignore)
    lowered = lower(source)
    if output:
        check_writable(output, found.file, *(parent.path for parent in lowered.spec.sources[1:]))
        write_file(output, source.text)
    parent = Path(lowered.spec.sources[1].name).stem
    return Imported(source.text, parent, lowered.graph.parameters, found.checkpoint is not None)
