"""A chat whose keys and values stay in the cache from turn to turn."""

from collections.abc import Callable
from dataclasses import replace

from mpkspec.checkpoint.text import Message
from mpkspec.api.stream import Completion, Stream, read_all
from mpkspec.device.backend import Executor
from mpkspec.api.options import Options
from mpkspec.api.prompts import Requests, check_new_tokens, check_text
from mpkspec.api.transcript import Generation
from mpkspec.engine.engine import Turns


def opening(system: str | None) -> list[Message]:
    if system is None:
        return []
    return [{"role": "system", "content": check_text("the system message", system)}]


class Conversation:
    """Made by `Model.chat`.

    Each turn renders the whole history, and runs the tokens from the first that differs from
    the cache. So a template may rewrite earlier turns, and other calls may come in between.
    """

    def __init__(
        self,
        owner: object,
        turns: Turns,
        requests: Requests,
        system: str | None,
        new_tokens: int | None,
        options: Options,
    ) -> None:
        check_new_tokens(new_tokens)
        self._owner = owner  # a model closes when nothing refers to it
        self._turns, self._requests, self._new_tokens = turns, requests, new_tokens
        self._opening = opening(system)
        requests.check_opening(self._opening)
        self._sampling, self._stop = options.sampling(requests.checkpoint), options.stop
        self._exchanges: list[tuple[str, str]] = []
        self._latest: tuple[str, Completion] | None = None  # until the next one starts

    def _history(self) -> list[tuple[str, str]]:
        if self._latest:
            question, completion = self._latest
            answer = completion.generation
            if answer and answer.token_ids and not completion.error:
                return [*self._exchanges, (question, answer.text)]
        return self._exchanges

    @property
    def messages(self) -> list[Message]:
        """A copy of the history. An exchange joins it when its answer ends or is cancelled."""
        messages = [dict(message) for message in self._opening]
        for question, answer in self._history():
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": answer})
        return messages

    def _start(self, executor: Executor, text: str) -> Stream:
        question = {"role": "user", "content": check_text("a message", text)}
        request = self._requests.answer([*self.messages, question], self._new_tokens)
        cached = executor.reusable(request.prompt)
        request = replace(request, sampling=self._sampling, cached=cached)
        completion = Completion(executor, request, self._requests.checkpoint.codec, self._stop)
        stream = Stream(completion, self._owner)
        self._turns.start(completion)
        self._exchanges, self._latest = self._history(), (text, completion)
        return stream

    def send(self, text: str, *, on_text: Callable[[str], object] | None = None) -> Generation:
        """Answers a message. If the context has no room, raises `ContextFullError`."""
        with self._turns.take() as executor:
            return read_all(self._start(executor, text), on_text)

    def stream(self, text: str) -> Stream:
        """As `send`, in pieces. If it is cancelled, the history keeps the partial answer."""
        with self._turns.take() as executor:
            return self._start(executor, text)

    def _keep(self, exchanges: slice) -> None:
        if self._latest:
            self._latest[1].cancel()
        self._exchanges, self._latest = self._history()[exchanges], None

    def forget_oldest(self) -> None:
        """Drops the first message and its answer, to make room. The system message stays."""
        self._keep(slice(1, None))

    def clear(self) -> None:
        """Drops all but the system message."""
        self._keep(slice(0))
