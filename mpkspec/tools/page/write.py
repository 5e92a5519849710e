"""Fills the page's template. All text goes through Jinja's escaping, or into the script as JSON."""

from base64 import b64encode
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from mpkspec.errors import printable
from mpkspec.files import write_file
from mpkspec.tools.page.graph import BOX_HEIGHT, BOX_WIDTH, layer_picture
from mpkspec.tools.report import Report
from mpkspec.trace.analysis.differences import differences
from mpkspec.trace.colours import ON_LIGHT, op_colour
from mpkspec.trace.ledger.accounts import ledger
from mpkspec.trace.ledger.memory import bandwidth_of
from mpkspec.trace.step import State, Step
from mpkspec.trace.totals import Totals
from mpkspec.trace.views.ledger_tables import compare_ledgers
from mpkspec.trace.views.sentences import NO_TOTALS, break_even_text, hang_lines, microseconds
from mpkspec.trace.views.tables import by_op, compare
from mpkspec.version import __version__

FOLDER = Path(__file__).parent


def _typical_step(totals: Totals) -> Step:
    """The one that hung, or else that whose length is nearest to the mean."""
    if totals.timeline.hang and len(totals.steps) != 1:
        return Step(totals.timeline, len(totals.timeline.steps) - 1)
    nearest = np.abs(np.array(totals.lengths_ns) - totals.step_ns).argmin()
    return Step(totals.timeline, totals.steps[int(nearest)])


def _timeline_data(step: Step) -> dict[str, Any]:
    """What timeline.js draws. Times are in ns."""
    timeline, manifest, memory = step.timeline, step.timeline.manifest, None
    if bandwidth := bandwidth_of(step):
        edges = np.unique(bandwidth.edges_ns)
        memory = {"edges": edges.tolist(), "shares": bandwidth.shares(edges).round(3).tolist()}
    names = {name: number for number, name in enumerate(manifest.op_names)}
    return {
        "length": step.length_ns,
        "sms": timeline.kind.sms,
        "rankSms": timeline.tasks.rank_sms,
        "names": list(map(printable, names)),
        "colours": [ON_LIGHT[op_colour(name)] for name in names],
        "ops": [[names[op.name], op.layer, manifest.cite(op.place)] for op in manifest.ops],
        "states": [state.label for state in State],
        "op": timeline.tasks.op.tolist(),
        "sm": timeline.tasks.sm.tolist(),
        "free": step.free.tolist(),
        "spent": step.spent.ravel().tolist(),
        "heldBy": step.held_by.tolist(),
        "path": step.critical_path.tolist(),
        "memory": memory,
        "gbs": (manifest.bytes_a_second or 0) / 1e9,
    }


def page_text(report: Report) -> str:
    totals, other, timeline = report.totals, report.other, report.totals.timeline
    style, script = ((FOLDER / name).read_text("utf-8") for name in ("page.css", "timeline.js"))
    step = _typical_step(totals)
    tables = [] if totals.hung else [by_op(totals)]
    if other:
        tables += [compare_ledgers(totals, other), compare(totals, other)]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["us"] = microseconds
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    page = environment.from_string((FOLDER / "page.html").read_text("utf-8")).render(
        report=report,
        manifest=timeline.manifest,
        hang=[*hang_lines(timeline), *[NO_TOTALS] * totals.hung],
        ledger=ledger(totals),
        step=step,
        data=_timeline_data(step),
        picture=layer_picture(totals),
        box={"width": BOX_WIDTH, "height": BOX_HEIGHT},
        tables=[table for table in tables if table.rows],
        differences=differences(timeline, other.timeline) if other else [],
        break_even=break_even_text(totals, other) if other else "",
        version=__version__,
        style=style,
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )
    return printable(page)


def write_page(report: Report, path: Path) -> None:
    write_file(path, page_text(report))
