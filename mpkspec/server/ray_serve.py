"""A Ray Serve application, with a replica of the whole server for each GPU or group of ranks.

serve run mpkspec.server.ray_serve:build spec=qwen3-8b replicas=4
"""

import os
from typing import Any, Literal

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field
from ray import serve

from mpkspec.api.drafter import with_draft
from mpkspec.api.model import load_lowered
from mpkspec.checkpoint.as_spec import resolve_spec
from mpkspec.errors import RunError
from mpkspec.ir.layout import MAX_SEQUENCES
from mpkspec.lower.pipeline import Lowered, lower, with_format_overrides
from mpkspec.server import limits
from mpkspec.server.app import build_app
from mpkspec.server.run import favour_the_engine
from mpkspec.server.service import Service, Settings


class Arguments(BaseModel):
    """The flags of `mpkspec serve`, and the number of replicas."""

    model_config = ConfigDict(extra="forbid")

    spec: str
    replicas: int = Field(1, ge=1)
    weights: str | None = None
    adapter: str | None = None
    quantize: str | None = None
    kv_cache: str | None = None
    draft: str | None = None
    draft_tokens: int | None = None
    tokenizer: str | None = None
    device: Literal["cuda", "cpu"] = "cuda"
    overrides: dict[str, Any] = Field(default_factory=dict)
    tensor_parallel: int | None = None
    max_context: int | None = None
    cache_gb: float | None = None
    served_model_name: str | None = None
    max_sequences: int = MAX_SEQUENCES
    max_queue: int = limits.QUEUE
    prefix_cache: bool = True

    def lowered(self) -> Lowered:
        overrides = with_format_overrides(self.overrides, self.quantize, self.kv_cache)
        lowered = lower(resolve_spec(self.spec), overrides, self.tensor_parallel)
        return with_draft(lowered, self.draft, self.draft_tokens)


class Replica:
    def __init__(self, given: Arguments, settings: Settings) -> None:
        model = load_lowered(
            given.lowered(),
            given.weights,
            given.device,
            given.max_context,
            cache_gb=given.cache_gb,
            adapter=given.adapter,
            tokenizer=given.tokenizer,
            will_serve=True,
        )
        self._service = Service(model, settings)
        favour_the_engine()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_app(self._service)

    def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if not self._service.calls.driver.is_healthy:
            raise RunError("the model can no longer run")


def build(arguments: dict[str, Any]) -> Any:
    """The API key is that of the environment in which this is called."""
    given = Arguments.model_validate(arguments)
    settings = Settings(
        given.served_model_name or given.spec,
        answers_to_checkpoint=not given.served_model_name,
        api_key=os.environ.get(limits.KEY_VARIABLE),
        max_sequences=given.max_sequences,
        max_queue=given.max_queue,
        prefix_cache=given.prefix_cache,
    )
    gpus = given.lowered().plan.ranks if given.device == "cuda" else 0
    deployment = serve.deployment(
        serve.ingress()(Replica),
        name="mpkspec",
        num_replicas=given.replicas,
        ray_actor_options={"num_cpus": 1, "num_gpus": gpus},
        max_ongoing_requests=given.max_sequences,
        max_queued_requests=max(1, given.max_queue),
        graceful_shutdown_timeout_s=limits.DRAIN_S,
    )
    return deployment.bind(given, settings)
