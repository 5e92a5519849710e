"""`mpkspec serve`."""

import os
from contextlib import closing
from typing import Annotated

import typer

from mpkspec.cli import common, generating
from mpkspec.cli.common import DeviceChoice
from mpkspec.schema import limits
from mpkspec.server.limits import DRAIN_S, KEY_VARIABLE, QUEUE


def serve(
    spec: common.SpecArgument,
    host: Annotated[
        str, typer.Option("--host", metavar="ADDRESS", help="0.0.0.0 lets other machines in.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65_535, metavar="N", help="0 takes any that is free.")
    ] = 8000,
    served_model_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="What requests call it; by default SPEC.")
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", help=f"Required of requests. By default ${KEY_VARIABLE}."),
    ] = None,
    max_sequences: Annotated[
        int,
        typer.Option(
            "--max-sequences", "--batch", metavar="N", help="The most that run side by side."
        ),
    ] = 256,
    max_queue: Annotated[
        int, typer.Option(min=0, metavar="N", help="The most that wait; more get status 429.")
    ] = QUEUE,
    no_prefix_cache: Annotated[
        bool, typer.Option("--no-prefix-cache", help="Computes every prompt from its start.")
    ] = False,
    allow_tracing: Annotated[
        bool, typer.Option("--allow-tracing", help="Lets `mpkspec view URL` attach and capture.")
    ] = False,
    drain_timeout: Annotated[
        int,
        typer.Option(min=0, max=limits.SIZE, metavar="SECONDS", help="To finish, after SIGTERM."),
    ] = DRAIN_S,
    weights: generating.WeightsOption = None,
    adapter: common.AdapterOption = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="DIR|HUB_ID", help="Replaces the tokenizer and the chat template."),
    ] = None,
    device: common.DeviceOption = DeviceChoice.auto,
    max_context: generating.MaxContextOption = None,
    cache_gb: Annotated[
        float | None,
        typer.Option(
            metavar="GIB", help="Of KV cache; by default 90% of a GPU's free memory, 2 on a CPU."
        ),
    ] = None,
    sms: common.SmsOption = None,
    deadline: common.DeadlineOption = limits.DEADLINE_S,
    tensor_parallel: common.TensorParallelOption = None,
    share_gpu: common.ShareGpuOption = False,
    overrides: common.SetOption = None,
    quantize: common.QuantizeOption = None,
    kv_cache: common.KvCacheOption = None,
    draft: common.DraftOption = None,
    draft_tokens: common.DraftTokensOption = None,
) -> None:
    """Serves the model with OpenAI's HTTP API."""
    from mpkspec.api.model import load_lowered
    from mpkspec.server.run import bind, run
    from mpkspec.server.service import Service, Settings

    settings = Settings(
        spec if served_model_name is None else served_model_name,
        answers_to_checkpoint=served_model_name is None,
        api_key=os.environ.get(KEY_VARIABLE) if api_key is None else api_key,
        max_sequences=max_sequences,
        max_queue=max_queue,
        prefix_cache=not no_prefix_cache,
        allow_tracing=allow_tracing,
    )
    with (
        bind(host, port) as bound,
        load_lowered(
            common.drafted(
                common.lowered(spec, overrides, tensor_parallel, quantize, kv_cache),
                draft,
                draft_tokens,
            ),
            weights,
            device,
            max_context,
            sms,
            deadline,
            share_gpu=share_gpu,
            cache_gb=cache_gb,
            adapter=adapter,
            tokenizer=tokenizer,
            will_serve=True,
        ) as model,
        closing(Service(model, settings)) as service,
    ):
        run(service, bound, drain_timeout)
