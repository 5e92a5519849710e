"""A prompt and its options, checked and tokenised: all that it takes to run it and to read it.

(prepared,) = prepare(requests, [messages], None, Options(temperature=0.7, tools=tools))
(sequence,) = engine.submit([prepared.request()])
transcript = Transcript(sequence, prepared, device)
while not transcript.finish_reason:
    engine.run_until(lambda: transcript.has_news)
    delta = transcript.read()
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mpkspec.api.min_tokens import MinTokens
from mpkspec.api.options import Options
from mpkspec.api.prompts import DEFAULT_NEW_TOKENS, Requests, as_messages, each_prompt
from mpkspec.engine.request import Grammar, Request, Turns
from mpkspec.errors import FieldError
from mpkspec.ir.sampling import Sampling
from mpkspec.ir.values import Array
from mpkspec.text.messages import CONTINUES, check_messages
from mpkspec.text.reply.format import ReplyFormat
from mpkspec.text.tokenizer import ByteStandIn, Codec


@dataclass(frozen=True)
class Prepared:
    _request: Request
    codec: Codec
    stop_strings: tuple[str, ...]
    reply: ReplyFormat
    whole_text: bool
    min_tokens: int
    _requests: Requests

    @property
    def prompt(self) -> Array:
        return self._request.prompt

    @property
    def cached_tokens(self) -> int:
        return self._request.cached_tokens

    def stopping_at(self, tokens: Iterable[int]) -> "Prepared":
        """A copy that also stops at these tokens."""
        stop_tokens = self._request.stop_tokens.union(tokens)
        return replace(self, _request=replace(self._request, stop_tokens=stop_tokens))

    def request(self, seed_offset: int = 0) -> Request:
        """A new request with a grammar of its own. Different offsets give independent samples."""
        sampling = self._request.sampling
        sampling = replace(sampling, seed=(sampling.seed + seed_offset) % 2**64)
        grammar: Grammar | None = self.reply.grammar()
        if self.min_tokens:  # the checkpoint's own are masked even with `ignore_eos`, as in vLLM
            stop_tokens = self._request.stop_tokens | self._requests.checkpoint.stop_tokens
            grammar = MinTokens(self.min_tokens, stop_tokens, self._requests.vocabulary, grammar)
        return replace(self._request, sampling=sampling, grammar=grammar)


def _tokenise(
    requests: Requests, prompt: Any, chat: bool, options: Options
) -> tuple[Array, ReplyFormat]:
    chat_format, wanted = requests.checkpoint.chat_format, options.wanted
    if messages := as_messages(prompt, chat):
        if isinstance(prompt, str) and isinstance(requests.checkpoint.codec, ByteStandIn):
            ids = requests.token_ids(prompt)  # random weights have no template to wrap it in
        else:
            ids = requests.chat_ids(messages, wanted, options.template_variables)
        continues = options.template_variables.get(CONTINUES)
        begun = check_messages(messages[-1:])[0]["content"] if continues else None
        return ids, chat_format.reply(ids.tolist(), wanted, begun)
    if options.template_variables:
        raise FieldError("template_variables", "needs a chat; give the prompt as messages")
    return requests.token_ids(prompt, chat), chat_format.completion(wanted)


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
    sampling: Sampling | None = None,
    conversation: Turns | None = None,
    whole_text: bool = False,
) -> list[Prepared]:
    """Each prompt is text, token ids or a list of messages. Any thread may call this.

    `new_tokens` may be 0. Without it, each gets `default_tokens`, or what the context leaves if
    that is less. `scores_prompt` asks for `Transcript.prompt_logprobs`. `sampling` is for a caller
    that has asked `options` for it already, and keeps its seed.

    A result's `text`, in which stop strings are sought, is the content alone, as in OpenAI's API.
    With `whole_text` it is all that the model wrote, as in the Python API.
    """
    checkpoint, vocabulary = requests.checkpoint, requests.vocabulary
    if outside := [token for token, _ in options.logit_bias if token >= vocabulary]:
        raise FieldError("logit_bias", f"has the id {outside[0]}; the last is {vocabulary - 1}")
    how = sampling or options.sampling(checkpoint)

    def one(prompt: Any) -> Prepared:
        ids, reply = _tokenise(requests, prompt, chat, options)
        most = requests.new_tokens(ids, new_tokens, default_tokens)
        if (least := options.min_tokens) > most:
            raise FieldError("min_tokens", f"is {least:,}, but at most {most:,} tokens may come")
        request = Request(
            ids,
            most,
            frozenset() if ignore_eos else checkpoint.stop_tokens,
            how,
            shares_prefix=options.prefix_cache,
            conversation=conversation,
            logprobs=options.logprobs,
            scores_from=1 if scores_prompt else None,
        )
        return Prepared(request, checkpoint.codec, options.stop, reply, whole_text, least, requests)

    return each_prompt(prompts, one)
