"""Checks prompts and counts, so that nothing wrong is ever launched."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from mpkspec.checkpoint.open import Checkpoint
from mpkspec.errors import InputError
from mpkspec.ir.values import Array
from mpkspec.runtime.executor import Request
from mpkspec.schema import limits

Prompt = str | Sequence[int]

DEFAULT_NEW_TOKENS = 128


def _is_whole(number: Any) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool)


def check_count(what: str, count: Any, most: int) -> int:
    if not _is_whole(count) or not 1 <= count <= most:
        raise InputError(f"{what} must be a whole number from 1 to {most:,}, not {count!r}")
    return int(count)


def _plain(prompt: Any) -> Any:
    """Arrays and tensors as lists."""
    return prompt.tolist() if hasattr(prompt, "tolist") else prompt


def is_one_prompt(prompt: Any) -> bool:
    items = _plain(prompt)
    if not isinstance(items, list | tuple) or not items:
        return True
    return not isinstance(_plain(items[0]), str | list | tuple | range)


@dataclass(frozen=True)
class Requests:
    checkpoint: Checkpoint
    vocabulary: int
    max_context: int

    def _encode(self, text: str, chat: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the prompt is not valid Unicode at character {error.start}"
            ) from None
        return self.checkpoint.codec.encode(text, chat)

    def token_ids(self, prompt: Any, chat: bool) -> Array:
        if chat and not isinstance(prompt, str):
            raise InputError("a chat prompt must be text, not token ids")
        ids = self._encode(prompt, chat) if isinstance(prompt, str) else _plain(prompt)
        if not isinstance(ids, list | tuple | range):
            raise InputError(f"a prompt is text or a list of token ids, not {type(ids).__name__}")
        if not ids:
            raise InputError("the prompt is empty; it needs at least one token")
        if len(ids) > self.max_context:
            raise InputError(
                f"the prompt has {len(ids):,} tokens, beyond the context of {self.max_context:,}"
            )
        for at, token in enumerate(ids):
            if not _is_whole(token) or not 0 <= token < self.vocabulary:
                raise InputError(
                    f"token id {token!r}, at place {at} of the prompt, is outside the vocabulary: "
                    f"ids are whole numbers from 0 to {self.vocabulary - 1:,}"
                )
        return np.array(ids, np.int64)

    def _request(
        self, prompt: Any, new_tokens: int | None, chat: bool, ignore_eos: bool
    ) -> Request:
        ids = self.token_ids(prompt, chat)
        room = self.max_context - len(ids)
        new_tokens = new_tokens or max(1, min(DEFAULT_NEW_TOKENS, room))
        if new_tokens > room:
            raise InputError(
                f"{len(ids):,} prompt tokens and {new_tokens:,} new ones are beyond the context of "
                f"{self.max_context:,}; ask for fewer, or raise the context"
            )
        return Request(ids, new_tokens, frozenset() if ignore_eos else self.checkpoint.stop_tokens)

    def make(
        self, prompts: Any, new_tokens: int | None, chat: bool, ignore_eos: bool
    ) -> list[Request]:
        if new_tokens is not None:
            new_tokens = check_count("the number of new tokens", new_tokens, limits.SIZE)
        requests = []
        for number, prompt in enumerate(prompts, 1):
            try:
                requests.append(self._request(prompt, new_tokens, chat, ignore_eos))
            except InputError as error:
                if len(prompts) == 1:
                    raise
                raise InputError(f"prompt {number}: {error}") from None
        return requests
