"""Where a checkpoint may differ from a spec without changing the result, as transformers allows."""

import re
from collections import defaultdict
from collections.abc import Iterable

from mpkspec.ir.graph import Graph
from mpkspec.schema.document import WeightRules

# What a model computes from its config, and older code saved all the same. And the scales of an
# FP8 KV cache, which are read apart from the weights.
_BUFFER = re.compile(
    r"(.+\.)?(_?(original_)?inv_freq|_?(cos|sin|emb|freqs)_cached?|freqs_cis|position_ids|causal_mask"
    r"|masked_bias|_extra_state|(k|v|kv)_scale)"
)
_HEAD = re.compile(r"(\w+_)?(head|score|classifier|mtp)s?(_\w+)?")
_ADAPTER = re.compile(r"\blora_")


def _modules(graph: Graph) -> dict[str, set[str]]:
    """The top-level modules that the spec reads, each with the names of its submodules."""
    modules: dict[str, set[str]] = defaultdict(set)
    for name in (*graph.tensors, *graph.ties):
        top, *inner = name.split(".")
        modules[top].update(inner[:-1][:1])
    return dict(modules)


def _base_model(modules: dict[str, set[str]]) -> str | None:
    """The module, such as `model` or `transformer`, that holds all but the output head."""
    nesting = [name for name, inner in modules.items() if inner]
    is_base = len(nesting) == 1 and len(modules) <= 2
    return nesting[0] if is_base and not all(map(str.isdigit, modules[nesting[0]])) else None


def with_either_prefix(rules: WeightRules, graph: Graph) -> WeightRules:
    """Also takes names that lack the base model's prefix, or that have it once too often."""
    if not (base := _base_model(modules := _modules(graph))):
        return rules
    added = {name: f"{base}.{name}" for name in modules[base] - modules.keys()}
    dropped = {f"{base}.{name}": name for name in modules.keys() - modules[base]}
    later = {old: new for old, new in (added | dropped).items() if old not in rules.rename}
    return rules.model_copy(update={"rename": rules.rename | later})


def is_buffer(name: str) -> bool:
    return bool(_BUFFER.fullmatch(name))


def other_heads(unused: Iterable[str], graph: Graph) -> list[str]:
    """The unused tensors of modules that the logits do not pass through, such as a value head."""
    if not (base := _base_model(modules := _modules(graph))):
        return []

    def is_apart(name: str) -> bool:
        top, _, rest = name.partition(".")
        if top != base:
            return top not in modules
        module = rest.partition(".")[0]
        return module not in modules[base] and bool(_HEAD.fullmatch(module))

    return [name for name in unused if is_apart(name) and not _ADAPTER.search(name)]
