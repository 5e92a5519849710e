"""The spec's side of a comparison: which layers, tokens and context, and the values they give."""

import json
import logging
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from mpkspec.api.model import settle_context
from mpkspec.api.prompts import Requests
from mpkspec.arguments import check_count
from mpkspec.checkpoint.open import Checkpoint
from mpkspec.checkpoint.weights import Weights
from mpkspec.device.host_memory import free_host_bytes
from mpkspec.device.numpy.backend import NumpyBackend
from mpkspec.engine.engine import Engine
from mpkspec.errors import InputError, format_bytes
from mpkspec.ir.bucket import bucket_named
from mpkspec.ir.values import Array, Value
from mpkspec.lower.pipeline import Lowered, lower, with_format_overrides
from mpkspec.schema.config.hf_config import implied_list
from mpkspec.schema.steps import Repeat, every_step
from mpkspec.tools.bench.timing import random_prompt

# More than a page of the cache, and a prime, so that no other axis of a tensor is likely as long.
_DEFAULT_TOKENS = 67
_BUCKET = bucket_named("prefill")

Prompt = str | list[int] | int | None  # a number asks for that many random ids

log = logging.getLogger("mpkspec")


def _first_layers(whole: Lowered, layers: int) -> Lowered:
    spec = whole.spec
    repeats = (step for step in every_step(spec.model) if isinstance(step, Repeat))
    counts = {str(step.node.value["repeat"].value) for step in repeats}
    if len(counts) != 1 or (param := counts.pop()) not in spec.params:
        raise InputError("--layers needs a spec whose `model` repeats by the name of one param")
    check_count("--layers", layers, int(spec.values[param]))
    overrides = [*spec.overrides, f"{param}={layers}"]
    for name in spec.config.per_layer:  # a pattern may count back from the last layer
        if spec.values.get(name, ()) is None:
            overrides.append(f"{name}={json.dumps(implied_list(spec, name, {}, layers))}")
    dropped = spec.values[param] - layers
    for name in spec.config.last_layers:
        if type(count := spec.values.get(name)) is int:
            overrides.append(f"{name}={max(0, count - dropped)}")
    # The whole spec has given its warnings. The cut one would repeat them, or miss later layers.
    log.addFilter(silence := lambda _: False)
    try:
        return lower(spec.sources, overrides, spec.ranks)
    finally:
        log.removeFilter(silence)


def with_exact_cache(lowered: Lowered) -> Lowered:
    """Two float32 models round some keys to different FP8 numbers, which would hide any mistake."""
    spec = lowered.spec
    if not spec.has_fp8_cache:
        return lowered
    log.warning("the steps are compared without rounding the KV cache to FP8")
    return lower(spec.sources, with_format_overrides(spec.overrides, None, "bf16"), spec.ranks)


@dataclass(frozen=True)
class Trial:
    whole: Lowered  # which a checkpoint must fit
    lowered: Lowered  # which is run
    layers: int | None
    context: int
    prompt: str | list[int]

    @staticmethod
    def prepare(whole: Lowered, prompt: Prompt, context: int | None, layers: int | None) -> "Trial":
        lowered = whole if layers is None else _first_layers(whole, layers)
        lowered, context = settle_context(lowered, context)
        if prompt is None or isinstance(prompt, int):
            count = check_count("--prompt-tokens", prompt or min(_DEFAULT_TOKENS, context), context)
            prompt = random_prompt(lowered, count)
        return Trial(whole, lowered, layers, context, prompt)

    def require_same_tensors(self) -> None:
        """Refuses `--layers` if the first layers cannot run on the whole model's weights."""
        whole = self.whole.graph.tensors
        for name, tensor in self.lowered.graph.tensors.items():
            if name not in whole or whole[name].shape != tensor.shape:
                raise InputError(
                    f"--layers cannot cut this model's weights, since `{name}` depends on the "
                    "number of layers; a comparison with `--weights random` can still be cut"
                )

    def holding(self, weights: Weights) -> "Trial":
        """The same trial, without the ties and the formats that the weights contradict."""
        lowered = self.lowered.as_stored(weights.untied, weights.unquantised, self.context)
        return replace(self, lowered=lowered)

    def tokens(self, checkpoint: Checkpoint) -> Array:
        requests = Requests(self.lowered.graph.vocabulary, self.context, checkpoint)
        return requests.token_ids(self.prompt)

    def require_memory(self, parameters: int, tokens: int = 1) -> None:
        """One copy of the weights is held at a time, with each value twice over at most."""
        columns = sum(value.size for value in self.lowered.graph.definitions)
        needed, free = 4 * (parameters + 2 * tokens * columns), free_host_bytes()
        if free is not None and needed > free:
            raise InputError(
                f"the weights and values in float32 would take {format_bytes(needed)}, but the "
                f"CPU has {format_bytes(free)} free; `--layers 2` keeps only the first two layers"
            )

    def values(self, weights: Weights, tokens: Array) -> dict[Value, Array]:
        """[tokens, size] for each value that reaches memory, with every step a task of its own."""
        backend = NumpyBackend(self.lowered.unfused(), 1)
        backend.load(weights)
        buffers = backend.lowered.many_rows.buffers
        stored = [value for value in self.lowered.graph.definitions if value in buffers]
        needed = 4 * len(tokens) * sum(value.size for value in stored)
        backend.require_memory(f"every value of {len(tokens):,} tokens", needed, free_host_bytes())
        kept = {value: np.full((len(tokens), value.size), np.nan, np.float32) for value in stored}
        backend.state.kept.update(kept)
        with closing(Engine(backend)) as engine:
            engine.teacher_force(tokens, _BUCKET)
        return kept

    def fused(self, weights: Weights, tokens: Array) -> tuple[Array, dict[Value, Array]]:
        """The logits of the task graph that `run` uses, and the experts that each route chose."""
        with closing(Engine(NumpyBackend(self.lowered, 1))) as engine:
            engine.backend.load(weights)
            logits, experts = engine.teacher_force(tokens, _BUCKET)
        starts = self.lowered.plan.choice_starts
        return logits, {r: experts[:, at : at + r.size // 2] for r, at in starts.items()}
