"""Token masks from llguidance. This module is imported only once a request needs a grammar."""

import re
import threading
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from mpkspec.errors import FieldError, InputError, RunError
from mpkspec.ir.values import Array
from mpkspec.text.reply.lark import Lark
from mpkspec.text.reply.pattern import OwnGrammar
from mpkspec.text.reply.syntax import Syntax
from mpkspec.text.reply.wanted import Wanted
from mpkspec.text.tokenizer import CheckpointTokenizer

_CACHED_GRAMMARS = 32
_ERROR_CHARACTERS = 300
# The defaults fail in the middle of an object with some hundreds of optional properties.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)
# An ambiguous grammar's items cost far more each, and every request waits for its mask.
_OWN_GRAMMAR_LIMITS = LLParserLimits(verbose_errors=False)
_OWN_SPARE_S, _OWN_TOKEN_S = 1.0, 0.02  # CPU time allowed at first, and added by each token
# llguidance follows $refs by recursion, with some kB of stack for each level of a schema. A long
# chain of them overflows a usual thread's stack, which would end the process.
_STACK_BYTES = 256 << 20
_STACK_LOCK = threading.Lock()


def _cause(matcher: LLMatcher) -> str:
    """llguidance's error, without the place in the grammar or the lines that it quotes."""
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
        return type(self)(self._matcher.deep_copy(), self._others, self._stops)


class _MeteredGrammar(TokenGrammar):
    """Limits the CPU time of a user's grammar, as llguidance does not for an ambiguous one."""

    _overdrawn_s = 0.0

    def allowed(self) -> Array:
        began_s = time.thread_time()
        allowed = super().allowed()
        self._overdrawn_s += time.thread_time() - began_s
        if self._overdrawn_s > _OWN_SPARE_S:
            raise InputError("the grammar's masks take too long; make it less ambiguous")
        return allowed

    def accept(self, token: int) -> None:
        self._overdrawn_s = max(0, self._overdrawn_s - _OWN_TOKEN_S)
        super().accept(token)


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

    def _compile(self, lark: str, is_own: bool) -> LLMatcher:
        limits = _OWN_GRAMMAR_LIMITS if is_own else _LIMITS
        with ThreadPoolExecutor(1) as thread:
            with _STACK_LOCK:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    job = thread.submit(
                        LLMatcher, self._tokenizer, lark, log_level=0, limits=limits
                    )
                finally:
                    threading.stack_size(usual)
            matcher = job.result()
        matcher.compute_bitmask()  # some limits show only now
        return matcher

    def _matcher(self, syntax: Syntax, wanted: Wanted) -> LLMatcher:
        lark = Lark(self._special, self._stop_tokens).write(syntax, wanted)
        return self._compiled(lark, isinstance(wanted.pattern, OwnGrammar))

    def start(self, syntax: Syntax, wanted: Wanted) -> TokenGrammar:
        if pattern := wanted.pattern:  # alone, or one that nothing fits would fail after reasoning
            failed = self._matcher(Syntax(), Wanted(pattern=pattern))
            if failed.is_error():
                raise FieldError(pattern.field, f"is not supported: {_cause(failed)}")
        if not (matcher := self._matcher(syntax, wanted)).is_error():
            kind = _MeteredGrammar if isinstance(wanted.pattern, OwnGrammar) else TokenGrammar
            return kind(matcher, self._others, self._stops).copy()
        for tool in filter(wanted.checks, wanted.tools.values()):  # to name the one at fault
            alone = replace(wanted, tools={tool.name: tool}, must_call=True)
            if (failed := self._matcher(syntax, alone)).is_error():
                raise FieldError(tool.field, f"is not supported: {_cause(failed)}")
        field = "tools" if wanted.must_call or wanted.schema is None else "schema"
        raise FieldError(field, f"is not supported: {_cause(matcher)}")
