"""A config.json as a spec: for `import`, and wherever a checkpoint is given as SPEC."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mpkspec.checkpoint.quantize_section import quantize_section
from mpkspec.checkpoint.repository import (
    CONFIG,
    HUB_ID,
    Folder,
    Hub,
    Repository,
    refuse_weights_file,
)
from mpkspec.checkpoint.side_files import quantisation_of
from mpkspec.errors import InputError
from mpkspec.files import expand_home, holds
from mpkspec.json_files import read_json_object
from mpkspec.schema.config.families import family_for, load_family
from mpkspec.schema.config.spec_text import spec_text
from mpkspec.schema.source import Source
from mpkspec.schema.spec import Reference, shipped_specs

_FILE_SUFFIXES = (".yaml", ".yml", ".json", ".safetensors")

log = logging.getLogger("mpkspec")


@dataclass(frozen=True)
class FoundConfig:
    name: str  # of the model
    origin: str  # as messages show it
    config: dict[str, Any]
    checkpoint: Path | str | None
    revision: str | None = None
    file: Path | None = None
    repository: Repository | None = None  # that the config belongs to


def _has_weights(folder: Path) -> bool:
    return any(folder.glob("[!.]*.safetensors*"))


def find_config(reference: str | Path, revision: str | None = None) -> FoundConfig:
    """`reference` is a folder, a Hub id or a config file. A folder may lack its weights."""
    path = expand_home(reference)
    if holds(path.is_dir) and str(reference):
        if not holds((path / CONFIG).is_file):
            raise Folder(path).lacks(CONFIG)
        path /= CONFIG
    if holds(path.is_file) or path.suffix.lower() == ".json":
        refuse_weights_file(path)
        if revision is not None:
            raise InputError(f"a revision belongs to a Hub id, and {reference} is on this machine")
        config, own = read_json_object(path), path.name.lower() == CONFIG
        name = path.parent.resolve().name if own else path.stem
        folder = path.parent if own and _has_weights(path.parent) else None
        return FoundConfig(
            name, str(path), config, folder, None, path, Folder(path.parent) if own else None
        )
    if not HUB_ID.fullmatch(str(reference)):
        raise InputError(f"`{reference}` is not a folder, a file or a Hub id")
    hub = Hub(str(reference), revision, "give a folder that holds the checkpoint")
    if not (file := hub.find(CONFIG)):
        raise hub.lacks(CONFIG)
    name, origin = hub.name.rpartition("/")[2], f"{CONFIG} of {hub.name}"
    return FoundConfig(name, origin, read_json_object(file), hub.name, revision, file, hub)


def _seen_from(output: Path | None, path: Path) -> str:
    """A path as the spec must spell it. An absolute one stays so, unless it is beside the spec."""
    home = (output.parent if output else Path()).resolve()
    if path.is_absolute() and not path.resolve().is_relative_to(home):
        return str(path)
    relative = os.path.relpath(path.resolve(), home)
    return relative if relative.partition("/")[0] in (".", "..") else f"./{relative}"


def header_of(found: FoundConfig, output: Path | None) -> dict[str, str | None]:
    """The keys by which a spec names the checkpoint."""
    place = found.checkpoint
    checkpoint = _seen_from(output, place) if isinstance(place, Path) else place
    return {"checkpoint": checkpoint, "revision": found.revision}


def as_spec(
    found: FoundConfig,
    output: Path | None = None,
    family: str | None = None,
    ignore: Sequence[str] = (),
) -> Source:
    """Paths in the text start from `output`, or else from the current folder."""
    quantisation = quantisation_of(found.repository, found.config)
    parent = family_for(found.config) if family is None else load_family(family)
    is_own = family is not None and holds((own := expand_home(family)).is_file)
    header = {
        "extends": _seen_from(output, own) if is_own else family or parent.name,
        **header_of(found, output),
        "quantize": quantize_section(parent, found.config, quantisation),
    }
    written = spec_text(parent, found.config, found.origin, header, ignore, found.file)
    for notice in written.notices:
        log.warning("%s", notice)
    return Source(f"{found.name}.imported", written.text, output, written.citations, found.file)


def _names_a_hub_model(reference: str | Path) -> bool:
    """`owner/name`, unless that is a file, or looks like one, or is one without its suffix."""
    if not (isinstance(reference, str) and "/" in reference and HUB_ID.fullmatch(reference)):
        return False
    files = (Path(reference + suffix) for suffix in ("", ".yaml"))
    return not (reference.lower().endswith(_FILE_SUFFIXES) or any(holds(f.exists) for f in files))


def _is_config_file(path: Path) -> bool:
    """JSON with a `model_type`, or named as a config is, and without the sections of a spec."""
    is_named_so = path.name.lower() == CONFIG
    if path.suffix.lower() != ".json" or not holds(path.is_file):
        return is_named_so
    try:
        data = read_json_object(path)
    except InputError:
        return is_named_so
    if data.keys() & {"extends", "params", "blocks"} or isinstance(data.get("model"), list):
        return False
    return is_named_so or "model_type" in data


def resolve_spec(reference: str | Path) -> Reference:
    """What SPEC stands for: a checkpoint is imported, and anything else is left for `load_spec`."""
    path = expand_home(reference)
    if str(reference) and holds(path.is_dir) and Folder(path).find(CONFIG):
        # Its lack of weights is an error when they are needed, and not a reason for random ones.
        return as_spec(replace(find_config(path), checkpoint=path))
    if holds(path.is_file):
        refuse_weights_file(path)
    elif holds(path.is_dir) and str(reference) not in ("", *shipped_specs()):
        raise Folder(path).lacks(CONFIG)
    if _is_config_file(path):
        return as_spec(find_config(path))
    return as_spec(find_config(reference)) if _names_a_hub_model(reference) else reference
