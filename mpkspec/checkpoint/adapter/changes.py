"""Sorts an adapter's tensors by what each does to a weight, under the names that steps use."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from mpkspec.checkpoint.adapter.config import LoraConfig
from mpkspec.checkpoint.adapter.entries import Adapted, LowRank, ScaledBias, read_factor
from mpkspec.checkpoint.matching.layouts import offer
from mpkspec.checkpoint.matching.names import is_ignored, is_spare, renamed, stack_ending
from mpkspec.checkpoint.quantised.coded_entry import CodedEntry
from mpkspec.checkpoint.tensor_files import FLOATS, Entry
from mpkspec.errors import InputError
from mpkspec.ir import expr
from mpkspec.ir.graph import Graph
from mpkspec.ir.values import Tensor, View
from mpkspec.schema.document import EXPERT, WeightRules

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<side>[AB])\.weight|embedding_(?P<table>[AB]))")
_BIAS = ".lora_B.bias"
# The parts that peft's wrappers put in a name: around the model's own module, and around a copy.
_OF_BASE, _OF_COPY = re.compile(r"\.(base_layer|original_module)(?=\.|$)"), ".modules_to_save."
_FACTORS_KEPT = 4  # each holds every expert's share, and experts are read one after another
# Earlier versions of peft took the rows of any stack of experts for its inputs, which is right only
# for a transposed one. This version exchanged inputs and outputs for both kinds.
_PEFT_OF_OTHER_LAYOUTS = (0, 19, 0)


@dataclass(frozen=True)
class Changes:
    """What an adapter does to the weights. The first three fields apply in their order."""

    originals: dict[str, Entry]  # saved in place of a weight, and so of any that is tied to it
    copies: dict[str, Entry]  # saved for one module alone
    updates: dict[str, Entry]  # added
    ties: Mapping[str, str]

    def applied_to(self, stored: Mapping[str, Entry]) -> dict[str, Entry]:
        if any(isinstance(entry, CodedEntry) for entry in stored.values()):
            raise InputError("an adapter cannot be merged into a checkpoint that is quantised")
        bases = {**stored, **self.originals}
        changed = {*self.originals, *self.copies, *self.updates}
        sources = {name: entry.source for name, entry in stored.items()}
        for pair in self.ties.items():
            held = [name for name in pair if name in stored]
            if len(held) == 1 and changed.intersection(pair):  # one tensor, which may become two
                shared = next((name for name in pair if name in self.originals), held[0])
                bases |= {name: bases[shared] for name in pair if name not in self.originals}
                changed.update(pair)
        bases |= self.copies
        for name in changed & bases.keys():
            base, update = bases[name], self.updates.get(name)
            # A checkpoint that does not fit the spec is refused for that, later.
            if base.dtype in FLOATS and (update is None or update.shape == base.shape):
                bases[name] = Adapted(sources.get(name, name), base.shape, "F32", base, update)
        return bases


class _Target(NamedTuple):
    """A stored weight that a pair of factors may be meant for."""

    name: str
    key: str  # that peft matches its patterns against
    shape: tuple[int, ...]
    is_transposed: bool

    @property
    def experts(self) -> int:
        return self.shape[0] if len(self.shape) > 2 else 1

    def differs_in(self, peft_version: tuple[int, ...]) -> bool:
        """Whether that version gave its factors other shapes."""
        is_older = peft_version < _PEFT_OF_OTHER_LAYOUTS and not self.is_transposed
        return len(self.shape) > 2 and (is_older or peft_version == _PEFT_OF_OTHER_LAYOUTS)

    def factor_shapes(self, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
        outputs, inputs = self.shape[-2:][:: -1 if self.is_transposed else 1]
        return (self.experts * rank, inputs), (outputs, self.experts * rank)


def _unused(name: str) -> InputError:
    return InputError(f"no step uses its `{name}`; it may be an adapter for another model")


class _Matcher:
    def __init__(self, config: LoraConfig, graph: Graph, rules: WeightRules) -> None:
        self._config, self._graph, self._rules = config, graph, rules
        dots = (n for n in expr.walk(*graph.definitions.values()) if isinstance(n, expr.Dot))
        used = (copy for dot in dots for copy in dot.tensor.copies)
        self._transposed = {v.source.name for v in used if isinstance(v, View) and v.transposed}
        self._read = lru_cache(_FACTORS_KEPT)(read_factor)

    def _tensor(self, name: str) -> Tensor | None:
        return self._graph.tensors.get(self._graph.ties.get(name, name))

    def is_ignored(self, stored_name: str) -> bool:
        name = renamed(stored_name, self._rules.rename)
        weight = f"{factor['module']}.weight" if (factor := _FACTOR.fullmatch(name)) else name
        is_unused = is_spare(weight, self._rules) and self._tensor(weight) is None
        return is_unused or is_ignored(name, self._rules)

    def _stacks(self, module: str) -> Iterator[_Target]:
        """peft names the factors of a stack of experts after its module, which has several."""
        for end, parts in self._rules.unstack.items():
            name = f"{module}.{end.rpartition('.')[2]}"
            if (
                not parts
                or stack_ending(ours := renamed(name, self._rules.rename), self._rules) != end
            ):
                continue
            member, experts = ours.removesuffix(end) + parts[0], 0
            while EXPERT in member and self._tensor(member.replace(EXPERT, str(experts))):
                experts += 1
            if (first := self._tensor(member.replace(EXPERT, "0"))) and len(first.shape) == 2:
                shape = experts, len(parts) * first.shape[0], first.shape[1]
                if end in self._rules.transposed_stacks:
                    shape = experts, shape[2], shape[1]
                yield _Target(name, name, shape, first.name in self._transposed)

    def _targets(self, module: str, is_table: bool) -> list[_Target]:
        tensor = self._tensor(renamed(name := f"{module}.weight", self._rules.rename))
        if tensor is None or len(tensor.shape) != 2:
            return list(self._stacks(module))
        key = name if self._config.targets_parameter(name) else module
        return [_Target(name, key, tensor.shape, is_table or tensor.name in self._transposed)]

    def update(self, module: str, is_table: bool, a: Entry, b: Entry) -> LowRank:
        if not (targets := self._targets(module, is_table)):
            raise _unused(a.source)
        if any(target.differs_in(self._config.peft_version) for target in targets):
            raise InputError(
                f"`{a.source}` is for stacked experts, and peft 0.19.0 or older wrote it in "
                "another layout; merge it with that version of peft"
            )
        needs = {t: t.factor_shapes(self._config.rank_of(t.key)) for t in targets}
        fitting = [target for target, shapes in needs.items() if shapes == (a.shape, b.shape)]
        if len(fitting) != 1:
            needed = " or ".join(f"{list(own[0])} and {list(own[1])}" for own in needs.values())
            raise InputError(
                f"`{a.source}` and its B are {list(a.shape)} and {list(b.shape)}, but the spec "
                f"and the adapter's rank need {needed}" + ", and only one" * bool(fitting)
            )
        (target,) = fitting
        scale, layout = self._config.scale_of(target.key), target.is_transposed
        return LowRank(
            target.name, target.shape, "F32", a, b, scale, layout, self._read, target.experts
        )

    def offered(self, entries: Iterable[Entry]) -> dict[str, Entry]:
        offered = offer(entries, self._rules, "it")
        for name, entry in offered.items():
            if (tensor := self._tensor(name)) is None:
                raise _unused(entry.source)
            if entry.shape != tensor.shape:
                is_table = tensor.shape == (self._graph.vocabulary, *entry.shape[1:])
                hint = "; if it has added tokens, `--set` the vocabulary's size" if is_table else ""
                raise InputError(
                    f"its `{entry.source}` is {list(entry.shape)}, but {tensor.origin} needs "
                    f"{list(tensor.shape)}{hint}"
                )
        return offered


def changes_of(
    held: Iterable[Entry], config: LoraConfig, graph: Graph, rules: WeightRules
) -> Changes:
    """Every tensor must change a weight that the spec reads, or one that it says to ignore."""
    matcher = _Matcher(config, graph, rules)
    factors: dict[tuple[str, bool], dict[str, Entry]] = defaultdict(dict)
    originals: list[Entry] = []
    copies: dict[str, Entry] = {}
    updates: list[Entry] = []
    for entry in held:
        wrapped = entry.source.removeprefix(_PREFIX)
        name = _OF_BASE.sub("", wrapped).replace(_OF_COPY, ".")
        if matcher.is_ignored(name):
            continue
        if entry.dtype not in FLOATS:
            raise InputError(f"`{entry.source}` is {entry.dtype}, not bfloat16, float16 or float32")
        if factor := _FACTOR.fullmatch(wrapped):
            pair = factors[factor["module"], bool(factor["table"])]
            pair[factor["side"] or factor["table"]] = entry
        elif name.endswith(_BIAS):
            module = name.removesuffix(_BIAS)
            updates.append(
                ScaledBias(f"{module}.bias", entry.shape, "F32", entry, config.scale_of(module))
            )
        elif _OF_BASE.search(wrapped):
            originals.append(replace(entry, source=name))
        elif name == wrapped or name not in copies:  # a copy may be saved under both names
            copies[name] = replace(entry, source=name)
    saved = matcher.offered(originals), matcher.offered(copies.values())
    for (module, is_table), pair in factors.items():
        if len(pair) == 1:
            (alone,) = pair.values()
            raise InputError(f"`{alone.source}` lacks the other factor of its pair")
        updates.append(matcher.update(_OF_BASE.sub("", module), is_table, pair["A"], pair["B"]))
    if not (originals or copies or updates):
        raise InputError("it holds no tensor that a step uses")
    return Changes(*saved, matcher.offered(updates), graph.ties)
