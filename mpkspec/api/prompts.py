"""Checks prompts and counts, so that nothing wrong is ever launched."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from mpkspec.arguments import as_python, check_count, is_whole, shown
from mpkspec.checkpoint.open import Checkpoint
from mpkspec.errors import FieldError, InputError
from mpkspec.ir.layout import MAX_SEQUENCES
from mpkspec.ir.values import Array
from mpkspec.schema import limits
from mpkspec.text.messages import check_messages
from mpkspec.text.reply.wanted import Wanted

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages
T = TypeVar("T")

DEFAULT_BATCH = 32
DEFAULT_NEW_TOKENS = 128
_SAMPLED_CHARACTERS = 16  # for each token of the context; prose has about four


class ContextFullError(InputError):
    """A prompt or a conversation leaves no room in the context for an answer."""


def check_new_tokens(count: Any) -> None:
    if count is not None:
        check_count("the number of new tokens", count, limits.SIZE)


def check_batch(rows: Any) -> int:
    """The most sequences to run side by side."""
    return DEFAULT_BATCH if rows is None else check_count("the batch", rows, MAX_SEQUENCES)


def check_text(what: str, text: Any) -> str:
    if not isinstance(text, str):
        raise InputError(f"{what} must be text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} is not valid Unicode at character {error.start}") from None
    return text


def _shape(ids: Any) -> list[int]:
    """The shape of nested lists, going by the first item at each level."""
    shape: list[int] = []
    while isinstance(ids, list | tuple | range) and len(shape) < limits.NESTING:
        shape.append(len(ids))
        ids = as_python(ids[0]) if ids else None
    return shape


def is_one_prompt(prompt: Any) -> bool:
    items = as_python(prompt)
    if not isinstance(items, list | tuple) or not items:
        return True
    return not isinstance(as_python(items[0]), str | list | tuple | range)


def as_messages(prompt: Any, chat: bool) -> list[Any] | None:
    """The prompt as a list of messages, or None if no chat template applies to it."""
    if chat and isinstance(prompt, str):
        return [{"role": "user", "content": check_text("the prompt", prompt)}]
    is_list = isinstance(prompt, list | tuple)
    return list(prompt) if is_list and prompt and isinstance(prompt[0], Mapping) else None


def each_prompt(prompts: Any, check: Callable[[Any], T]) -> list[T]:
    """Maps `check` over the prompts. If there are several, an error says which is wrong."""
    results = []
    for number, prompt in enumerate(prompts, 1):
        try:
            results.append(check(prompt))
        except InputError as error:
            if len(prompts) == 1:
                raise
            if isinstance(error, FieldError) and not error.field.startswith("messages"):
                raise FieldError(error.field, f"{error.problem} (at prompt {number})") from None
            kind = ContextFullError if isinstance(error, ContextFullError) else InputError
            raise kind(f"prompt {number}: {error}") from None
    return results


@dataclass(frozen=True)
class Bounds:
    """What can be checked without a checkpoint: ids and counts."""

    vocabulary: int
    max_context: int

    def known_ids(self, ids: Any, what: str) -> Array:
        """Checks that each id is in the vocabulary. The context does not limit their number."""
        if not isinstance(ids := as_python(ids), list | tuple | range):
            raise InputError(f"token ids come as a list, not as {type(ids).__name__}")
        if set(map(type, ids)) == {int}:  # far quicker than the checks that can say what is wrong
            with suppress(OverflowError):
                array = np.fromiter(ids, np.int64, len(ids))
                if array.min() >= 0 and array.max() < self.vocabulary:
                    return array
        ids = [as_python(token) for token in ids]  # iterating over a tensor gives tensors
        if len(shape := _shape(ids)) > 1:
            raise InputError(
                f"the token ids have the shape {shape}, but a prompt has one dimension; "
                "give one row, as in `ids[0]`"
            )
        for at, token in enumerate(ids):
            if not is_whole(token):
                raise InputError(
                    f"{what} has {shown(token)} at place {at}, but token ids are whole numbers"
                )
            if not 0 <= token < self.vocabulary:
                raise InputError(
                    f"token id {shown(token)}, at place {at} of {what}, is outside the "
                    f"vocabulary: ids are whole numbers from 0 to {self.vocabulary - 1:,}"
                )
        return np.array(ids, np.int64)

    def _ids(self, prompt: Any, chat: bool = False) -> Array:
        if chat:
            raise InputError("a chat prompt must be text, not token ids")
        ids = as_python(prompt)
        if not isinstance(ids, list | tuple | range):
            raise InputError(
                f"a prompt is text, or a list of token ids or of messages, not {type(ids).__name__}"
            )
        if not ids:
            raise InputError("the prompt is empty; it needs at least one token")
        if len(ids) > self.max_context:
            raise ContextFullError(
                f"the prompt has {len(ids):,} tokens, beyond the context of {self.max_context:,}"
            )
        return self.known_ids(ids, "the prompt")

    def new_tokens(self, ids: Array, asked: int | None, default: int = DEFAULT_NEW_TOKENS) -> int:
        room = self.max_context - len(ids)
        count = int(max(1, min(default, room)) if asked is None else asked)
        if count > room:
            raise ContextFullError(
                f"{len(ids):,} prompt tokens and {count:,} new ones are beyond the context of "
                f"{self.max_context:,}; ask for fewer, or raise the context"
            )
        return count

    def check(self, prompts: Any, new_tokens: int | None, chat: bool) -> None:
        def check_one(prompt: Any) -> None:
            if not (isinstance(prompt, str) or as_messages(prompt, chat)):
                self.new_tokens(self._ids(prompt, chat), new_tokens)
            elif new_tokens and new_tokens >= self.max_context:
                raise InputError(
                    f"a prompt and {new_tokens:,} new tokens are beyond the context of "
                    f"{self.max_context:,}; ask for fewer, or raise the context"
                )

        check_new_tokens(new_tokens)
        each_prompt(prompts, check_one)


@dataclass(frozen=True)
class Requests(Bounds):
    checkpoint: Checkpoint

    def _far_too_long(self, text: str) -> bool:
        """Tokenising takes some 250 bytes of memory a character, so this avoids most of it."""
        codec, sampled = self.checkpoint.codec, _SAMPLED_CHARACTERS * self.max_context
        if len(text) <= sampled:
            return False
        if len(text) > codec.most_characters(self.max_context):
            return True
        return len(codec.encode(text[:sampled])) > 2 * self.max_context

    def _encode(self, text: str) -> list[int]:
        if self._far_too_long(check_text("the prompt", text)):
            raise ContextFullError(
                f"the prompt has {len(text):,} characters, "
                f"beyond the context of {self.max_context:,} tokens"
            )
        return self.checkpoint.codec.encode(text)

    def token_ids(self, prompt: Any, chat: bool = False) -> Array:
        if isinstance(prompt, str):
            return self._ids(self._encode(prompt))
        return self._ids(prompt, chat)

    def chat_ids(self, messages: list[Any], wanted: Wanted, variables: Mapping[str, Any]) -> Array:
        """The prompt for the assistant's next message."""
        full = f"which leaves no room for an answer in the context of {self.max_context:,} tokens"
        checked = check_messages(messages)
        longest = max(checked, key=lambda message: len(message["content"]))
        if self._far_too_long(text := longest["content"]):
            which = "the system message" if longest["role"] == "system" else "the message"
            raise ContextFullError(f"{which} has {len(text):,} characters, {full}")
        text = self.checkpoint.chat_format.render(messages, wanted, variables)
        if self._far_too_long(text):
            raise ContextFullError(f"the conversation comes to {len(text):,} characters, {full}")
        ids = self.checkpoint.codec.encode(text, add_special_tokens=False)
        if len(ids) >= self.max_context:
            raise ContextFullError(f"the conversation comes to {len(ids):,} tokens, {full}")
        return self._ids(ids)
