"""What `import` writes for a model_type with no family: a starting spec, and what it lacks."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from mpkspec.checkpoint.as_spec import FoundConfig, header_of
from mpkspec.checkpoint.matching.layouts import offered_entries
from mpkspec.checkpoint.matching.leftovers import with_either_prefix
from mpkspec.checkpoint.matching.mismatches import unused_names, with_ties
from mpkspec.checkpoint.matching.preview import remote_entries
from mpkspec.checkpoint.matching.similar_names import pattern_of
from mpkspec.checkpoint.repository import Folder
from mpkspec.checkpoint.side_files import quantisation_of
from mpkspec.checkpoint.tensor_files import Entry
from mpkspec.errors import InputError
from mpkspec.lower.pipeline import Lowered, lower
from mpkspec.schema.config.quantization_config import scheme_of
from mpkspec.schema.config.spec_text import comment_lines
from mpkspec.schema.config.starting_text import starting_text
from mpkspec.schema.diagnostics import SpecError
from mpkspec.schema.source import Source
from mpkspec.schema.spec import Spec

_KINDS_SHOWN = 60

Shapes = Mapping[str, tuple[int, ...]]


def _entries(found: FoundConfig, lowered: Lowered) -> dict[str, Entry]:
    """From the files' headers. Nothing else is downloaded."""
    assert found.repository and found.file
    rules = with_either_prefix(lowered.spec.weights, lowered.graph)
    scheme = scheme_of(quantisation_of(found.repository, found.config))
    remote = remote_entries(found.repository, rules, scheme)
    return remote or offered_entries(Folder(found.file.parent).shards(), rules, scheme)


def _listing(title: str, shapes: Shapes) -> Iterator[str]:
    """A tensor that every layer or expert has is given once."""
    kinds: dict[tuple[str, tuple[int, ...]], list[str]] = defaultdict(list)
    for name, shape in shapes.items():
        kinds[pattern_of(name), shape].append(name)
    if kinds:
        yield f"# {title}:"
    for (_, shape), (name, *others) in list(kinds.items())[:_KINDS_SHOWN]:
        more = f", and {len(others):,} more like it" if others else ""
        yield from comment_lines(f"  {name} {list(shape)}{more}")
    if len(kinds) > _KINDS_SHOWN:
        yield f"#   and {len(kinds) - _KINDS_SHOWN:,} more kinds"


def _tensor_lines(found: FoundConfig, lowered: Lowered) -> Iterator[str]:
    graph = lowered.graph
    entries = with_ties(_entries(found, lowered), graph)
    unused: Collection[str] = unused_names(entries, graph, lowered.spec.weights)
    held = {name: entry.shape for name, entry in entries.items()}
    lacking = {name: t.shape for name, t in graph.tensors.items() if held.get(name) != t.shape}
    yield from _listing("Tensors that no step uses", {name: held[name] for name in unused})
    yield from _listing(
        "Tensors that the steps need, and that are missing or of another shape", lacking
    )
    if not (unused or lacking):
        yield "# Every tensor of the checkpoint fits a step."


def starting_spec(found: FoundConfig, family: Spec, output: Path | None) -> str:
    text = starting_text(family, found.config, found.origin, header_of(found, output))
    try:
        lowered = lower(Source(f"{found.name}.imported", text, output))
        notes = list(_tensor_lines(found, lowered)) if found.checkpoint else []
    except SpecError as error:
        notes = comment_lines(f"This spec is not valid yet: {error.diagnostics[0].message}.")
    except InputError as error:
        notes = comment_lines(f"The checkpoint's tensors cannot be listed: {error}.")
    return text + "".join(f"{line}\n" for line in notes)
