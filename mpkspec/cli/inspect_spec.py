"""The commands that need neither weights nor a GPU: `check`, `emit` and `schema`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from mpkspec.cli import common
from mpkspec.cli.common import show, show_json
from mpkspec.ir.gpu import CARDS, card_named


def check(
    spec: common.SpecArgument,
    resolved: Annotated[
        bool, typer.Option("--resolved", help="Also shows the final params, branches and tensors.")
    ] = False,
    as_json: common.JsonOption = False,
    tensor_parallel: common.TensorParallelOption = None,
    overrides: common.SetOption = None,
    quantize: common.QuantizeOption = None,
    kv_cache: common.KvCacheOption = None,
    draft: common.DraftOption = None,
    draft_tokens: common.DraftTokensOption = None,
) -> None:
    """Validates a spec, and says what fused and what did not."""
    from mpkspec.tools.check.facts import check_spec
    from mpkspec.tools.check.text import check_lines

    lowered = common.lowered(spec, overrides, tensor_parallel, quantize, kv_cache)
    facts = check_spec(common.drafted(lowered, draft, draft_tokens), resolved)
    if as_json:
        show_json(facts)
    else:
        show("\n".join(check_lines(facts)))


def emit(
    spec: common.SpecArgument,
    output: Annotated[Path, common.output_option("DIR", "Where to write.")],
    kinds: Annotated[
        list[str] | None,
        typer.Option(
            "--kind",
            metavar="NAME",
            help="A bucket, such as rows32, in place of decode and prefill. May be repeated.",
        ),
    ] = None,
    gpu: Annotated[
        str, typer.Option("--gpu", metavar="NAME", help=f"One of {', '.join(CARDS)}.")
    ] = "h100",
    sms: common.SmsOption = None,
    tensor_parallel: common.TensorParallelOption = None,
    overrides: common.SetOption = None,
    quantize: common.QuantizeOption = None,
    kv_cache: common.KvCacheOption = None,
    draft: common.DraftOption = None,
    draft_tokens: common.DraftTokensOption = None,
) -> None:
    """Writes the CUDA source, the cubins and the task graphs."""
    from mpkspec.tools.emit_files import emit_files

    card = card_named(gpu)
    lowered = common.lowered(spec, overrides, tensor_parallel, quantize, kv_cache)
    lowered = common.drafted(lowered, draft, draft_tokens)
    card = replace(card, sms=sms or card.sms)
    kernels = emit_files(lowered, output, card, kinds or ("decode", "prefill"))
    for name, kernel in kernels.items():
        program, cubin = kernel.program, kernel.cubin
        show(
            f"{output / name}.cubin: {len(program.tasks):,} tasks, "
            f"{cubin.registers} registers, {cubin.spill_bytes} bytes spilled, "
            f"{kernel.source.resources.ring_slots} tiles in the ring"
        )


def schema() -> None:
    """Prints the JSON Schema of specs, for editors."""
    from mpkspec.tools.json_schema import json_schema

    show_json(json_schema(), indent=2)
