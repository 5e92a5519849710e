"""A chat whose keys and values stay in the cache from turn to turn."""

import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from mpkspec.api.options import Options
from mpkspec.api.prepared import prepare
from mpkspec.api.prompts import Messages, Requests, as_messages, check_new_tokens, check_text
from mpkspec.api.results import Generation
from mpkspec.api.stream import Completion, Stream, listener, read_all
from mpkspec.engine.engine import Engine
from mpkspec.engine.request import Turns
from mpkspec.errors import FieldError, InputError
from mpkspec.ir.sampling import Sampling
from mpkspec.text.messages import CONTINUES, Message, check_messages

_ANSWER_TOKENS = 2_048


def opening(system: str | None) -> list[Message]:
    if system is None:
        return []
    return [{"role": "system", "content": check_text("the system message", system)}]


def check_opening(
    requests: Requests, messages: list[Message], new_tokens: int | None, options: Options
) -> None:
    """Refuses a conversation that could not take even a short first message."""
    if options.template_variables.get(CONTINUES):
        raise FieldError(CONTINUES, "is for one list of messages, and not for a conversation")
    first = [*messages, {"role": "user", "content": "?"}]
    most_tokens = new_tokens or _ANSWER_TOKENS
    prepare(requests, [first], None, options, default_tokens=most_tokens, sampling=Sampling())


def _by_parts(answer: Generation) -> Message:
    """The answer as a message, less any tool call that is too malformed to render."""
    calls = []
    for call in answer.tool_calls:
        with suppress(InputError):
            check_messages([replace(answer, tool_calls=[call]).message])
            calls.append(call)
    return replace(answer, tool_calls=calls).message


class Conversation:
    """Made by `Model.chat`.

    Each turn renders the whole history, and runs what the prefix cache lacks of it.
    So a template may rewrite earlier turns, and other calls may come in between.
    """

    def __init__(
        self,
        owner: object,
        engine: Engine,
        requests: Requests,
        system: str | None,
        new_tokens: int | None,
        options: Options,
    ) -> None:
        check_new_tokens(new_tokens)
        self._owner = owner  # a model closes when nothing refers to it
        self._engine, self._requests, self._new_tokens = engine, requests, new_tokens
        self._messages = opening(system)
        check_opening(requests, self._messages, new_tokens, options)
        self._sampling, self._options = options.sampling(requests.checkpoint), options
        self._latest: Completion | None = None
        self._turns = Turns()
        self._lock = threading.RLock()

    @property
    def messages(self) -> list[Message]:
        """The history itself, so edits apply to the next turn.

        An exchange joins it when its answer ends or is cancelled.
        """
        return self._messages

    @messages.setter
    def messages(self, messages: Iterable[Message]) -> None:
        self._messages[:] = messages

    def _start(self, text: str | Messages) -> Stream:
        if self._latest:  # its answer must be in the history before the next turn
            self._latest.finish()
        history, said = self._messages, as_messages(text, chat=False)
        said = said or [{"role": "user", "content": check_text("a message", text)}]
        (prepared,) = prepare(
            self._requests,
            [check_messages([*history, *said])],
            None,
            self._options,
            default_tokens=self._new_tokens or _ANSWER_TOKENS,
            sampling=self._sampling,
            conversation=self._turns,
            whole_text=True,
        )
        wants_parts = self._options.wants_parts

        def remember(answer: Generation) -> None:
            whole = {"role": "assistant", "content": answer.text}
            history.extend([*said, _by_parts(answer) if wants_parts else whole])

        self._latest = Completion(self._engine, prepared, on_answer=remember)
        return Stream(self._latest, self._owner)

    def send(
        self, text: str | Messages, *, on_text: Callable[[str], object] | None = None
    ) -> Generation:
        """Answers a user's text, or a list of messages such as the results of tool calls.

        If the context has no room, raises `ContextFullError`.
        """
        with self._lock:
            return read_all(self._start(text), listener(on_text, None))

    def stream(self, text: str | Messages) -> Stream:
        """As `send`, in pieces. If it is cancelled, the history keeps the partial answer."""
        with self._lock:
            return self._start(text)

    def _drop(self, exchanges: int) -> None:
        """Drops the oldest exchanges. Each is a user's message and all up to the next one."""
        if self._latest:
            self._latest.cancel()
        roles = [m["role"] for m in check_messages(self._messages)] if self._messages else []
        first = next((at for at, role in enumerate(roles) if role != "system"), len(roles))
        starts = [at for at, role in enumerate(roles) if role == "user"]
        del self._messages[first : starts[exchanges] if exchanges < len(starts) else None]

    def forget_oldest(self) -> None:
        """Drops the first message and its answer, to make room. The system message stays."""
        self._drop(1)

    def clear(self) -> None:
        """Drops all but the system message."""
        self._drop(sys.maxsize)
