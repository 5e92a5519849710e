"""The tokenizer as `Model.tokenizer` offers it."""

from collections.abc import Mapping, Sequence
from typing import Any

from mpkspec.api.prompts import Messages, Requests, check_text
from mpkspec.text.reply.wanted import check_wanted


class Tokenizer:
    """It gives the ids that `generate` would use. No context limits it."""

    def __init__(self, requests: Requests) -> None:
        self._requests, self._codec = requests, requests.checkpoint.codec

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """`add_special_tokens` adds those that begin a prompt, such as BOS."""
        return self._codec.encode(check_text("the text", text), add_special_tokens)

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are left out."""
        return self._codec.decode(self._requests.known_ids(ids, "the list").tolist())

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for, which may be a part of a character or a special token."""
        return self._codec.token_bytes(int(self._requests.known_ids([token], "the list")[0]))

    def render(
        self,
        messages: Messages,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The chat template's text, which has its own special tokens."""
        chat_format = self._requests.checkpoint.chat_format
        return chat_format.render(messages, check_wanted(tools), template_variables)
