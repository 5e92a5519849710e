"""The Python API: load a spec, and generate with it."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal, Self, overload

from mpkspec.checkpoint.as_spec import resolve_spec
from mpkspec.checkpoint.open import Checkpoint, open_checkpoint
from mpkspec.checkpoint.text import TextStream
from mpkspec.errors import InputError, RunError
from mpkspec.files import check_writable
from mpkspec.ir.values import Array
from mpkspec.lower.pipeline import Lowered, lower
from mpkspec.runtime.devices import open_executor
from mpkspec.runtime.executor import Executor, Request
from mpkspec.runtime.requests import Bounds, Prompt, Requests, check_count, is_one_prompt
from mpkspec.schema import limits
from mpkspec.schema.spec import CONTEXT_PARAM, Overrides
from mpkspec.trace.file import save_trace
from mpkspec.trace.record import Recorder

log = logging.getLogger("mpkspec")


@dataclass(frozen=True)
class Generation:
    """What one prompt gave. `token_ids` are the new ones, with the stop token if one came."""

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    device: str
    prompt_tokens: int
    first_token_ms: float
    ms_per_token: float | None  # from the first new token to the last; None if there was only one


class Model:
    """A compiled spec with its weights on a device. It serves one call at a time."""

    def __init__(
        self, lowered: Lowered, executor: Executor, checkpoint: Checkpoint, max_context: int
    ) -> None:
        self._lowered, self._executor, self._checkpoint = lowered, executor, checkpoint
        self._requests = Requests(lowered.graph.vocabulary, max_context, checkpoint)
        self._lock, self._in_call = threading.RLock(), False
        self._close = weakref.finalize(self, executor.close)
        self._close.atexit = False

    @property
    def device(self) -> str:
        """`cuda` or `cpu`."""
        return self._executor.device

    @property
    def max_context(self) -> int:
        return self._requests.max_context

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the weights and the KV cache."""
        if self._close.alive:
            with self._exclusive():
                self._close()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock:
            if not self._close.alive:
                raise RunError("this model has been closed")
            if self._in_call:
                raise RunError("a model cannot be used from its own `on_text` callback")
            self._in_call = True
            try:
                yield
            finally:
                self._in_call = False

    @overload
    def generate(  # type: ignore[overload-overlap]  # text is also a sequence of texts
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        ignore_eos: bool = False,
        on_text: Callable[[str], object] | None = None,
        on_done: Callable[[Generation], object] | None = None,
        trace: str | PathLike[str] | None = None,
    ) -> Generation: ...

    @overload
    def generate(
        self,
        prompt: Sequence[Prompt],
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        ignore_eos: bool = False,
        on_text: Callable[[str], object] | None = None,
        on_done: Callable[[Generation], object] | None = None,
        trace: str | PathLike[str] | None = None,
    ) -> list[Generation]: ...

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        ignore_eos: bool = False,
        on_text: Callable[[str], object] | None = None,
        on_done: Callable[[Generation], object] | None = None,
        trace: str | PathLike[str] | None = None,
    ) -> Generation | list[Generation]:
        """Greedy generation from text or token ids. A list of prompts gives a list.

        `max_new_tokens` defaults to 128, or to what the context leaves. `chat` wraps text in the
        checkpoint's chat template. `on_text` gets the text as it comes, and `on_done` each finished
        Generation. `trace` is a file to save each task's timestamps in.
        """
        single = is_one_prompt(prompt)
        requests = self._requests.make(
            [prompt] if single else prompt, max_new_tokens, chat, ignore_eos
        )
        if trace is not None:
            check_writable(Path(trace))
        results = []
        with self._exclusive():
            recorder = None if trace is None else self._executor.recorder()
            try:
                for request in requests:
                    results.append(self._complete(request, recorder, on_text))
                    if on_done:
                        on_done(results[-1])
            finally:  # a run that failed is the one most worth a look
                if recorder and recorder.has_steps and trace is not None:
                    save_trace(recorder.finish(), Path(trace))
        return results[0] if single else results

    def _complete(
        self, request: Request, recorder: Recorder | None, on_text: Callable[[str], object] | None
    ) -> Generation:
        stream = TextStream(self._checkpoint.codec, request.prompt.tolist())
        ids: list[int] = []
        pieces: list[str] = []

        def say(piece: str) -> None:
            pieces.append(piece)
            if piece and on_text:
                on_text(piece)

        first = last = began = time.perf_counter()
        with closing(self._executor.generate(request, recorder)) as tokens:
            for token in tokens:
                last = time.perf_counter()
                first = first if ids else last
                ids.append(token)
                if token not in request.stop_tokens:
                    say(stream.push(token))
        say(stream.flush())
        return Generation(
            text="".join(pieces),
            token_ids=ids,
            finish_reason="stop" if ids[-1] in request.stop_tokens else "length",
            device=self.device,
            prompt_tokens=len(request.prompt),
            first_token_ms=(first - began) * 1e3,
            ms_per_token=(last - first) * 1e3 / (len(ids) - 1) if len(ids) > 1 else None,
        )

    def logits(self, tokens: Prompt, *, step: Literal["prefill", "decode"] = "prefill") -> Array:
        """Teacher-forced float32 logits [tokens, vocabulary], from one kind of step."""
        if step not in self._executor.programs:
            raise InputError(f"`step` must be {' or '.join(self._executor.programs)}, not {step!r}")
        ids = self._requests.token_ids(tokens, chat=False)
        with self._exclusive():
            return self._executor.logits(ids, step)


def load(
    spec: str | PathLike[str],
    weights: str | PathLike[str] | None = None,
    device: str = "auto",
    *,
    max_context: int | None = None,
    overrides: Overrides = (),
    sms: int | None = None,
    deadline_s: float = limits.DEADLINE_S,
) -> Model:
    """Compiles a spec and loads its weights.

    `spec` is a path, a shipped name, or a checkpoint folder or Hub id, whose config is imported.
    `weights` is a folder, a Hub id, `random` or `random:SEED`; the default is the spec's
    `checkpoint`. `device` is `auto`, `cuda` or `cpu`. `overrides` maps params to values, or is
    `NAME=VALUE` texts. `sms` limits the SMs used, and `deadline_s` any one wait inside the kernel.
    """
    lowered = lower(resolve_spec(Path(spec) if isinstance(spec, PathLike) else spec), overrides)
    return load_lowered(lowered, weights, device, max_context, sms, deadline_s)


def load_lowered(
    lowered: Lowered,
    weights: str | PathLike[str] | None,
    device: str,
    max_context: int | None = None,
    sms: int | None = None,
    deadline_s: float = limits.DEADLINE_S,
    *,
    prompts: Sequence[Prompt] = (),
    new_tokens: int | None = None,
    chat: bool = False,
) -> Model:
    """The last three describe a call to come, to be refused before the slow work if it is wrong."""
    trained, table = lowered.spec.context, lowered.graph.most_positions or limits.SIZE
    if max_context is None:
        max_context = min(trained, table)
    elif (max_context := check_count("the context", max_context, limits.SIZE)) > table:
        raise InputError(f"a context of {max_context:,} is beyond the {table:,} learned positions")
    lowered = lowered.for_context(max_context)
    for note in lowered.graph.context_notes:
        log.warning("%s", note)
    if max_context > trained:
        log.warning(
            "a context of %d is beyond the spec's %s of %d", max_context, CONTEXT_PARAM, trained
        )
    if unread := lowered.steps_that_waste_weights():
        log.warning(
            "nothing reads %s, so weights that lead to it have no effect", ", ".join(unread)
        )
    Bounds(lowered.graph.vocabulary, max_context).check(prompts, new_tokens, chat)
    executor = open_executor(lowered, device, sms, deadline_s)
    try:
        source = Path(weights) if isinstance(weights, PathLike) else weights
        checkpoint = open_checkpoint(source, lowered.spec, lowered.graph)
        Requests(lowered.graph.vocabulary, max_context, checkpoint).make(prompts, new_tokens, chat)
        executor.load(checkpoint.weights)
    except BaseException:
        executor.close()
        raise
    return Model(lowered, executor, checkpoint, max_context)
