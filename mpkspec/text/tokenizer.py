"""Text to token ids and back."""

import json
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from mpkspec.errors import InputError, MpkspecError
from mpkspec.files import read_text
from mpkspec.text.added_tokens import TokenizerFiles, read_added_tokens
from mpkspec.text.chat_template import ChatTemplate

Message = dict[str, str]  # a role and a content

_TEMPLATE_BYTES = 1_000_000

log = logging.getLogger("mpkspec")


class Codec(ABC):
    stop_tokens: tuple[int, ...] = ()
    special_tokens: Mapping[int, str] = {}  # by id; `decode` leaves them out

    def most_characters(self, tokens: int) -> float:
        """That so many tokens can stand for."""
        return math.inf

    @abstractmethod
    def encode(self, text: str, chat: bool) -> list[int]: ...

    @abstractmethod
    def encode_chat(self, messages: list[Message]) -> list[int]:
        """The prompt for the assistant's next message."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...


class NoTokenizer(Codec):
    """Shows ids as numbers."""

    def __init__(self, owner: str) -> None:
        self.owner = owner

    def encode(self, text: str, chat: bool) -> list[int]:
        raise InputError(f"{self.owner} has no tokenizer.json, so give the prompt as token ids")

    def encode_chat(self, messages: list[Message]) -> list[int]:
        raise InputError(f"{self.owner} has no tokenizer.json, which a chat needs")

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(map(str, ids))


class ByteStandIn(NoTokenizer):
    """For random weights, to which any ids mean as little as any others."""

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary

    def most_characters(self, tokens: int) -> float:
        return tokens

    def encode(self, text: str, chat: bool) -> list[int]:
        return [byte % self.vocabulary for byte in text.encode()]

    def encode_chat(self, messages: list[Message]) -> list[int]:
        return self.encode("".join(f"{message['content']}\n" for message in messages), chat=False)


def _finished(tokenizer: Any) -> Any:
    """Without any truncation or padding that the file asks for."""
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class CheckpointTokenizer(Codec):
    def __init__(self, repository: TokenizerFiles, text: str) -> None:
        self._repository = repository
        with self._trying("read"):
            tokenizer: Any = Tokenizer.from_str(text)
        self._settings = repository.json("tokenizer_config.json")
        with self._trying("add `eos_token` and the other tokens of tokenizer_config.json to"):
            added = read_added_tokens(repository, self._settings, json.loads(text))
            tokenizer.add_tokens([AddedToken(**token) for token in added.to_add])
            self._tokenizer = _finished(tokenizer)
        id_of, self._special = self._tokenizer.token_to_id, added.named
        self.special_tokens = {id_of(token): token for token in added.special}
        if eos := added.named.get("eos_token"):
            self.stop_tokens = (id_of(eos),)
        for token, listed_id in added.listed_ids.items():
            if (given_id := id_of(token)) != listed_id:
                log.warning(
                    "%s lists the token `%s` as id %d, but it gets id %s, as in transformers",
                    *(repository.name, token, listed_id, given_id),
                )
                break

    @contextmanager
    def _trying(self, action: str) -> Iterator[None]:
        """The library raises a bare Exception, or for a panic in Rust a bare BaseException."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit, MemoryError, MpkspecError):
            raise
        except BaseException as error:
            owner = self._repository.name
            raise InputError(f"cannot {action} tokenizer.json of {owner}: {error}") from None

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()), default=1)

    def most_characters(self, tokens: int) -> float:
        return tokens * self._longest_token

    @cached_property
    def _template(self) -> ChatTemplate:
        if path := self._repository.find_optional("chat_template.jinja"):
            return ChatTemplate(read_text(path, _TEMPLATE_BYTES), self._special)
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            named = [t for t in template if isinstance(t, dict) and t.get("name") == "default"]
            template = named[-1].get("template") if named else None
        if not isinstance(template, str):
            raise InputError(f"{self._repository.name} has no chat template; run a plain prompt")
        return ChatTemplate(template, self._special)

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        with self._trying("encode the text with"):
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode(self, text: str, chat: bool) -> list[int]:
        if chat:
            return self.encode_chat([{"role": "user", "content": text}])
        return self._ids(text, add_special_tokens=True)

    def encode_chat(self, messages: list[Message]) -> list[int]:
        # A template writes its own BOS.
        return self._ids(self._template.render(messages), add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        with self._trying("decode with"):
            return str(self._tokenizer.decode(list(ids), skip_special_tokens=True))
