"""`POST /v1/completions`."""

import codecs
from collections import defaultdict
from typing import Annotated, Any, ClassVar

from pydantic import Field

from mpkspec.api.prompts import is_one_prompt
from mpkspec.api.results import Delta, Logprob
from mpkspec.schema.limits import SIZE
from mpkspec.server import limits
from mpkspec.server.calls import Call, Choice
from mpkspec.server.errors import ApiError, blaming
from mpkspec.server.fields import ChoicesFields, Json, TokenIds, TopLogprobs
from mpkspec.server.reply import Writer
from mpkspec.server.routes.choices import ChoicesWriter, finite, token_text
from mpkspec.server.service import Service
from mpkspec.text.tokenizer import Codec

_DEFAULT_TOKENS = 16

_Prompts = Annotated[list[str | TokenIds], Field(fail_fast=True, max_length=limits.CHOICES)]


class CompletionFields(ChoicesFields):
    idle: ClassVar = ChoicesFields.idle | {"add_special_tokens": (True,), "suffix": ("",)}

    prompt: str | TokenIds | _Prompts
    max_tokens: int | None = Field(None, ge=0, le=SIZE)
    echo: bool = False
    logprobs: TopLogprobs | None = None

    @property
    def prompts(self) -> list[Any]:
        return [self.prompt] if is_one_prompt(self.prompt) else list(self.prompt)


class _Columns:
    """One choice's log-probabilities in the older form: a list for each property."""

    def __init__(self, codec: Codec) -> None:
        self._codec, self._offset = codec, 0
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._columns: dict[str, list[Any]] = defaultdict(list)

    def _add(self, token: int, logprob: Logprob | None) -> str:
        """Gives the characters that the token completes."""
        spell, columns = self._codec.token_bytes, self._columns
        columns["tokens"].append(token_text(spelled := spell(token)))
        columns["token_logprobs"].append(logprob and finite(logprob))
        columns["top_logprobs"].append(
            logprob
            and {token_text(spell(own.token_id)): finite(own) for own in (*logprob.top, logprob)}
        )
        columns["text_offset"].append(self._offset)
        return self._decode(spelled)

    def add_prompt(self, ids: list[int], logprobs: list[Logprob], text: str) -> None:
        """A tokenizer may have added a BOS or a space that the text lacks."""
        for token, logprob in zip(ids, [None, *logprobs], strict=True):
            piece = self._add(token, logprob)
            found = (own for own in (piece, piece[1:]) if text.startswith(own, self._offset))
            self._offset += len(next(found, ""))
        self._offset = len(text)

    def add_new(self, logprobs: list[Logprob]) -> None:
        for logprob in logprobs:
            piece = self._add(logprob.token_id, logprob)
            self._offset += len(piece) * (logprob.token_id not in self._codec.special_tokens)

    def take(self) -> Json:
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: self._columns.pop(name, []) for name in names}


class CompletionWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, call: Call, model: str, fields: CompletionFields) -> None:
        super().__init__(call, model, fields.stream_options)
        self._echoes = [
            prompt if isinstance(prompt, str) else self.codec.decode(prompt)
            for prompt in (fields.prompts if fields.echo else ())
        ]
        self._columns: dict[int, _Columns] = defaultdict(lambda: _Columns(self.codec))

    def _choice(self, choice: Choice, delta: Delta, is_first: bool) -> Json:
        prompt, logprobs = choice.index // self.call.n, None
        echoes = bool(self._echoes) and is_first
        if self.has_logprobs:
            columns = self._columns[choice.index]
            if echoes:
                ids = self.call.prompts[prompt].prompt.tolist()
                columns.add_prompt(ids, choice.transcript.prompt_logprobs, self._echoes[prompt])
            columns.add_new(delta.logprobs)
            logprobs = columns.take()
        return {
            "index": choice.index,
            "text": self._echoes[prompt] + delta.content if echoes else delta.content,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }

    def whole_choice(self, choice: Choice) -> Json:
        reply = choice.transcript.generation()
        logprobs, reason = reply.logprobs or [], reply.finish_reason
        whole = Delta(content=reply.text, logprobs=logprobs, finish_reason=reason)
        return self._choice(choice, whole, is_first=True)

    def chunk_choices(self, choice: Choice, delta: Delta, is_first: bool) -> list[Json]:
        return [self._choice(choice, delta, is_first)]


def begin(service: Service, fields: CompletionFields) -> Writer:
    if (choices := len(fields.prompts) * fields.n) > limits.CHOICES:
        raise ApiError(f"the prompts times `n` are {choices:,}; the most is {limits.CHOICES}", "n")
    form = fields.reply_form()
    with blaming("prompt", **form.fields):
        prompts = service.prepare(
            fields,
            fields.prompts,
            "max_tokens",
            default_tokens=_DEFAULT_TOKENS,
            scores_prompt=fields.echo and fields.logprobs is not None,
            logprobs=fields.logprobs,
            **form.keywords,
        )
    call = Call(prompts, fields.n, fields.stream, has_seed=fields.seed is not None)
    return CompletionWriter(call, service.settings.name, fields)
