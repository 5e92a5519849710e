"""A chat whose keys and values stay in the cache from turn to turn."""

import json
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace

from mpkspec.api.options import Options
from mpkspec.api.prepared import Prepared
from mpkspec.api.prompts import Requests, check_new_tokens, check_text
from mpkspec.api.results import Generation
from mpkspec.api.stream import Completion, Stream, read_all
from mpkspec.engine.engine import Engine
from mpkspec.engine.request import Turns
from mpkspec.errors import InputError
from mpkspec.text.tokenizer import Message


def opening(system: str | None) -> list[Message]:
    if system is None:
        return []
    return [{"role": "system", "content": check_text("the system message", system)}]


def _check_history(messages: list[Message]) -> None:
    """The caller may have put anything there."""
    for index, message in enumerate(messages):
        if not isinstance(message, dict):
            raise InputError(f"messages[{index}] must be a dict, not {type(message).__name__}")
        for key in ("role", "content"):
            check_text(f"the `{key}` of messages[{index}]", message.get(key))
        try:
            json.dumps(message)
        except (TypeError, ValueError) as error:
            raise InputError(f"messages[{index}] must hold only JSON values: {error}") from None


class Conversation:
    """Made by `Model.chat`.

    Each turn renders the whole history, and runs the tokens from the first that differs from
    the cache. So a template may rewrite earlier turns, and other calls may come in between.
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
        requests.check_opening(self._messages)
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

    def _start(self, text: str) -> Stream:
        if self._latest:  # whose answer the history must hold first
            self._latest.finish()
        question = {"role": "user", "content": check_text("a message", text)}
        _check_history(history := self._messages)
        request = self._requests.answer([*history, question], self._new_tokens)
        request = replace(
            request, sampling=self._sampling, shares_prefix=True, conversation=self._turns
        )

        def remember(answer: Generation) -> None:
            history.extend([question, {"role": "assistant", "content": answer.text}])

        prepared = Prepared(request, self._requests.checkpoint.codec, self._options)
        self._latest = Completion(self._engine, prepared, on_answer=remember)
        return Stream(self._latest, self._owner)

    def send(self, text: str, *, on_text: Callable[[str], object] | None = None) -> Generation:
        """Answers a message. If the context has no room, raises `ContextFullError`."""
        with self._lock:
            return read_all(self._start(text), on_text)

    def stream(self, text: str) -> Stream:
        """As `send`, in pieces. If it is cancelled, the history keeps the partial answer."""
        with self._lock:
            return self._start(text)

    def _drop(self, exchanges: int) -> None:
        """The oldest. One runs from the end of the system message, or from a user's message."""
        if self._latest:
            self._latest.cancel()
        _check_history(self._messages)
        roles = [message["role"] for message in self._messages]
        first = next((at for at, role in enumerate(roles) if role != "system"), len(roles))
        starts = [at for at, role in enumerate(roles) if role == "user"]
        del self._messages[first : starts[exchanges] if exchanges < len(starts) else None]

    def forget_oldest(self) -> None:
        """Drops the first message and its answer, to make room. The system message stays."""
        self._drop(1)

    def clear(self) -> None:
        """Drops all but the system message."""
        self._drop(sys.maxsize)
