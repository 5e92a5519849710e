"""A prompt and its options, checked and tokenised: all that it takes to run it and to read it.

(prepared,) = prepare(requests, [messages], None, Options(temperature=0.7, tools=tools))
(sequence,) = engine.submit([prepared.request()])
transcript = Transcript(sequence, prepared, device)
while not transcript.finish_reason:
    engine.run_until(lambda: transcript.has_news)
    delta = transcript.read()
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mpkspec.api.options import Options
from mpkspec.api.prompts import DEFAULT_NEW_TOKENS, Requests, each_prompt
from mpkspec.engine.request import Request
from mpkspec.ir.values import Array
from mpkspec.text.tokenizer import Codec


@dataclass(frozen=True)
class Prepared:
    _request: Request
    codec: Codec
    options: Options

    @property
    def prompt(self) -> Array:
        return self._request.prompt

    def request(self, number: int = 0) -> Request:
        """Each `number` is another draw, whose seed is that much higher."""
        sampling = self._request.sampling
        seed = (sampling.seed + number) % 2**64
        return replace(self._request, sampling=replace(sampling, seed=seed))


def prepare(
    requests: Requests,
    prompts: Sequence[Any],
    new_tokens: int | None,
    options: Options,
    *,
    chat: bool = False,
    ignore_eos: bool = False,
    default_tokens: int = DEFAULT_NEW_TOKENS,
    scores_prompt: bool = False,
) -> list[Prepared]:
    """Each prompt is text, token ids or a list of messages. Any thread may call this.

    Without `new_tokens`, each gets `default_tokens`, or what the context leaves if that is less.
    `scores_prompt` asks for `Transcript.prompt_logprobs`, and lets `new_tokens` be 0.
    """
    checkpoint = requests.checkpoint
    sampling = options.sampling(checkpoint)
    stop_tokens = frozenset() if ignore_eos else checkpoint.stop_tokens

    def one(prompt: Any) -> Prepared:
        ids = requests.token_ids(prompt, chat)
        count = requests.new_tokens(ids, new_tokens, default_tokens)
        return Prepared(Request(ids, count, stop_tokens, sampling), checkpoint.codec, options)

    return each_prompt(prompts, new_tokens, one)
