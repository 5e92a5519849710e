"""Says how the tensors that a checkpoint offers differ from those that a spec needs."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

from mpkspec.checkpoint.matching.leftovers import is_buffer, other_heads
from mpkspec.checkpoint.matching.names import is_ignored, is_spare
from mpkspec.checkpoint.matching.similar_names import SimilarNames, pattern_of
from mpkspec.checkpoint.quantised.coded_entry import CodedEntry, holds_codes_of
from mpkspec.checkpoint.quantised.fp8 import SCALES_SUFFIXES
from mpkspec.checkpoint.tensor_files import E4M3, FLOATS, Entry
from mpkspec.errors import InputError
from mpkspec.ir.graph import Graph
from mpkspec.ir.values import Tensor
from mpkspec.schema.document import WeightRules

_KINDS_SHOWN = 8


def _missing(tensor: Tensor, nearest: SimilarNames, unused: Collection[str]) -> str:
    names = [f"`{name}`{' (unused)' * (name in unused)}" for name in nearest.to(tensor.name)]
    hint = f"the nearest are {', '.join(names)}" if names else "no name there is like it"
    return f"`{tensor.name}` ({tensor.origin}) is missing; {hint}"


def _cuts_a_block(tensor: Tensor, entry: Entry) -> bool:
    return holds_codes_of(entry, tensor) and entry.start % tensor.group[0] != 0


def _fits(tensor: Tensor, entry: Entry) -> bool:
    is_alike = entry.dtype in FLOATS and entry.shape == tensor.shape
    return is_alike and not _cuts_a_block(tensor, entry)


def _mismatch(tensor: Tensor, entry: Entry) -> str:
    name = f"`{tensor.name}`" + f" (from `{entry.source}`)" * (entry.source != tensor.name)
    if entry.dtype == E4M3 and len(entry.shape) > 1:
        usual, other = (f"`{entry.source}{suffix}`" for suffix in SCALES_SUFFIXES)
        return f"{name} is {E4M3}, but its scales, {usual}, are missing, and so is {other}"
    if entry.shape == tensor.shape and _cuts_a_block(tensor, entry):
        return (
            f"{name} starts inside a block of scales, so it cannot stay in "
            f"{tensor.format.name.upper()}; list it under `quantize: except`"
        )
    if entry.dtype not in FLOATS:
        return f"{name} is {entry.dtype}, not bfloat16, float16 or float32"
    message = f"{name} is {list(entry.shape)}, but {tensor.origin} needs {list(tensor.shape)}"
    if tensor.role == "matrix" and entry.shape == tensor.shape[::-1]:
        message += "; it would fit if that step's `transposed` were switched"
    return message


def _is_spare_bias(name: str, entries: Mapping[str, Entry]) -> bool:
    matrix = entries.get(name.removesuffix("bias") + "weight")
    return isinstance(matrix, CodedEntry) and matrix.has_spare_bias


def unused_names(entries: Mapping[str, Entry], graph: Graph, rules: WeightRules) -> list[str]:
    unread = (name for name in entries if name not in graph.tensors and name not in graph.ties)
    kept = (name for name in unread if not is_ignored(name, rules) and not is_buffer(name))
    return [name for name in kept if not (is_spare(name, rules) or _is_spare_bias(name, entries))]


def with_ties(entries: Mapping[str, Entry], graph: Graph) -> dict[str, Entry]:
    """A tied pair may be saved under either name. This adds the one that the steps read."""
    lacking = {tied: target for tied, target in graph.ties.items() if target not in entries}
    stand_ins = {target: entries[tied] for tied, target in lacking.items() if tied in entries}
    return {**entries, **stand_ins}


def _mismatches(entries: Mapping[str, Entry], graph: Graph, rules: WeightRules) -> list[str]:
    """Lines for the user. A mistake that every layer or expert repeats is given once."""
    unused = dict.fromkeys(unused_names(entries, graph, rules))
    needed = dict(graph.tensors) | {
        tied: replace(graph.tensors[target], name=tied)  # it is used if its values differ
        for tied, target in graph.ties.items()
        if tied in entries and target in graph.tensors
    }
    alike: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for name, tensor in needed.items():
        entry = entries.get(name)
        if entry is None or not _fits(tensor, entry):
            alike[pattern_of(name), entry is None].append(name)
    # While a tensor is missing, any unused one may be that tensor under another name.
    harmless = set() if alike else set(other_heads(unused, graph))
    spare: dict[str, list[str]] = defaultdict(list)
    for name in unused:
        if name not in harmless:
            spare[pattern_of(name)].append(name)
    if not (kinds := [*alike.values(), *spare.values()]):
        return []
    nearest = SimilarNames(entries, unused)
    lines = []
    for name, *others in kinds[:_KINDS_SHOWN]:
        if name in unused:
            line = f"no step uses `{name}`; if so, list it under `weights: ignore`"
        elif name in entries:
            line = _mismatch(needed[name], entries[name])
        else:
            line = _missing(graph.tensors[name], nearest, unused)
        lines.append(f"{line} (and {len(others):,} more like it)" if others else line)
    if more := sum(map(len, kinds[_KINDS_SHOWN:])):
        lines.append(f"and {more:,} more")
    return lines


def require_match(
    checkpoint: object, entries: Mapping[str, Entry], graph: Graph, rules: WeightRules
) -> None:
    if problems := _mismatches(entries, graph, rules):
        raise InputError("\n  ".join([f"{checkpoint} does not fit the spec:", *problems]))
