"""Finds the weights, the tokenizer and the stop tokens that go with a spec."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from mpkspec.checkpoint.adapter.open import Adapter
from mpkspec.checkpoint.generation_defaults import GenerationDefaults, read_generation_defaults
from mpkspec.checkpoint.matching.leftovers import with_either_prefix
from mpkspec.checkpoint.matching.preview import refuse_before_download
from mpkspec.checkpoint.quantised.fp8 import check_scales
from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.checkpoint.repository import CONFIG, Repository, open_repository, refuse_lfs_pointer
from mpkspec.checkpoint.side_files import quantisation_of, warn_of_adapter
from mpkspec.checkpoint.stored_weights import StoredWeights
from mpkspec.checkpoint.weights import Weights
from mpkspec.errors import InputError
from mpkspec.files import holds, read_text
from mpkspec.ir.graph import Graph
from mpkspec.schema.chat import Chat
from mpkspec.schema.config import quantization_config
from mpkspec.schema.config.disagreements import disagreements
from mpkspec.schema.config.hf_config import cleaned, foreign_type, text_config
from mpkspec.schema.config.quantizers import Scheme
from mpkspec.schema.spec import Spec
from mpkspec.schema.validation import describe
from mpkspec.text.reply.format import ChatFormat
from mpkspec.text.tokenizer import ByteStandIn, CheckpointTokenizer, Codec, NoTokenizer

_TOKENIZER = "tokenizer.json"
_TOKENIZER_BYTES = 200_000_000
_RANDOM = re.compile(r"random(?::heavy)?(?::([0-9]{1,18}))?")

log = logging.getLogger("mpkspec")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    open_weights: Callable[[], Weights]
    codec: Codec
    stop_tokens: frozenset[int] = frozenset()
    generation_config: dict[str, Any] = field(default_factory=dict)
    chat: Chat = field(default_factory=Chat)  # the spec's section
    vocabulary: int = 0  # of the model, which may be padded beyond the tokenizer's
    adapter: str | None = None  # its folder or Hub id

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.codec, self.chat, self.vocabulary, self.stop_tokens)

    @cached_property
    def generation_defaults(self) -> GenerationDefaults:
        """Read only on request, and once, so that its notices are given once."""
        return read_generation_defaults(self.name, self.generation_config)

    @cached_property
    def weights(self) -> Weights:
        """Downloaded when first asked for, so that a prompt can be checked before."""
        return self.open_weights()


def _is_id(token: Any) -> bool:
    return type(token) is int or (type(token) is float and token.is_integer())


def _end_tokens(owner: str, *listings: dict[str, Any]) -> set[int]:
    listed = (cleaned(settings.get("eos_token_id")) for settings in listings)
    given = [token for each in listed for token in (each if isinstance(each, list) else [each])]
    if odd := [token for token in given if token is not None and not _is_id(token)]:
        log.warning("ignoring %s in eos_token_id of %s: it is no token id", describe(odd[0]), owner)
    return {int(token) for token in given if _is_id(token)}


def _stop_tokens(
    owner: str, config: dict[str, Any], generation_config: dict[str, Any], codec: Codec
) -> set[int]:
    """The generation config's ids replace the config's, even one that is the tokenizer's EOS.

    An EOS that only the tokenizer names is kept, as a fine-tune often updates no other file.
    """
    of_config = _end_tokens(owner, config, text_config(config))
    listed = _end_tokens(owner, generation_config) or of_config
    return listed | (set(codec.stop_tokens) - of_config)


def random_seed(reference: object) -> int | None:
    """The seed of `random[:heavy][:SEED]`, and None for any other reference."""
    match = isinstance(reference, str) and _RANDOM.fullmatch(reference)
    return int(match[1] or 0) if match else None


def _random(reference: str, spec: Spec, graph: Graph, codec: Codec | None, why: str) -> Checkpoint:
    if (seed := random_seed(reference)) is None:
        raise InputError(f"`{reference}` has no valid seed; write `random` or `random:7`")
    output = "means nothing" if codec else "is token ids"
    log.warning("%susing random weights (seed %d), so the output %s", why, seed, output)
    codec = codec or ByteStandIn(graph.vocabulary)
    stops = frozenset(token for token in codec.stop_tokens if token < graph.vocabulary)
    weights = partial(RandomWeights, seed, has_tails=":heavy" in reference)
    return Checkpoint(reference, weights, codec, stops, {}, spec.chat, graph.vocabulary)


def _stored(
    repository: Repository,
    config: dict[str, Any],
    spec: Spec,
    graph: Graph,
    adapter: Adapter | None,
    scheme: Scheme | None,
) -> Weights:
    changes = adapter.changes(graph, with_either_prefix(spec.weights, graph)) if adapter else None
    try:
        refuse_before_download(
            repository, graph, spec.weights, scheme, changes.applied_to if changes else dict
        )
        weights = StoredWeights(
            repository.shards(), graph, spec.weights, changes, scheme, spec.quantize_is_imported
        )
        if isinstance(settings := text_config(config).get(quantization_config.KEY), dict):
            check_scales(weights.entries.values(), settings)
        return weights
    except InputError as error:
        raise InputError(f"{foreign_type(spec, config)}{error}") from None


def _warn_of_what_stays_bf16(name: str, quantisation: Any, spec: Spec) -> None:
    others = quantization_config.also_quantised(quantisation)
    if spec.has_fp8_cache and quantization_config.KV_CACHE in others:
        others.remove(quantization_config.KV_CACHE)
    if others:
        hint = ". `--kv-cache fp8` quantises the cache" * (quantization_config.KV_CACHE in others)
        log.warning(
            "%s also asks for quantised %s; mpkspec uses bf16 there%s",
            *(name, " and ".join(others), hint),
        )


def _read_tokenizer(repository: Repository, path: Path) -> Codec:
    refuse_lfs_pointer(path)
    return CheckpointTokenizer(repository, read_text(path, _TOKENIZER_BYTES))


def open_tokenizer(reference: str) -> Codec:
    """Opens the tokenizer of a folder or a Hub id, to replace a checkpoint's own."""
    repository = open_repository(reference)
    if not (path := repository.find(_TOKENIZER)):
        raise InputError(f"{reference} has no {_TOKENIZER}")
    return _read_tokenizer(repository, path)


def _codec(checkpoint: Repository, named: Path | str | None) -> Codec:
    """The tokenizer that the spec names, which must exist, or else the checkpoint's, if any."""
    if named is None:
        repository, path = checkpoint, checkpoint.find_optional(_TOKENIZER)
    else:
        if isinstance(named, Path) and named.name == _TOKENIZER:
            named = named.parent
        if isinstance(named, Path) and not holds(named.is_dir):
            raise InputError(f"the spec's `tokenizer`, {named}, is not a folder")
        repository = open_repository(named)
        if not (path := repository.find(_TOKENIZER)):
            raise InputError(f"the spec's `tokenizer`, {named}, has no {_TOKENIZER}")
    return _read_tokenizer(repository, path) if path else NoTokenizer(repository.name)


def refuse_adapter_on_random(adapter: str | Path | None) -> None:
    if adapter is not None:
        raise InputError(
            "an adapter needs the weights that it was trained on, and not random ones; "
            "give them with `--weights`"
        )


def _open_adapter(reference: str | Path, base: Repository, quantisation: Any) -> Adapter:
    if quantisation:
        raise InputError(
            f"an adapter cannot be merged into {base.name}, which is quantised; give the "
            "unquantised checkpoint, with `--quantize fp8` to quantise it after the merge"
        )
    return Adapter(reference)


def open_weights(reference: str | Path | None, spec: Spec, graph: Graph) -> Weights:
    """Opens only a checkpoint's weights, since a drafter needs no tokenizer."""
    return open_checkpoint(reference, spec, graph, ByteStandIn(graph.vocabulary)).weights


def open_checkpoint(
    reference: str | Path | None,
    spec: Spec,
    graph: Graph,
    codec: Codec | None = None,
    adapter: str | Path | None = None,
) -> Checkpoint:
    """`reference` is a folder, a Hub id, `random[:SEED]`, or None for the spec's own.

    `codec` replaces its tokenizer. `adapter` is the folder or the Hub id of a LoRA to merge.
    """
    reference = spec.checkpoint if reference is None else reference
    if reference is None:
        refuse_adapter_on_random(adapter)
        return _random("random", spec, graph, codec, "the spec names no checkpoint: ")
    if isinstance(reference, str) and reference.partition(":")[0] == "random":
        refuse_adapter_on_random(adapter)
        return _random(reference, spec, graph, codec, "")
    repository = open_repository(reference, spec.revision if reference == spec.checkpoint else None)
    if not (config := repository.json(CONFIG)):
        repository.refuse_other_format()  # or the lack of a tokenizer would be blamed
    quantisation = quantisation_of(repository, config)
    lora = None if adapter is None else _open_adapter(adapter, repository, quantisation)
    if lora is None:
        warn_of_adapter(repository)
    _warn_of_what_stays_bf16(repository.name, quantisation, spec)
    for difference in disagreements(spec, config):
        log.warning("%s", difference)
    codec = codec or _codec(repository, spec.tokenizer)
    generation_config = repository.json("generation_config.json")
    stops = _stop_tokens(repository.name, config, generation_config, codec)
    known = frozenset(t for t in stops if 0 <= t < graph.vocabulary)
    scheme = quantization_config.scheme_of(quantisation)
    weights = partial(_stored, repository, config, spec, graph, lora, scheme)
    return Checkpoint(
        repository.name,
        weights,
        codec,
        known,
        generation_config,
        spec.chat,
        graph.vocabulary,
        lora.name if lora else None,
    )
