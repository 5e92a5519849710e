"""Text to token ids and back."""

import json
import logging
import math
import re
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
from mpkspec.text.messages import Message as Message

_TEMPLATE_BYTES = 1_000_000
_TOOL_USE_FILE = "additional_chat_templates/tool_use.jinja"
_ADDED_TOKEN_KEYS = "content", "single_word", "lstrip", "rstrip", "normalized", "special"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells printable bytes as themselves, and the rest in order from U+0100.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + at): byte for at, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))
}

Tools = list[dict[str, Any]] | None

log = logging.getLogger("mpkspec")


class Codec(ABC):
    stop_tokens: tuple[int, ...] = ()
    special_tokens: Mapping[int, str] = {}  # by id; `decode` leaves them out by default
    named_tokens: Mapping[str, str] = {}  # by role, such as `eos_token`
    added_tokens: Mapping[str, int] = {}  # special or not
    needs_context = True  # a token's text may depend on the tokens before it

    def most_characters(self, tokens: int) -> float:
        """The longest text that so many tokens can stand for."""
        return math.inf

    @abstractmethod
    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """`add_special_tokens` adds BOS and the like. A chat template's text has its own."""

    def template_text(self, with_tools: bool) -> str:
        return ""

    @abstractmethod
    def render_chat(self, messages: list[Message], tools: Tools, variables: dict[str, Any]) -> str:
        """The prompt for the assistant's next message."""

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for, which may be a part of a character."""
        return self.decode([token]).encode()

    @abstractmethod
    def decode(self, ids: Sequence[int], special: bool = False) -> str: ...


class NoTokenizer(Codec):
    """Shows ids as numbers."""

    def __init__(self, owner: str) -> None:
        self.owner = owner

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        raise InputError(f"{self.owner} has no tokenizer.json, so give the prompt as token ids")

    def render_chat(self, messages: list[Message], tools: Tools, variables: dict[str, Any]) -> str:
        raise InputError(f"{self.owner} has no tokenizer.json, which a chat needs")

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        return " ".join(map(str, ids))


class ByteStandIn(NoTokenizer):
    """Takes a text's bytes as its token ids, for random weights, which have no tokenizer."""

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary

    def most_characters(self, tokens: int) -> float:
        return tokens

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return [byte % self.vocabulary for byte in text.encode()]

    def render_chat(self, messages: list[Message], tools: Tools, variables: dict[str, Any]) -> str:
        return "".join(f"{message['content']}\n" for message in messages)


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
        self._repository, self._text = repository, text
        with self._trying("read"):
            tokenizer: Any = Tokenizer.from_str(text)
        self._settings = repository.json("tokenizer_config.json")
        with self._trying("add `eos_token` and the other tokens of tokenizer_config.json to"):
            added = read_added_tokens(repository, self._settings, parsed := json.loads(text))
            tokenizer.add_tokens([AddedToken(**token) for token in added.to_add])
            self._tokenizer = _finished(tokenizer)
        id_of, self.named_tokens = self._tokenizer.token_to_id, added.named
        self.special_tokens = {id_of(token): token for token in added.special}
        own = [entry["content"] for entry in parsed.get("added_tokens", ())]
        self.added_tokens = {t: id_of(t) for t in (*own, *(t["content"] for t in added.to_add))}
        self._is_byte_level = '"ByteLevel"' in json.dumps(parsed.get("decoder"))
        self.needs_context = (parsed.get("decoder") or {}).get("type") != "ByteLevel"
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
    def _templates(self) -> dict[str, ChatTemplate]:
        """The `default` one, and any `tool_use` one, which replaces it when there are tools."""
        texts = self._settings.get("chat_template")
        if path := self._repository.find_optional("chat_template.jinja"):
            texts = {"default": read_text(path, _TEMPLATE_BYTES)}
            if path := self._repository.find_if_reachable(_TOOL_USE_FILE):
                texts["tool_use"] = read_text(path, _TEMPLATE_BYTES)
        elif isinstance(texts, list):
            texts = {str(t.get("name")): t.get("template") for t in texts if isinstance(t, dict)}
        else:
            texts = {"default": texts}
        return {
            n: ChatTemplate(t, self.named_tokens) for n, t in texts.items() if isinstance(t, str)
        }

    def _template(self, with_tools: bool) -> ChatTemplate:
        name = "tool_use" if with_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise InputError(f"{self._repository.name} has no chat template; run a plain prompt")
        return self._templates[name]

    def template_text(self, with_tools: bool) -> str:
        return self._template(with_tools).text

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """As a batch, since the library's `encode` would hold the GIL and stall the engine."""
        with self._trying("encode the text with"):
            (only,) = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
            return list(only.ids)

    def render_chat(self, messages: list[Message], tools: Tools, variables: dict[str, Any]) -> str:
        return self._template(tools is not None).render(messages, tools, variables)

    def token_bytes(self, token: int) -> bytes:
        """A special token is spelled out. An id beyond the tokenizer's has no bytes."""
        text: str = self._tokenizer.id_to_token(token) or ""
        if text in self.added_tokens and not _BYTE_TOKEN.fullmatch(text):
            return text.encode()
        if self._is_byte_level:
            is_spelled = all(character in _BYTE_OF for character in text)
            return bytes(map(_BYTE_OF.__getitem__, text)) if is_spelled else text.encode()
        byte = _BYTE_TOKEN.fullmatch(text)
        return bytes.fromhex(byte[1]) if byte else text.replace("\u2581", " ").encode()

    @cached_property
    def size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def as_json(self) -> str:
        """As a tokenizer.json that has all the added tokens.

        From 1.0, tokenizers itself writes a format that llguidance cannot read.
        """
        added = [
            {"id": number} | {name: getattr(token, name) for name in _ADDED_TOKEN_KEYS}
            for number, token in sorted(self._tokenizer.get_added_tokens_decoder().items())
        ]
        unlimited = {"truncation": None, "padding": None}
        return json.dumps(json.loads(self._text) | unlimited | {"added_tokens": added})

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        try:
            return str(self._tokenizer.decode(list(ids), skip_special_tokens=not special))
        except BaseException:  # entering `_trying` for every token would double its time
            with self._trying("decode with"):
                raise
