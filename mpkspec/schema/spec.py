"""Loads a spec: merges its chain of files, and applies overrides."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mpkspec.schema import limits
from mpkspec.schema.chain import Reference as Reference
from mpkspec.schema.chain import last_given, location, read_chain
from mpkspec.schema.chain import shipped_specs as shipped_specs
from mpkspec.schema.chat import Chat, merged_chat
from mpkspec.schema.diagnostics import Report, spec_error
from mpkspec.schema.document import (
    MTP,
    NGRAM,
    NO_DRAFTER,
    ConfigRules,
    Draft,
    Parallel,
    WeightRules,
)
from mpkspec.schema.expressions.evaluate import Function
from mpkspec.schema.expressions.expression import check_name, parse_expression
from mpkspec.schema.expressions.params import Param, resolve_params
from mpkspec.schema.overrides import Overrides as Overrides
from mpkspec.schema.overrides import (
    ParamMerger,
    override_texts,
    overriding_kv_cache,
    overriding_quantize,
    param_overrides,
)
from mpkspec.schema.source import Source, Span
from mpkspec.schema.steps import Steps, Unreadable, every_step, parse_steps
from mpkspec.schema.tuning import Tuning, merged_tuning
from mpkspec.schema.uses import Uses, check_used, function_name, live_names, with_inputs
from mpkspec.schema.yaml_tree import BROKEN, Node

CONTEXT_PARAM = "max_position_embeddings"

log = logging.getLogger("mpkspec")


@dataclass(frozen=True)
class DraftChoice:
    model: Path | str
    tokens: int | None


@dataclass(frozen=True)
class Spec:
    name: str
    sources: tuple[Source, ...]  # the file itself, then each one that it extends
    overrides: tuple[str, ...]
    model_type: str | None
    checkpoint: Path | str | None
    revision: str | None  # of `checkpoint`
    tokenizer: Path | str | None
    params: Mapping[str, Param]
    defaults: Mapping[str, Node]  # the family's params, which a config.json may leave out
    computed: Mapping[str, Node]  # the computed defaults that null stands for
    functions: Mapping[str, Function | None]
    blocks: Mapping[str, Steps]
    model: Steps
    model_span: Span
    ties: tuple[Node, ...]
    config: ConfigRules
    weights: WeightRules
    tuning: Tuning
    chat: Chat
    quantize: Node | None  # the section, where it is switched on
    has_fp8_cache: bool
    ranks: int  # of tensor parallelism
    draft: "DraftChoice | None"
    drafter: Node | None  # the section, where this spec is only a drafter
    mtp: Steps  # of its own multi-token head, if it has one
    read: frozenset[str]  # the names that the steps read
    claimed: frozenset[str]  # config keys that an earlier file's `ignore` no longer covers
    part: str = ""  # DRAFT, where it drafts for another

    def idle_params(self, defaults: Mapping[str, Node]) -> set[str]:
        """The params that no step reads, even through a computed default here or in `defaults`."""
        nodes = self.param_nodes
        return nodes.keys() - with_inputs({CONTEXT_PARAM, *self.read}, nodes, defaults)

    @property
    def files(self) -> list[Path]:
        """Every file that it was read from."""
        return [path for s in self.sources for path in (s.path, s.imported_from) if path]

    @property
    def model_types(self) -> tuple[str | None, ...]:
        """Its `model_type`, and the synonyms of that."""
        return self.model_type, *self.config.synonyms

    @property
    def quantize_is_imported(self) -> bool:
        """Whether `quantize` comes from an imported config, and not from the user."""
        return bool(self.quantize and self.quantize.span.source.imported_from)

    def untied(self, tensors: Collection[str]) -> "Spec":
        """Without the ties that put other tensors in the place of these."""
        ties = (
            replace(tie, value={k: v for k, v in tie.value.items() if f"{k}.weight" not in tensors})
            for tie in self.ties
        )
        return replace(self, ties=tuple(ties))

    @property
    def values(self) -> dict[str, Any]:
        return {name: param.value for name, param in self.params.items()}

    @property
    def param_nodes(self) -> dict[str, Node]:
        return {name: param.node for name, param in self.params.items()}

    @property
    def context(self) -> int:
        """The most tokens that a sequence may have, unless the user says otherwise."""
        return int(self.values.get(CONTEXT_PARAM) or limits.SIZE)


def _merge_params(
    chain: list[Node], overrides: Sequence[str], uses: Uses, report: Report
) -> tuple[ParamMerger, dict[str, Node]]:
    """The spec's params, and the family's: those of the nearest file that gives a `model_type`."""
    rules = [root.entries("config").get("aliases") for root in reversed(chain)]
    named = [rule.value for rule in rules if rule and isinstance(rule.value, dict)]
    aliases = {key: str(target.plain()) for rule in named for key, target in rule.items()}
    merger = ParamMerger({CONTEXT_PARAM, *uses.names}, aliases, report)
    defaults: dict[str, Node] = {}
    for root in reversed(chain):
        merger.add_file(root)
        if root.get("model_type"):
            defaults = dict(merger.nodes)
    for text in param_overrides(overrides):
        with report.catching():
            merger.add_override(text)
    return merger, defaults


def _merge_functions(chain: list[Node], uses: Uses, report: Report) -> dict[str, Function | None]:
    functions: dict[str, Function | None] = {}
    for root in reversed(chain):
        for signature, body in root.entries("functions").items():
            name = function_name(signature)
            functions[name] = None
            with report.catching():
                match = re.fullmatch(r"[^()]*\(([^()]*)\)", signature)
                if not match or not isinstance(body.value, str | int | float):
                    help = "write `name(a, b): EXPRESSION`"
                    raise spec_error("function", body.key_span, "this is not a function", help)
                arguments = tuple(word.strip() for word in match[1].split(",") if match[1].strip())
                for word in (name, *arguments):
                    check_name(word, body.key_span, "function or argument")
                parse_expression(str(body.value), body.span)
                functions[name] = Function(arguments, body)
    faulty = {name for name, function in functions.items() if function is None}
    check_used(chain, "function", uses.functions | faulty, report)
    return functions


def _merge_blocks(chain: list[Node], model: Steps, uses: Uses, report: Report) -> dict[str, Steps]:
    nodes = [entry for root in reversed(chain) for entry in root.entries("blocks").items()]
    blocks = {name: parse_steps(node, report) for name, node in nodes}
    steps = [step for body in (model, *blocks.values()) for step in every_step(body)]
    if not any(isinstance(step, Unreadable) for step in steps):
        check_used(chain, "block", uses.blocks, report)
    return blocks


def _merge_rules(chain: list[Node], section: str) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for root in reversed(chain):
        for key, node in root.entries(section).items():
            old, new = merged.get(key), node.plain()
            merged[key] = new if old is None else old | new if isinstance(new, dict) else old + new
    return merged


def _gives_param(root: Node, dotted: str) -> bool:
    node = root.get("params")
    for part in dotted.split("."):
        node = node and node.get(part)
    return node is not None


def _config_rules(chain: list[Node], report: Report) -> ConfigRules:
    """A requirement lapses when a later file brings in the param whose lack it stood for.

    Synonyms lapse when a later file gives a `model_type`.
    """
    required: dict[str, Any] = {}
    synonyms: list[str] = []
    for at, root in reversed(list(enumerate(chain))):
        for dotted in list(required):
            if _gives_param(root, dotted) and not any(
                _gives_param(earlier, dotted) for earlier in chain[at + 1 :]
            ):
                del required[dotted]
        rules = root.entries("config")
        synonyms = [] if root.get("model_type") else synonyms
        synonyms += rules["synonyms"].plain() if "synonyms" in rules else []
        required |= rules["require"].plain() if "require" in rules else {}
        lists = (rules[name] for name in ("per_layer", "layer_numbers") if name in rules)
        condition = rules["per_layer_config"].get("if") if "per_layer_config" in rules else None
        for rule in [*(own for each in lists for own in each.children), *filter(None, [condition])]:
            with report.catching():
                parse_expression(rule.value, rule.span)
    own = {"require": required, "synonyms": synonyms}
    return ConfigRules(**_merge_rules(chain, "config") | own)


def _weight_rules(chain: list[Node], params: Mapping[str, Param]) -> WeightRules:
    """In a pattern under `ignore`, `$name` stands for a param that is a whole number."""
    rules = _merge_rules(chain, "weights")
    numbers = {f"${name}": str(p.value) for name, p in params.items() if type(p.value) is int}
    ignored = [
        re.sub(r"\$\w+", lambda found: numbers.get(found[0], found[0]), pattern)
        for pattern in rules.get("ignore", ())
    ]
    return WeightRules(**rules | {"ignore": ignored})


def overridden(overrides: Sequence[str]) -> list[str]:
    """The params that `NAME=VALUE` texts set, or reach into."""
    return [re.split("[.=]", text)[0].strip() for text in param_overrides(overrides)]


def _claimed(chain: list[Node], overrides: Sequence[str]) -> frozenset[str]:
    """`ignore` lapses for a key when a later file gives a param, alias or requirement for it."""
    keys: set[str] = set()
    for root in reversed(chain):
        rules = {name: rule.plain() for name, rule in root.entries("config").items()}
        keys.update(root.entries("params"), rules.get("aliases", ()), rules.get("require", ()))
        keys = {k for k in keys if not any(fnmatchcase(k, p) for p in rules.get("ignore", ()))}
    return frozenset(keys.union(overridden(overrides)))


def _warn_of_idle_params(spec: Spec, root: Node) -> None:
    """Warns of inherited params that the user's file or an override sets, to no effect."""
    own = [*(root.entries("params") if root.get("extends") else ()), *overridden(spec.overrides)]
    for name in sorted(spec.idle_params(spec.defaults).intersection(own)):
        if (param := spec.params[name]).value is not None:
            log.warning("%s: `%s` has no effect, since no step reads it", param.node.span, name)


def _revision(chain: list[Node], report: Report) -> str | None:
    """A file that names its own `checkpoint` does not inherit a `revision`."""
    root = next((root for root in chain if root.get("revision") or root.get("checkpoint")), None)
    node = root and root.get("revision")
    if node is None or not isinstance(node.value, str):
        return None
    checkpoint = location(last_given(chain, "checkpoint"))
    if not isinstance(checkpoint, str) or checkpoint.partition(":")[0] == "random":
        message = "`revision` pins a checkpoint on the Hub, and this spec names none"
        report.error("value", node.span, message, "make `checkpoint` a Hub id, or remove this")
    return node.value


def _check_context(params: Mapping[str, Param], report: Report) -> None:
    param = params.get(CONTEXT_PARAM)
    if param is None or param.value is None or param.value is BROKEN:
        return
    if type(param.value) not in (int, float) or not 1 <= param.value <= limits.SIZE:
        message = f"`{CONTEXT_PARAM}` must be from 1 to {limits.SIZE:,}"
        report.error("value", param.node.span, message, "give the longest sequence, in tokens")


def _ranks(chain: list[Node]) -> int:
    section = last_given(chain, "parallel")
    return Parallel(**section.plain()).tensor if section and section.value else 1


def _draft(chain: list[Node]) -> DraftChoice | None:
    if not ((section := last_given(chain, "draft")) and section.value):
        return None
    given, place = Draft(**section.plain()), location(section.get("model"))
    is_file = isinstance(place, Path) and given.model not in (NGRAM, MTP, NO_DRAFTER)
    return DraftChoice(place if place and is_file else given.model, given.tokens)


def _own_head(chain: list[Node]) -> Node | None:
    """The `mtp` section. A file that replaces `model` does not inherit it."""
    root = next((root for root in chain if root.get(MTP) or root.get("model")), None)
    return root and root.get(MTP)


def load_spec(reference: Reference, overrides: Overrides, report: Report) -> Spec:
    """Reports what it can and carries on, so the result is sound only if `report` stays empty."""
    texts = override_texts(overrides)
    chain: list[Node] = []
    with report.catching():
        chain = read_chain(reference, report)
    shapes_valid = not report
    model_node = last_given(chain, "model")
    if model_node is None:
        if shapes_valid:
            help = "add `model:` with its steps, or `extends:` with a family"
            report.error("missing-model", chain[0].span, "this spec has no steps", help)
        report.raise_any()
    assert model_node is not None
    model = parse_steps(model_node, report)
    sources = tuple(root.span.source for root in chain)
    uses = Uses(chain)
    merged, defaults = _merge_params(chain, texts, uses, report)
    params = resolve_params(merged.nodes, sources, report)
    _check_context(params, report)
    model_type = last_given(chain, "model_type")
    quantize = overriding_quantize(texts) or last_given(chain, "quantize")
    kv_cache = last_given(chain, "kv_cache")
    drafter, mtp = last_given(chain, "drafter"), _own_head(chain)
    spec = Spec(
        name=Path(chain[0].span.source.name).stem,
        sources=sources,
        overrides=texts,
        model_type=model_type.value if model_type else None,
        checkpoint=location(last_given(chain, "checkpoint")),
        revision=_revision(chain, report),
        tokenizer=location(last_given(chain, "tokenizer")),
        params=params,
        defaults=defaults,
        computed=merged.computed,
        functions=_merge_functions(chain, uses, report),
        blocks=_merge_blocks(chain, model, uses, report),
        model=model,
        model_span=model_node.key_span,
        ties=tuple(tie for root in reversed(chain) if (tie := root.entries("weights").get("tie"))),
        config=_config_rules(chain, report) if shapes_valid else ConfigRules(),
        weights=_weight_rules(chain, params) if shapes_valid else WeightRules(),
        tuning=merged_tuning(chain) if shapes_valid else Tuning(),
        chat=merged_chat(chain) if shapes_valid else Chat(),
        quantize=quantize if quantize and quantize.value else None,
        has_fp8_cache=(overriding_kv_cache(texts) or (kv_cache and kv_cache.value)) == "fp8",
        ranks=_ranks(chain) if shapes_valid else 1,
        draft=_draft(chain) if shapes_valid else None,
        drafter=drafter if shapes_valid and drafter and drafter.value is not None else None,
        mtp=parse_steps(mtp, report) if mtp and mtp.value else (),
        read=live_names(chain),
        claimed=_claimed(chain, texts) if shapes_valid else frozenset(),
    )
    if not report and not isinstance(reference, tuple):
        _warn_of_idle_params(spec, chain[0])
    return spec
