"""The debugger's commands: `view`, `report`, `graph` and `simulate`."""

import os
import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from mpkspec.cli import common
from mpkspec.cli.common import show, show_json, tell
from mpkspec.errors import InputError
from mpkspec.schema import limits
from mpkspec.server.limits import KEY_VARIABLE
from mpkspec.tools.what_if.question import DEFAULT_CONTEXT, USAGE

if TYPE_CHECKING:
    from textual.app import App

    from mpkspec.trace.format import Timeline, Trace

T = TypeVar("T")

_MOST_PROMPT_TOKENS = 32_768  # a trace keeps the times of only so many steps

TableName = StrEnum(
    "TableName",
    ["ops", "causes", "stalls", "lines", "layers", "sms", "experts", "exchanges", "contents"],
)
Level = StrEnum("Level", ["op", "task"])

AgainstOption = Annotated[
    str | None,
    typer.Option(metavar="OTHER", help="A trace to compare with, or a spec to simulate."),
]
KindOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="A bucket: decode, long, rows32, rows128, rows2048. Or prefill or wide for steps with "
        "prompt rows, and batch8 or batch32 for decoding batches.",
    ),
]
StepOption = Annotated[int | None, typer.Option(metavar="N", help="One step, counted from 1.")]
WhatIfOption = Annotated[
    list[str] | None, typer.Option(metavar="CHANGE", help=f"{USAGE}; several with commas.")
]


def require_terminal() -> None:
    if not all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout)):
        raise InputError(
            "the viewer needs a terminal; `mpkspec report` prints the analysis as text"
        )


def _show(app: "App[T]") -> "T | None":
    result = app.run()
    if app.return_code:
        raise typer.Exit(app.return_code)
    return result


def open_viewer(trace: "Trace") -> None:
    from mpkspec.tui.app import Viewer

    _show(Viewer(trace))


def _attach(url: str, key: str | None, other: "Trace | None") -> None:
    from mpkspec.tools.attach import Attachment
    from mpkspec.tui.app import Viewer
    from mpkspec.tui.live import Attached, Live

    server = Attachment(url, os.environ.get(KEY_VARIABLE) if key is None else key)
    attached = Attached(server, server.load())
    require_terminal()
    while trace := _show(Live(attached)):
        _show(Viewer(trace, other, first_tab="Run"))


def view(
    subject: Annotated[
        str | None,
        typer.Argument(
            metavar="TRACE|SPEC|URL",
            help="A spec is simulated, and again when it is saved. A URL is a running server's.",
        ),
    ] = None,
    demo: Annotated[
        bool, typer.Option("--demo", help="Opens a trace recorded on an H100.")
    ] = False,
    against: AgainstOption = None,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", help=f"The server's. By default ${KEY_VARIABLE}.")
    ] = None,
    overrides: common.SetOption = None,
    quantize: common.QuantizeOption = None,
    kv_cache: common.KvCacheOption = None,
    tensor_parallel: common.TensorParallelOption = None,
) -> None:
    """Shows a run's requests and each SM's timeline in the terminal."""
    from mpkspec.tools.subjects import DEMO, names_a_server, names_a_trace, open_subject
    from mpkspec.trace.analysis.selection import choose_timeline

    if demo == (subject is not None):
        raise InputError("give a trace, a spec, or --demo")
    reference, watched = str(DEMO) if subject is None else subject, None
    changes = common.all_overrides(overrides, quantize, kv_cache)
    if names_a_server(reference):
        if changes or tensor_parallel is not None:
            raise InputError(
                "`--set`, `--quantize`, `--kv-cache` and `--tensor-parallel` change a spec, "
                "and this is a server"
            )
        return _attach(reference, api_key, None if against is None else open_subject(against))
    if api_key is not None:
        raise InputError("`--api-key` is for the URL of a server")
    if names_a_trace(reference):
        trace = open_subject(reference, changes, ranks=tensor_parallel)
    else:
        from mpkspec.tools.watched_spec import WatchedSpec

        trace = (watched := WatchedSpec(reference, changes, tensor_parallel)).trace
    other = None if against is None else open_subject(against, like=choose_timeline(trace))
    require_terminal()
    from mpkspec.tui.app import Viewer

    return _show(Viewer(trace, other, watched))


def _counterpart(timeline: "Timeline", other: "Trace", kind: str | None) -> "Timeline":
    from mpkspec.trace.analysis.selection import choose_timeline, counterpart

    ours = timeline.kind.name
    # Failing that, choose_timeline says what the other lacks.
    theirs = counterpart(other, kind or ours) or choose_timeline(other, kind or ours)
    if theirs.kind.name != ours:
        tell(f"comparing {ours} steps with the other's {theirs.kind.name} steps")
    return theirs


def report(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="TRACE|SPEC", help="From `run --trace` or `simulate`. A spec is simulated."
        ),
    ],
    against: AgainstOption = None,
    kind: KindOption = None,
    step: StepOption = None,
    by: Annotated[
        list[TableName] | None,
        typer.Option(
            metavar="TABLE", help=f"Prints one in full: {', '.join(TableName)}. May be repeated."
        ),
    ] = None,
    what_if: WhatIfOption = None,
    perfetto: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", callback=common.not_stdout, help="Also writes JSON for ui.perfetto.dev."
        ),
    ] = None,
    html: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", callback=common.not_stdout, help="Also writes one page to share."
        ),
    ] = None,
    as_json: common.JsonOption = False,
    overrides: common.SetOption = None,
    quantize: common.QuantizeOption = None,
    kv_cache: common.KvCacheOption = None,
    tensor_parallel: common.TensorParallelOption = None,
) -> None:
    """Says where a token's time went, and who is to blame."""
    from mpkspec.tools import report as tool
    from mpkspec.tools.page.write import write_page
    from mpkspec.tools.subjects import open_subject
    from mpkspec.trace.analysis.selection import choose_steps, choose_timeline
    from mpkspec.trace.totals import Totals
    from mpkspec.trace.views.perfetto import write_perfetto

    outputs = [path for path in (perfetto, html) if path]
    if perfetto and html and perfetto.resolve() == html.resolve():
        raise InputError("`--perfetto` and `--html` name the same file")
    trace = open_subject(
        subject,
        common.all_overrides(overrides, quantize, kv_cache),
        ranks=tensor_parallel,
        outputs=outputs,
    )
    timeline = choose_timeline(trace, kind)
    steps, other = choose_steps(timeline, step), None
    if against is not None:
        like = replace(timeline, selected=tuple(steps)) if steps else timeline
        other_trace = open_subject(against, like=like, outputs=outputs)
        other = Totals(_counterpart(timeline, other_trace, kind))
    made = tool.make_report(Totals(timeline, steps), what_if or (), other, trace)
    if html:  # first, as a reader such as `head` may end the command
        write_page(made, html)
        tell(f"wrote {html}")
    if as_json:
        show_json(tool.report_json(made))
    else:
        show("\n".join(tool.report_lines(made, by or ())))
    if perfetto:
        count = write_perfetto(timeline, steps, perfetto)
        tell(f"wrote {count} of {len(timeline.steps)} {timeline.kind.name} steps to {perfetto}")


def graph(
    subject: Annotated[str, typer.Argument(metavar="SPEC|TRACE", help="A trace adds its times.")],
    output: Annotated[Path, common.output_option("FILE", "A .dot, .svg or .png file.")],
    level: Annotated[Level, typer.Option(help="Fused ops, or tasks and events.")] = Level.op,
    layer: Annotated[
        int | None, typer.Option(metavar="N", help="By default the middle one.")
    ] = None,
    kind: KindOption = None,
    step: StepOption = None,
    overrides: common.SetOption = None,
    quantize: common.QuantizeOption = None,
    kv_cache: common.KvCacheOption = None,
    tensor_parallel: common.TensorParallelOption = None,
) -> None:
    """Draws a layer with Graphviz."""
    from mpkspec.tools.subjects import names_a_trace, open_subject
    from mpkspec.trace.analysis.selection import choose_steps, choose_timeline
    from mpkspec.trace.step import Step
    from mpkspec.trace.totals import Totals
    from mpkspec.trace.views.drawing import check_picture_path, write_picture
    from mpkspec.trace.views.op_graph import op_graph
    from mpkspec.trace.views.task_graph import task_graph

    check_picture_path(output)
    trace = open_subject(
        subject,
        common.all_overrides(overrides, quantize, kv_cache),
        ranks=tensor_parallel,
        outputs=[output],
        drafts=False,
    )
    timeline = choose_timeline(trace, kind)
    steps, timed = choose_steps(timeline, step), names_a_trace(subject)
    if level == Level.op:
        picture = op_graph(timeline, layer, Totals(timeline, steps) if timed else None)
    else:
        (index,) = steps or timeline.shown[-1:]
        picture = task_graph(timeline, layer, Step(timeline, index) if timed else None)
    write_picture(picture, output)


def simulate(
    spec: common.SpecArgument,
    output: Annotated[Path, common.output_option("TRACE", "Where to write.")],
    gpu: Annotated[str, typer.Option(metavar="NAME|FILE", help="The GPU's profile.")] = "h100",
    context: Annotated[
        int,
        typer.Option(
            min=0, max=limits.SIZE - 1, metavar="N", help="Cached tokens of a decoding sequence."
        ),
    ] = DEFAULT_CONTEXT,
    batch: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Sequences that decode: 1, or none beside a prompt."),
    ] = None,
    prompt_tokens: Annotated[
        int | None,
        typer.Option(min=1, max=_MOST_PROMPT_TOKENS, metavar="N", help="Simulates its prefill."),
    ] = None,
    draft: common.DraftOption = None,
    draft_tokens: common.DraftTokensOption = None,
    sms: common.SmsOption = None,
    what_if: WhatIfOption = None,
    overrides: common.SetOption = None,
    quantize: common.QuantizeOption = None,
    kv_cache: common.KvCacheOption = None,
    tensor_parallel: common.TensorParallelOption = None,
) -> None:
    """Predicts a step's timeline, with no GPU or weights."""
    from mpkspec.checkpoint.overwrite import check_output
    from mpkspec.tools.what_if.simulate import simulate_spec
    from mpkspec.tools.what_if.steps import batches_for
    from mpkspec.trace.file import save_trace
    from mpkspec.trace.profile import load_profile, shipped_profiles
    from mpkspec.trace.totals import Totals
    from mpkspec.trace.views.sentences import headline

    lowered = common.lowered(spec, overrides, tensor_parallel, quantize, kv_cache)
    lowered = common.drafted(lowered, draft, draft_tokens)
    check_output(output, gpu, *shipped_profiles().values(), spec=lowered.with_drafters_sources)
    changes = ",".join([*(what_if or ()), *([f"sms={sms}"] if sms else ())])
    batches = batches_for(lowered, batch, context, prompt_tokens)
    trace = simulate_spec(lowered, load_profile(gpu), what_if=changes, batches=batches)
    save_trace(trace, output)
    show(trace.manifest.title)
    for timeline in trace.timelines:
        show(headline(Totals(timeline, range(len(timeline.steps)))))
    if len(batches) > 1:
        end_ms = max(timeline.end_ns(-1) for timeline in trace.timelines) / 1e6
        show(f"The prompt takes {end_ms:,.1f} ms, in {len(batches)} steps.")
