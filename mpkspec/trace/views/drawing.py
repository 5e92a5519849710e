"""What the two Graphviz pictures share: labels that keep text as text, colours, and writing."""

import html
from collections.abc import Iterable
from pathlib import Path

import graphviz

from mpkspec.errors import InputError, RunError, printable
from mpkspec.files import check_writable, write_file
from mpkspec.trace.format import Timeline

CRITICAL, LINK, MUTED, PLAIN = "#c1121f", "#8a1fb8", "#5f6b7a", "#dbe7f3"
_FORMATS = (".dot", ".svg", ".png")
_LONGEST_TEXT = 120
_CALM, _STALLED = (255, 250, 235), (250, 160, 100)
_FONT = "Helvetica,Arial,sans-serif"


def text(words: str, colour: str | None = None, bold: bool = False) -> str:
    """For an HTML-like label. Graphviz reads backslash escapes even there."""
    words = "".join(c if c.isprintable() else "?" for c in printable(" ".join(words.split())))
    words = words if len(words) <= _LONGEST_TEXT else words[: _LONGEST_TEXT - 1] + "…"
    markup = html.escape(words).replace("\\", "\\\\") or " "
    markup = f"<B>{markup}</B>" if bold else markup
    return f'<FONT COLOR="{colour}">{markup}</FONT>' if colour else markup


def lines(*parts: str) -> str:
    return f"<{'<BR/>'.join(parts)}>"


def card(title: str, rows: Iterable[tuple[str, str]], fill: str, border: str = MUTED) -> str:
    """A title over rows that each have a left and a right part."""
    body = "".join(
        f'<TR><TD ALIGN="LEFT">{left}</TD><TD ALIGN="RIGHT">{right}</TD></TR>'
        for left, right in rows
    )
    return (
        f'<<TABLE BORDER="1" CELLBORDER="0" CELLSPACING="0" CELLPADDING="3" COLOR="{border}" '
        f'BGCOLOR="white"><TR><TD COLSPAN="2" BGCOLOR="{fill}">{title}</TD></TR>{body}</TABLE>>'
    )


def heat(stalled_share: float) -> str:
    mixed = (round(a + (b - a) * stalled_share) for a, b in zip(_CALM, _STALLED, strict=True))
    return "#" + "".join(f"{channel:02x}" for channel in mixed)


def new_graph(title: str, *notes: str, **attributes: str) -> graphviz.Digraph:
    label = lines(text(title, bold=True), *(text(note, MUTED) for note in notes), " ")
    font = {"fontname": _FONT, "fontsize": "11"}
    return graphviz.Digraph(
        "mpkspec",
        graph_attr={
            **font,
            "fontsize": "13",
            "label": label,
            "labelloc": "t",
            "pad": "0.2",
            **attributes,
        },
        node_attr={**font, "shape": "plain"},
        edge_attr={**font, "fontsize": "10", "color": MUTED, "arrowsize": "0.7"},
    )


def choose_layer(timeline: Timeline, layer: int | None) -> int | None:
    """By default the one that hung, or else the middle one: the first and last often differ."""
    manifest, hang = timeline.manifest, timeline.hang
    layers = sorted({op.layer for op in manifest.ops if op.layer is not None})
    if layer is None and hang and hang.waits:
        return timeline.op_of(min(wait.task for wait in hang.waits)).layer
    if layer is None:
        return layers[len(layers) // 2] if layers else None
    if layer not in layers:
        known = f"layers {layers[0]} to {layers[-1]}" if layers else "no layers"
        raise InputError(f"{manifest.spec} has {known}, so there is no layer {layer}")
    return layer


def check_picture_path(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(
            f"the name of {path} must end in {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]}"
        )
    check_writable(path)


def write_picture(graph: graphviz.Digraph, path: Path) -> None:
    kind = path.suffix.lower()[1:]
    try:
        write_file(path, graph.source if kind == "dot" else graph.pipe(format=kind, quiet=True))
    except graphviz.ExecutableNotFound:
        raise RunError(
            f"a .{kind} needs Graphviz's `dot` program: `apt install graphviz`, "
            "`brew install graphviz` or https://graphviz.org/download/. A .dot file needs nothing"
        ) from None
    except graphviz.CalledProcessError as error:
        raise RunError(
            f"Graphviz failed: {error.stderr.decode(errors='replace').strip()}"
        ) from None
