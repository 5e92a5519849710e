"""The Python API: load a spec, and generate with it."""

import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Self, Unpack, overload

from mpkspec.api.conversation import Conversation, check_opening
from mpkspec.api.drafter import with_draft
from mpkspec.api.drafter_weights import drafter_weights
from mpkspec.api.options import Keywords, Options
from mpkspec.api.prepared import Prepared, prepare
from mpkspec.api.prompt_list import PromptList
from mpkspec.api.prompts import (
    Bounds,
    Prompt,
    Requests,
    check_batch,
    check_new_tokens,
    is_one_prompt,
)
from mpkspec.api.results import Delta, Generation
from mpkspec.api.scores import score
from mpkspec.api.stream import Completion, Stream, listener, read_all
from mpkspec.api.tokenizer import Tokenizer
from mpkspec.arguments import check_count
from mpkspec.checkpoint.as_spec import resolve_spec
from mpkspec.checkpoint.open import Checkpoint, open_checkpoint, open_tokenizer
from mpkspec.checkpoint.overwrite import check_output
from mpkspec.device.backend import Backend
from mpkspec.device.open import open_backend
from mpkspec.engine.engine import Engine
from mpkspec.errors import InputError
from mpkspec.ir.bucket import ALIASES, bucket_named
from mpkspec.ir.sampling import Sampling
from mpkspec.ir.values import Array
from mpkspec.lower.pipeline import Lowered, lower, with_format_overrides
from mpkspec.schema import limits
from mpkspec.schema.spec import CONTEXT_PARAM, Overrides
from mpkspec.text.tokenizer import Message
from mpkspec.trace.file import save_trace

log = logging.getLogger("mpkspec")


class Model:
    """A compiled spec with its weights on a device. Calls from several threads share steps."""

    def __init__(
        self, lowered: Lowered, backend: Backend, checkpoint: Checkpoint, max_context: int
    ) -> None:
        self._lowered, self._checkpoint = lowered, checkpoint
        self._requests = Requests(lowered.graph.vocabulary, max_context, checkpoint)
        self._engine = Engine(backend)
        weakref.finalize(self, self._engine.close).atexit = False

    @property
    def device(self) -> str:
        """`cuda` or `cpu`."""
        return self._engine.backend.device

    @property
    def max_context(self) -> int:
        return self._requests.max_context

    @property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._requests)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the weights and the KV cache, and fails any call or stream that has not ended."""
        self._engine.close()

    @overload
    def generate(  # type: ignore[overload-overlap]  # text is also a sequence of texts
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        ignore_eos: bool = False,
        batch: int | None = None,
        on_text: Callable[[str], object] | None = None,
        on_delta: Callable[[Delta], object] | None = None,
        on_done: Callable[[Generation], object] | None = None,
        trace: str | PathLike[str] | None = None,
        **options: Unpack[Keywords],
    ) -> Generation: ...

    @overload
    def generate(
        self,
        prompt: Sequence[Prompt],
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        ignore_eos: bool = False,
        batch: int | None = None,
        on_text: Callable[[str], object] | None = None,
        on_delta: Callable[[Delta], object] | None = None,
        on_done: Callable[[Generation], object] | None = None,
        trace: str | PathLike[str] | None = None,
        **options: Unpack[Keywords],
    ) -> list[Generation]: ...

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        ignore_eos: bool = False,
        batch: int | None = None,
        on_text: Callable[[str], object] | None = None,
        on_delta: Callable[[Delta], object] | None = None,
        on_done: Callable[[Generation], object] | None = None,
        trace: str | PathLike[str] | None = None,
        **options: Unpack[Keywords],
    ) -> Generation | list[Generation]:
        """Generates from text, token ids or a list of messages. A list of prompts gives a list.

        `max_new_tokens` defaults to 128, or to what the context leaves. `chat` wraps text in the
        checkpoint's chat template. `on_text` gets the text as it comes, `on_delta` all that each
        token adds, and `on_done` each finished Generation. `trace` is a file to save each task's
        timestamps in.

        Up to `batch` prompts of a list, by default 32 and at most 256, run side by side, and are
        reported in the list's order. If one fails alone, the others finish before its error is
        raised.

        Generation is greedy unless `temperature`, `top_k`, `top_p` or `min_p` is given, or
        `checkpoint_defaults` is true and the checkpoint samples. `seed` repeats a sampled run.
        The text ends before any of the `stop` strings. `Keywords` lists the other `options`.
        """
        single, checked, rows = is_one_prompt(prompt), Options(**options), check_batch(batch)
        prompts: Sequence[object] = [prompt] if single else prompt
        prepared = self._prepare(prompts, max_new_tokens, chat, ignore_eos, checked)
        listen = listener(on_text, on_delta)
        if trace is not None:
            weights, adapter = self._checkpoint.name, self._checkpoint.adapter
            spec = self._lowered.with_drafters_sources
            check_output(Path(trace), spec=spec, weights=weights, adapter=adapter)
        with self._tracing(trace):
            if len(prepared) > 1:
                return PromptList(self._engine, prepared, listen, on_done).run(rows)
            result = read_all(self._start(prepared[0]), listen)
            if on_done:
                on_done(result)
            return result if single else [result]

    @contextmanager
    def _tracing(self, path: str | PathLike[str] | None) -> Iterator[None]:
        if path is None:
            yield
            return
        recorder = None
        try:
            with self._engine.tracing() as recorder:
                yield
        finally:  # a run that failed is the one most worth a look
            if recorder and recorder.has_steps:
                save_trace(recorder.finish(), Path(path))

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        ignore_eos: bool = False,
        **options: Unpack[Keywords],
    ) -> Stream:
        """As `generate` for one prompt, but gives an iterator over the pieces of the text."""
        if not is_one_prompt(prompt):
            raise InputError("`stream` takes one prompt; `generate` takes a list")
        checked = Options(**options)
        (prepared,) = self._prepare([prompt], max_new_tokens, chat, ignore_eos, checked)
        return self._start(prepared)

    def chat(
        self,
        system: str | None = None,
        max_new_tokens: int | None = None,
        **options: Unpack[Keywords],
    ) -> Conversation:
        """Starts a conversation, which uses the prefix cache unless `prefix_cache` is false.

        `max_new_tokens` bounds each answer, by default to 2,048. `options` are as in `generate`.
        """
        options.setdefault("prefix_cache", True)
        checked = Options(**options)
        return Conversation(self, self._engine, self._requests, system, max_new_tokens, checked)

    def _prepare(
        self,
        prompts: Sequence[object],
        new_tokens: int | None,
        chat: bool,
        ignore_eos: bool,
        how: Options,
    ) -> list[Prepared]:
        check_new_tokens(new_tokens)
        return prepare(
            self._requests,
            prompts,
            new_tokens,
            how,
            chat=chat,
            ignore_eos=ignore_eos,
            whole_text=True,
        )

    def _start(self, prepared: Prepared) -> Stream:
        return Stream(Completion(self._engine, prepared), self)

    def score(self, prompts: Sequence[Prompt], *, batch: int | None = None) -> list[list[float]]:
        """For each prompt, the log-probability of each token but the first, given those before it.

        Up to `batch` prompts, by default 32 and at most 256, run side by side.
        """
        if is_one_prompt(prompts) and not (isinstance(prompts, list | tuple) and not prompts):
            raise InputError("`score` takes a list of prompts; for one, write `score([prompt])`")
        prepared = prepare(self._requests, prompts, 0, Options(), scores_prompt=True)
        return score(self._engine, prepared, check_batch(batch))

    def logits(self, tokens: Prompt, *, kind: str = "prefill") -> Array:
        """Teacher-forced float32 logits [tokens, vocabulary], from the bucket that `kind` names."""
        buckets = [name for name, own in self._engine.backend.buckets.items() if not own.verifies]
        if not isinstance(kind, str) or bucket_named(kind) not in buckets:
            kinds = [*buckets, *(alias for alias, name in ALIASES.items() if name in buckets)]
            raise InputError(f"`kind` must be one of {', '.join(kinds)}, not {kind!r}")
        ids = self._requests.token_ids(tokens)
        return self._engine.teacher_force(ids, bucket_named(kind))[0]


def load(
    spec: str | PathLike[str],
    weights: str | PathLike[str] | None = None,
    device: object = "auto",
    *,
    max_context: int | None = None,
    overrides: Overrides = (),
    sms: int | None = None,
    deadline_s: float = limits.DEADLINE_S,
    tensor_parallel: int | None = None,
    share_gpu: bool = False,
    cache_gb: float | None = None,
    adapter: str | PathLike[str] | None = None,
    quantize: str | None = None,
    kv_cache: str | None = None,
    draft: str | PathLike[str] | None = None,
    draft_tokens: int | None = None,
) -> Model:
    """Compiles a spec and loads its weights.

    `spec` is a path, a shipped name, or a checkpoint folder or Hub id, whose config is imported.
    `weights` is a folder, a Hub id, `random` or `random:SEED`; the default is the spec's
    `checkpoint`. `device` is `auto`, `cuda` or `cpu`, or such a `torch.device`. `overrides` maps
    params to values, or is `NAME=VALUE` texts. `sms` limits the SMs used, and `deadline_s` any one
    wait inside the kernel.

    `tensor_parallel` is the number of GPUs to divide the model over, in place of the spec's
    `parallel`. With `share_gpu`, those ranks all run on the first GPU.

    `cache_gb` limits the GiB of KV pages on each GPU. By default they may take the free memory.

    `adapter` is the folder or the Hub id of a PEFT LoRA, which is merged into the weights.
    `quantize` is a format such as `fp8`, in place of the spec's section; it applies after that.
    `kv_cache` is `bf16` or `fp8`, likewise.

    `draft` turns on speculative decoding, in place of the spec's section: `ngram`, `mtp` for
    the checkpoint's own multi-token head, a drafter given as `spec` is, or `none`.
    `draft_tokens` is the most that a sequence drafts in a round.
    """
    reference = resolve_spec(Path(spec) if isinstance(spec, PathLike) else spec)
    lowered = lower(
        reference, with_format_overrides(overrides, quantize, kv_cache), tensor_parallel
    )
    return load_lowered(
        with_draft(lowered, draft, draft_tokens),
        weights,
        device,
        max_context,
        sms,
        deadline_s,
        share_gpu=share_gpu,
        cache_gb=cache_gb,
        adapter=adapter,
    )


def settle_context(lowered: Lowered, context: int | None) -> tuple[Lowered, int]:
    """The model as it will run, and its context limit. Warns of what may surprise in either."""
    trained, table = lowered.spec.context, lowered.graph.most_positions or limits.SIZE
    if context is None:
        context = min(trained, table)
    elif (context := check_count("the context", context, limits.SIZE)) > table:
        raise InputError(f"a context of {context:,} is beyond the {table:,} learned positions")
    lowered = lowered.for_context(context)
    for note in lowered.graph.context_notes:
        log.warning("%s", note)
    if context > trained:
        log.warning(
            "a context of %d is beyond the spec's %s of %d", context, CONTEXT_PARAM, trained
        )
    if unread := lowered.steps_that_waste_weights():
        log.warning(
            "nothing reads %s, so weights that lead to it have no effect", ", ".join(unread)
        )
    return lowered, context


def load_lowered(
    lowered: Lowered,
    weights: str | PathLike[str] | None,
    device: object,
    max_context: int | None = None,
    sms: int | None = None,
    deadline_s: float = limits.DEADLINE_S,
    *,
    share_gpu: bool = False,
    cache_gb: float | None = None,
    adapter: str | PathLike[str] | None = None,
    tokenizer: str | None = None,
    prompts: Sequence[Prompt] = (),
    new_tokens: int | None = None,
    chat: bool = False,
    options: Options | None = None,
    opening: list[Message] | None = None,
    will_serve: bool = False,
) -> Model:
    """The keywords from `prompts` on describe the first call. It is checked before weights load."""
    lowered, max_context = settle_context(lowered, max_context)
    Bounds(lowered.graph.vocabulary, max_context).check(prompts, new_tokens, chat)
    codec = None if tokenizer is None else open_tokenizer(tokenizer)
    backend = open_backend(lowered, device, sms, deadline_s, share_gpu, cache_gb)
    try:
        source = Path(weights) if isinstance(weights, PathLike) else weights
        lora = Path(adapter) if isinstance(adapter, PathLike) else adapter
        checkpoint = open_checkpoint(source, lowered.spec, lowered.graph, codec, lora)
        requests = Requests(lowered.graph.vocabulary, max_context, checkpoint)
        (options := options or Options()).distribution(checkpoint)
        coming = prepare(requests, prompts, new_tokens, options, chat=chat, sampling=Sampling())
        if opening is not None:
            check_opening(requests, opening, new_tokens, options)
        # Only the weights show which tied tensors differ, and which matrices are not quantised.
        stored, of_drafter = checkpoint.weights, None
        fitted = lowered.as_stored(stored.untied, stored.unquantised, max_context)
        if lowered.has_draft_model:
            fitted, of_drafter = drafter_weights(fitted, checkpoint, source)
        if fitted is not lowered:
            backend.close()
            lowered = fitted
            backend = open_backend(lowered, backend.device, sms, deadline_s, share_gpu, cache_gb)
        if coming:
            rows, end = sum(len(p.prompt) for p in coming), max(p.cached_tokens for p in coming)
            backend.anticipate(backend.bucket_for(rows).name, backend.bucket_for(1, end - 1).name)
        if will_serve:
            backend.anticipate(*backend.buckets_within(max_context))
        backend.load(checkpoint.weights, of_drafter)
    except BaseException:
        backend.close()
        raise
    return Model(lowered, backend, checkpoint, max_context)
