"""Matches a checkpoint's tensors against a spec by their headers, before they are downloaded."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from mpkspec.checkpoint.matching.layouts import offer
from mpkspec.checkpoint.matching.leftovers import with_either_prefix
from mpkspec.checkpoint.matching.mismatches import require_match, with_ties
from mpkspec.checkpoint.repository import Repository
from mpkspec.checkpoint.tensor_files import Entry
from mpkspec.errors import RunError
from mpkspec.ir.graph import Graph
from mpkspec.ir.values import Array
from mpkspec.schema.config.quantizers import Scheme
from mpkspec.schema.document import WeightRules


@dataclass(frozen=True)
class _Remote(Entry):
    def rows(self, first: int, last: int) -> Array:
        raise RunError(f"`{self.source}` has not been downloaded")

    def item(self, index: int) -> Entry:
        return replace(self, shape=self.shape[1:])


def remote_entries(
    repository: Repository, rules: WeightRules, scheme: Scheme | None
) -> dict[str, Entry]:
    """Empty if the weights are on this machine, or their headers cannot be had."""
    headers = repository.remote_tensors()
    return offer((_Remote(*header) for header in headers), rules, repository.name, scheme)


def refuse_before_download(
    repository: Repository,
    graph: Graph,
    rules: WeightRules,
    scheme: Scheme | None,
    adapted: Callable[[dict[str, Entry]], dict[str, Entry]] = dict,
) -> None:
    rules = with_either_prefix(rules, graph)
    if entries := remote_entries(repository, rules, scheme):
        require_match(repository.name, with_ties(adapted(entries), graph), graph, rules)
