"""Token masks from llguidance. This module is imported only once a request needs a grammar."""

import re
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from mpkspec.errors import FieldError, InputError, RunError
from mpkspec.ir.values import Array
from mpkspec.text.reply.lark import Lark
from mpkspec.text.reply.syntax import Syntax
from mpkspec.text.reply.wanted import Wanted
from mpkspec.text.tokenizer import CheckpointTokenizer

_CACHED_GRAMMARS = 32
_ERROR_CHARACTERS = 300
# The defaults fail in the middle of an object with some hundreds of optional properties.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)
# llguidance follows $refs by recursion, with some kB of stack for each level of a schema. A long
# chain of them overflows a usual thread's stack, which would end the process.
_STACK_BYTES = 256 << 20
_STACK_LOCK = threading.Lock()


def _cause(matcher: LLMatcher) -> str:
    """Without the place in the grammar, or the lines of it that llguidance quotes."""
    error = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", matcher.get_error())
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    first, *rest = error.strip().splitlines() or [""]
    details = [line.removeprefix("error:") for line in rest if line.startswith("error:")]
    return (first.partition(" Enable '")[0] + "".join(details))[:_ERROR_CHARACTERS]


def _bits(tokens: Array, words: int) -> Array:
    is_set = np.zeros(32 * words, bool)
    is_set[tokens] = True
    return np.packbits(is_set, bitorder="little").view(np.uint32)


class TokenGrammar:
    """Where one sequence stands in a grammar. Once that is complete, only stop tokens may come."""

    def __init__(self, matcher: LLMatcher, others: Array, stops: Array) -> None:
        self._matcher, self._others, self._stops = matcher, others, stops

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RunError(f"the reply's grammar failed: {_cause(self._matcher)}")

    def allowed(self) -> Array:
        """Bit `t % 32` of word `t // 32` is set if the token `t` may come next."""
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(self._others)]
        self._check()
        # A stop token may also be ordinary text, which must not end the reply early.
        allowed = allowed & self._others
        return allowed | self._stops if self._matcher.is_accepting() else allowed

    def accept(self, token: int) -> None:
        if not self._stops[token // 32] >> token % 32 & 1:
            self._matcher.consume_token(token)
            self._check()

    def copy(self) -> "TokenGrammar":
        return TokenGrammar(self._matcher.deep_copy(), self._others, self._stops)


class Grammars:
    """Compiles grammars for one model, and keeps the latest. Any thread may use it."""

    def __init__(
        self, codec: CheckpointTokenizer, vocabulary: int, stop_tokens: Collection[int]
    ) -> None:
        if not stop_tokens:
            raise InputError("a schema, a grammar or a forced call needs a model with an EOS token")
        ends = [token for token in sorted(stop_tokens) if token < codec.size] or None
        try:
            self._tokenizer = LLTokenizer(codec.as_json(), max(vocabulary, codec.size), ends)
        except ValueError as error:
            cause = str(error)[:_ERROR_CHARACTERS]
            raise InputError(f"grammars do not support this model's tokenizer: {cause}") from None
        is_special = self._tokenizer.is_special_token
        self._special = {text: id for text, id in codec.added_tokens.items() if is_special(id)}
        self._stop_tokens, words = stop_tokens, -(-vocabulary // 32)
        self._stops = _bits(np.array(list(stop_tokens)), words)
        self._others = _bits(np.arange(min(vocabulary, codec.size)), words) & ~self._stops
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def _compile(self, lark: str) -> LLMatcher:
        with ThreadPoolExecutor(1) as thread:
            with _STACK_LOCK:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    job = thread.submit(
                        LLMatcher, self._tokenizer, lark, log_level=0, limits=_LIMITS
                    )
                finally:
                    threading.stack_size(usual)
            matcher = job.result()
        matcher.compute_bitmask()  # some limits show only now
        return matcher

    def _matcher(self, syntax: Syntax, wanted: Wanted) -> LLMatcher:
        return self._compiled(Lark(self._special, self._stop_tokens).write(syntax, wanted))

    def start(self, syntax: Syntax, wanted: Wanted) -> TokenGrammar:
        if pattern := wanted.pattern:  # alone, or one that nothing fits would fail after reasoning
            failed = self._matcher(Syntax(), Wanted(pattern=pattern))
            if failed.is_error():
                raise FieldError(pattern.field, f"is not supported: {_cause(failed)}")
        if not (matcher := self._matcher(syntax, wanted)).is_error():
            return TokenGrammar(matcher, self._others, self._stops).copy()
        for tool in filter(wanted.checks, wanted.tools.values()):  # to name the one at fault
            alone = replace(wanted, tools={tool.name: tool}, must_call=True)
            if (failed := self._matcher(syntax, alone)).is_error():
                raise FieldError(tool.field, f"is not supported: {_cause(failed)}")
        field = "tools" if wanted.must_call or wanted.schema is None else "schema"
        raise FieldError(field, f"is not supported: {_cause(matcher)}")
