"""The model as it is served: its name, its defaults, and the calls in flight."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from mpkspec.api.model import Model
from mpkspec.api.options import Options
from mpkspec.api.prepared import Prepared, prepare
from mpkspec.arguments import check_count, shown
from mpkspec.checkpoint.generation_defaults import given_sampling
from mpkspec.engine.warm_up import warm_up
from mpkspec.errors import InputError
from mpkspec.ir.layout import MAX_SEQUENCES
from mpkspec.schema.limits import SIZE
from mpkspec.server import limits
from mpkspec.server.calls import Calls
from mpkspec.server.errors import ApiError, blaming
from mpkspec.server.fields import SamplingFields
from mpkspec.server.metrics import Metrics
from mpkspec.server.tracing import Tracing

log = logging.getLogger("mpkspec")


@dataclass(frozen=True)
class Settings:
    """Checked when made, before a model is loaded."""

    name: str
    answers_to_checkpoint: bool = False  # a request may also name the checkpoint
    api_key: str | None = None
    max_sequences: int = MAX_SEQUENCES
    max_queue: int = limits.QUEUE
    prefix_cache: bool = True
    allow_tracing: bool = False

    def __post_init__(self) -> None:
        check_count("the most sequences", self.max_sequences, MAX_SEQUENCES)
        if self.max_queue != 0:
            check_count("the queue's length", self.max_queue, SIZE)
        if not self.name:
            raise InputError("the served model's name is empty")
        key = self.api_key
        if key is not None and not (key and all("!" <= character <= "~" for character in key)):
            raise InputError("the API key must be ASCII without spaces, and not empty")


class Service:
    """Once it is made, no request will wait for a compiler or an allocation."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.settings, self._model, engine = settings, model, model._engine
        self.checkpoint = model._checkpoint
        self._defaults = self._read_defaults()
        self.max_context = warm_up(engine, model.max_context)
        if self.max_context < model.max_context:
            log.warning(
                "the KV cache limits the context to %s tokens; `--cache-gb` sets its size",
                f"{self.max_context:,}",
            )
        self.requests = replace(model._requests, max_context=self.max_context)
        self._warm_up_text()
        engine.scheduler.residents.most_running = settings.max_sequences
        self.metrics = Metrics(engine.scheduler)
        self.calls = Calls(engine, self.metrics, settings.max_sequences + settings.max_queue)
        self.tracing = Tracing(settings.name, engine, self.calls.driver, self.metrics)

    def close(self) -> None:
        self.calls.driver.close()
        self._model.close()

    def _read_defaults(self) -> dict[str, Any]:
        """OpenAI's, unless generation_config.json has its own, as in vLLM."""
        own = given_sampling(self.checkpoint.generation_config)
        try:
            Options(**own)
        except InputError as error:
            raise InputError(f"generation_config.json of {self.checkpoint.name}: {error}") from None
        if own:
            listed = ", ".join(f"{key} {value}" for key, value in own.items())
            log.info("generation_config.json sets the defaults: %s", listed)
        return {"temperature": 1.0} | own

    def _warm_up_text(self) -> None:
        """Starts the template's process, and indexes the vocabulary for grammars."""
        for prompt, schema in ([{"role": "user", "content": "?"}], None), ([0], {"type": "object"}):
            with suppress(InputError):  # a request that needs what the model lacks will be told
                prepare(self.requests, [prompt], 1, Options(schema=schema))

    def check_name(self, name: str | None) -> None:
        settings = self.settings
        is_alias = settings.answers_to_checkpoint and name == self.checkpoint.name
        if name not in (None, settings.name) and not is_alias:
            message = f"there is no model {shown(name)}; this server has {settings.name!r}"
            raise ApiError(message, "model", status=404, code="model_not_found")

    def prepare(
        self,
        fields: SamplingFields,
        prompts: Sequence[Any],
        length_field: str,
        default_tokens: int = SIZE,
        scores_prompt: bool = False,
        **keywords: Any,
    ) -> list[Prepared]:
        """Checks and tokenises a request's prompts. `keywords` go to `Options`.

        `length_field` names the one of `fields` that has the number of new tokens.
        """
        if (new_tokens := getattr(fields, length_field)) and new_tokens >= self.max_context:
            message = f"`{length_field}` leaves no room in the context of {self.max_context:,}"
            raise ApiError(message, length_field, code="context_length_exceeded")
        with blaming("stop_token_ids"):
            self.requests.known_ids(fields.stop_token_ids, "`stop_token_ids`")
        keywords |= self._defaults | fields.sampling()
        prepared = prepare(
            self.requests,
            prompts,
            new_tokens,
            Options(prefix_cache=self.settings.prefix_cache, **keywords),
            ignore_eos=fields.ignore_eos,
            default_tokens=default_tokens,
            scores_prompt=scores_prompt,
        )
        return [own.stopping_at(fields.stop_token_ids) for own in prepared]
