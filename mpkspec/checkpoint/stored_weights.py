"""Weights in safetensors files, matched against what a spec asks for."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from mpkspec.checkpoint.adapter.changes import Changes
from mpkspec.checkpoint.matching.layouts import offered_entries
from mpkspec.checkpoint.matching.leftovers import with_either_prefix
from mpkspec.checkpoint.matching.mismatches import require_match, unused_names, with_ties
from mpkspec.checkpoint.matching.names import renamed
from mpkspec.checkpoint.quantised.cache_scales import CacheScales
from mpkspec.checkpoint.quantised.coded_entry import CodedEntry, holds_codes_of
from mpkspec.checkpoint.tensor_files import Entry, entries_of
from mpkspec.checkpoint.weights import Weights, chunks
from mpkspec.ir.formats.base import Coded, CodedFormat
from mpkspec.ir.graph import Graph
from mpkspec.ir.values import Array, Tensor
from mpkspec.schema.config.quantizers import Scheme
from mpkspec.schema.document import WeightRules

log = logging.getLogger("mpkspec")


def _are_equal(one: Entry, other: Entry, tensor: Tensor) -> bool:
    def chunk_is_equal(first: int, last: int) -> bool:
        ours, theirs = (entry.rows(first, last).astype(np.float32) for entry in (one, other))
        return np.array_equal(ours, theirs) or np.array_equal(ours, theirs, equal_nan=True)

    return one is other or all(chunk_is_equal(*rows) for rows in chunks(tensor))


class StoredWeights(Weights):
    def __init__(
        self,
        paths: Sequence[Path],
        graph: Graph,
        rules: WeightRules,
        adapter: Changes | None = None,
        scheme: Scheme | None = None,
        keeps_formats: bool = False,
    ) -> None:
        """With `keeps_formats`, matrices that a quantised checkpoint left as floats stay so."""
        self.paths, self.scheme = paths, scheme
        self._rules = with_either_prefix(rules, graph)
        self.entries = offered_entries(paths, self._rules, scheme)
        self.is_adapted = adapter is not None
        if adapter:
            self.entries = adapter.applied_to(self.entries)
        self.entries = with_ties(self.entries, graph)
        require_match(paths[0].parent, self.entries, graph, rules)
        self.untied = tuple(self._differing_from_their_ties(graph))
        if skipped := unused_names(self.entries, graph, rules):
            log.warning(
                "skipping `%s`%s, which the logits do not depend on",
                *(skipped[0], f" and {len(skipped) - 1:,} more" * (len(skipped) > 1)),
            )
        quantised = {name: tensor for name, tensor in graph.tensors.items() if tensor.is_quantised}
        spared = [name for name in quantised if not isinstance(self.entries[name], CodedEntry)]
        if keeps_formats and self.stored_format:
            self.unquantised, spared = tuple(spared), []
        self._warn_of_further_quantising(quantised, spared)

    def _differing_from_their_ties(self, graph: Graph) -> Iterator[str]:
        for tied, target in graph.ties.items():
            stored, tensor = self.entries.get(tied), graph.tensors.get(target)
            if stored and tensor and not _are_equal(stored, self.entries[target], tensor):
                log.warning(
                    "the spec ties `%s` to `%s`, but the checkpoint%s has other values for it; "
                    "using those, as transformers does",
                    *(tied, target, " with its adapter" * self.is_adapted),
                )
                yield tied

    @property
    def stored_format(self) -> CodedFormat | None:
        """None if the checkpoint is not quantised."""
        return next((e.format for e in self.entries.values() if isinstance(e, CodedEntry)), None)

    def _warn_of_further_quantising(self, quantised: dict[str, Tensor], spared: list[str]) -> None:
        for name, tensor in quantised.items():
            entry = self.entries[name]
            if isinstance(entry, CodedEntry) and entry.format != tensor.format:
                log.warning(
                    "the checkpoint has `%s` in %s, so quantising it to %s rounds it a second time",
                    *(name, entry.format.name, tensor.format.name),
                )
                break
        if spared and (format := self.stored_format):
            log.warning(
                "the spec quantises `%s`%s, which this %s checkpoint does not; "
                "`quantize: except` would keep to the checkpoint",
                spared[0],
                f" and {len(spared) - 1:,} more" * (len(spared) > 1),
                format.name.upper(),
            )

    @cached_property
    def _cache_scales(self) -> CacheScales:
        stored = (entry for path in self.paths for entry in entries_of(path))
        return CacheScales((renamed(entry.source, self._rules.rename), entry) for entry in stored)

    def cache_scales(self, module: str) -> Array:
        return self._cache_scales.of(module)

    def stored_codes(self, tensor: Tensor, first: int, last: int) -> Coded | None:
        if not holds_codes_of(entry := self.entries[tensor.name], tensor):
            return None
        entry.check(tensor.name, coded := entry.coded(first, last))
        return coded

    def rows(self, tensor: Tensor, first: int, last: int) -> Array:
        return self.entries[tensor.name].rows(first, last)

    def block(self, tensor: Tensor, first: int, last: int, columns: slice) -> Array:
        if tensor.is_quantised:
            return super().block(tensor, first, last, columns)
        return self.entries[tensor.name].block(first, last, columns)
