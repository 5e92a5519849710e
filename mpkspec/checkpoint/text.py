"""Text to token ids and back."""

import json
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any

from tokenizers import AddedToken, Tokenizer

from mpkspec.checkpoint.added_tokens import read_added_tokens
from mpkspec.checkpoint.chat import ChatTemplate
from mpkspec.checkpoint.repository import Repository
from mpkspec.errors import InputError, MpkspecError
from mpkspec.files import read_text

Message = dict[str, str]  # a role and a content

_TEMPLATE_BYTES = 1_000_000
_REPLACEMENT = "\ufffd"  # what a decoder gives for bytes that are not a whole character
_CHARACTER_TOKENS = 4  # the most that one character takes, at a token for each byte
_CONTEXT_TOKENS = 16  # of a prompt's end, searched for a whole character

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
    def __init__(self, repository: Repository, text: str) -> None:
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


def _context(codec: Codec, prompt: Sequence[int]) -> list[int]:
    """The last run of the prompt's tokens that decodes to whole characters."""
    visible = (token for token in reversed(prompt) if token not in codec.special_tokens)
    tail = list(islice(visible, _CONTEXT_TOKENS))[::-1]
    for end in range(len(tail), 0, -1):
        for start in reversed(range(max(0, end - _CHARACTER_TOKENS), end)):
            if (text := codec.decode(tail[start:end])) and _REPLACEMENT not in text:
                return tail[start:end]
    return tail


class TextStream:
    """Turns ids into text as they come, holding back a character until all its bytes are there.

    A token's text can depend on the one before, as when a decoder drops a leading space. So each
    piece is decoded behind the last one, starting with the end of the prompt.
    """

    def __init__(self, codec: Codec, prompt: Sequence[int]) -> None:
        self._codec = codec
        self._context = _context(codec, prompt) if isinstance(codec, CheckpointTokenizer) else []
        self._pending: list[int] = []

    def flush(self) -> str:
        known = self._codec.decode(self._context)
        if (text := self._codec.decode(self._context + self._pending)).startswith(known):
            return text[len(known) :]
        # One stray byte token spoils the whole run of them, with those that were already shown.
        return self._codec.decode(self._pending)

    def push(self, token: int) -> str:
        self._pending.append(token)
        piece = self.flush()
        if not piece or piece.endswith(_REPLACEMENT):
            return ""
        self._context, self._pending = self._pending, []
        return piece
