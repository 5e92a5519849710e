"""What chat completions and text completions have in common: choices, chunks and usage."""

from abc import abstractmethod
from typing import ClassVar

from pydantic_core import to_json

from mpkspec.api.results import Delta, Logprob
from mpkspec.server.calls import Call, Choice
from mpkspec.server.errors import ApiError
from mpkspec.server.fields import Json, StreamOptions
from mpkspec.server.reply import Writer, event, new_id
from mpkspec.text.tokenizer import Codec

_DONE = b"data: [DONE]\n\n"
_CHUNK_END = b"]}\n\n"
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def finite(logprob: Logprob) -> float:
    return max(logprob.logprob, _LEAST_LOGPROB)


def token_text(spelled: bytes) -> str:
    """A token that is not whole characters is written as OpenAI does, so that no two look alike."""
    try:
        return spelled.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


def token_logprobs(choice: Choice, logprobs: list[Logprob], codec: Codec) -> list[Json]:
    """In the form of chat completions and responses, which leave out the stop token."""

    def entry(logprob: Logprob) -> Json:
        spelled = codec.token_bytes(logprob.token_id)
        return {"token": token_text(spelled), "logprob": finite(logprob), "bytes": list(spelled)}

    stop_tokens = choice.transcript.sequence.request.stop_tokens
    return [
        entry(own) | {"top_logprobs": list(map(entry, own.top))}
        for own in logprobs
        if own.token_id not in stop_tokens
    ]


def usage(call: Call, new_tokens: int | None = None) -> Json:
    """A prompt counts once, however many choices it has. By default all new tokens count."""
    firsts = [choice.transcript.sequence for choice in call.choices[:: call.n]]
    prompt_tokens = sum(len(sequence.request.prompt) for sequence in firsts)
    if new_tokens is None:
        new_tokens = sum(choice.new_tokens for choice in call.choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": new_tokens,
        "total_tokens": prompt_tokens + new_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(s.reused_tokens for s in firsts)},
    }


class ChoicesWriter(Writer):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, call: Call, model: str, options: StreamOptions) -> None:
        super().__init__(call, model)
        self.codec, self._options = call.prompts[0].codec, options
        self.has_logprobs = call.requests[0].logprobs is not None
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object if call.streams else self.whole_object,
            "created": self.created,
            "model": model,
        }
        self._begun: set[int] = set()  # the choices that have had a chunk
        self._sent_tokens = 0  # the call itself may be further on, as after a round of drafts
        self._chunk_start = self._start_of_chunk(None)

    def _start_of_chunk(self, so_far: Json | None) -> bytes:
        """An event's bytes before its choice. Most chunks reuse these."""
        counts = {"usage": so_far} if self._options.include_usage else {}
        return event(self._head | counts | {"choices": []}).removesuffix(_CHUNK_END)

    @abstractmethod
    def whole_choice(self, choice: Choice) -> Json: ...

    @abstractmethod
    def chunk_choices(self, choice: Choice, delta: Delta, is_first: bool) -> list[Json]:
        """Each goes in a chunk of its own."""

    def whole(self) -> Json:
        choices = list(map(self.whole_choice, self.call.choices))
        return self._head | {"choices": choices, "usage": usage(self.call)}

    def events(self, choice: Choice, delta: Delta) -> bytes:
        start, written = self._chunk_start, b""
        if self._options.continuous_usage_stats:
            self._sent_tokens += len(delta.token_ids)
            start = self._start_of_chunk(usage(self.call, self._sent_tokens))
        if is_first := choice.index not in self._begun:
            self._begun.add(choice.index)
        for own in self.chunk_choices(choice, delta, is_first):
            written += start + to_json(own) + _CHUNK_END
        return written

    def closing(self) -> bytes:
        if not self._options.include_usage:
            return _DONE
        return event(self._head | {"choices": [], "usage": usage(self.call)}) + _DONE

    def failure(self, error: ApiError) -> bytes:
        return event(error.body()) + _DONE
