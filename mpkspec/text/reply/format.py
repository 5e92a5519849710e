"""One model's way to converse: messages in, and a parser and a grammar for each reply out."""

import secrets
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mpkspec.errors import FieldError, InputError
from mpkspec.schema.chat import Chat, choose
from mpkspec.text.messages import (
    CONTINUES,
    Message,
    check_messages,
    check_variables,
    with_ids_like,
    with_one_preamble,
    with_short_ids,
)
from mpkspec.text.reply.parser import ReplyParser
from mpkspec.text.reply.syntax import PLAIN_CALLS, Syntax
from mpkspec.text.reply.wanted import Wanted
from mpkspec.text.tokenizer import CheckpointTokenizer, Codec

if TYPE_CHECKING:
    from mpkspec.text.reply.grammar import Grammars, TokenGrammar

_PROMPT_END_TOKENS = 64  # searched for a marker of reasoning


@dataclass(frozen=True)
class ReplyFormat:
    """Of one request. Each of its sequences needs a parser and a grammar of its own."""

    syntax: Syntax
    wanted: Wanted
    start: "TokenGrammar | None" = None

    def parser(self) -> ReplyParser:
        return ReplyParser(self.syntax, self.wanted)

    def grammar(self) -> "TokenGrammar | None":
        return self.start.copy() if self.start else None


class ChatFormat:
    """Any thread may use it."""

    def __init__(
        self, codec: Codec, chat: Chat, vocabulary: int, stop_tokens: Collection[int]
    ) -> None:
        self._codec, self._chat = codec, chat
        self._vocabulary, self._stop_tokens = vocabulary, stop_tokens
        self._lock = threading.Lock()
        self._grammars: Grammars | None = None

    def _syntax_of(self, template: str) -> Syntax:
        chat, added = self._chat, self._codec.added_tokens
        return Syntax(
            choose(chat.reasoning, template, added),
            choose(chat.channels, template, added),
            choose(chat.tool_calls, template, added),
        )

    @cached_property
    def _without_tools(self) -> Syntax:
        return self._syntax_of(self._codec.template_text(with_tools=False))

    @cached_property
    def _with_tools(self) -> Syntax:
        return self._syntax_of(self._codec.template_text(with_tools=True))

    def _syntax(self, wanted: Wanted) -> Syntax:
        return self._with_tools if wanted.listed else self._without_tools

    def render(self, messages: Any, wanted: Wanted, variables: Any = None) -> str:
        """The prompt for the assistant's next message, which has its own special tokens."""
        checked, syntax = check_messages(messages), self._syntax(wanted)
        if syntax.channels:
            checked = [with_one_preamble(message) for message in checked]
        if (calls := syntax.calls) and calls.id_length:
            checked = [with_short_ids(message, calls.id_length) for message in checked]
        if calls and calls.id_form:
            checked = with_ids_like(calls.id_form, checked)
        if (variables := check_variables(variables)).get(CONTINUES):
            return self._render_open(checked, wanted, variables)
        return self._codec.render_chat(checked, wanted.listed, variables)

    def _render_open(
        self, messages: list[Message], wanted: Wanted, variables: dict[str, Any]
    ) -> str:
        """Up to the end of the last message's content, which a mark shows."""
        *earlier, last = messages
        mark = secrets.token_hex(16)
        marked = [*earlier, last | {"content": f"{last['content']}{mark} "}]
        variables = variables | {"add_generation_prompt": False}
        text = self._codec.render_chat(marked, wanted.listed, variables)
        prompt, found, after = text.partition(mark)
        if not found:
            problem = "cannot be continued, since the chat template leaves out its content"
            raise FieldError(f"messages[{len(earlier)}]", problem)
        return prompt if after.startswith(" ") else prompt.rstrip()  # as the template trims

    def reply(self, prompt: Sequence[int], wanted: Wanted, begun: str | None = None) -> ReplyFormat:
        """For what follows a rendered prompt. Refuses whatever this model cannot do.

        `begun` is the content of the last message, if the reply continues it.
        """
        syntax = self._syntax(wanted)
        if begun is not None and syntax.channels and wanted.is_constrained:
            problem = "cannot continue a message under a grammar, since this model has channels"
            raise FieldError("messages", problem)
        if wanted.tools and not wanted.must_call:
            self._check_free_calls(syntax)
        syntax = replace(syntax, calls=(syntax.calls or PLAIN_CALLS) if wanted.tools else None)
        if not syntax.sets_calls_apart:
            wanted = wanted.with_free_calls()
        if reasoning := syntax.reasoning:
            end = b"".join(map(self._codec.token_bytes, prompt[-_PROMPT_END_TOKENS:])).rstrip()
            opens, closes = reasoning.start.strip(), reasoning.end.strip()
            if end.endswith(opens.encode()) or opens in (begun or "").rpartition(closes)[2]:
                syntax = replace(syntax, starts_in_reasoning=True)
            elif begun or end.endswith(closes.encode()):  # thinking is over, or switched off
                syntax = replace(syntax, reasoning=None)
        return self._format(syntax, wanted)

    def completion(self, wanted: Wanted) -> ReplyFormat:
        """For what follows a plain prompt, where markers are only text."""
        if wanted.listed:
            raise FieldError("tools", "needs a chat; give the prompt as messages")
        return self._format(Syntax(), wanted)

    def _check_free_calls(self, syntax: Syntax) -> None:
        if "tools" not in self._codec.template_text(with_tools=True):
            cause = "this model's chat template does not show it any tools"
        elif not syntax.calls:
            cause = "no entry of the spec's `chat.tool_calls` fits this model's chat template"
        else:
            return
        help = "set `tool_choice` to required or to a function, to force a call"
        raise FieldError("tools", f"cannot be left to the model's choice, since {cause}; {help}")

    def _format(self, syntax: Syntax, wanted: Wanted) -> ReplyFormat:
        start = self.grammars().start(syntax, wanted) if wanted.is_constrained else None
        return ReplyFormat(syntax, wanted, start)

    def grammars(self) -> "Grammars":
        """The first call indexes the vocabulary, which takes up to about a second."""
        from mpkspec.text.reply.grammar import Grammars

        if not isinstance(self._codec, CheckpointTokenizer):
            raise InputError("a schema, a grammar or a forced call needs a tokenizer.json")
        with self._lock:
            if self._grammars is None:
                self._grammars = Grammars(self._codec, self._vocabulary, self._stop_tokens)
            return self._grammars
