"""Writes the results between the markers in the docs, and draws the charts."""

import re
import traceback
from contextlib import contextmanager

from benchmarks import markdown, vllm
from benchmarks.chart import Group, draw
from benchmarks.decode import BASELINE, SPEED, TORCH_COMPILE
from benchmarks.parts import PARTS, TABLES
from benchmarks.planted_verdicts import Verdicts
from benchmarks.results import complaints
from benchmarks.simulator import compare_rows
from mpkspec.errors import InputError

# By marker: the table's lines, and the results without which it is left as it is.
BLOCKS = {
    "cards": (markdown.cards, ("speed",)),
    "speed": (markdown.speed, ("speed",)),
    "long-answer": (markdown.long_answer, ("long-answer",)),
    "rivals": (markdown.rivals, ("speed", "baseline")),
    "worth": (markdown.worth, ("worth",)),
    "tune": (markdown.tune, ("tune",)),
    "loaders": (markdown.loaders, ("loaders",)),
    "families": (markdown.families, ("families",)),
    "requests": (markdown.requests, ("contexts",)),
    "first-token": (markdown.first_token, ("first-token",)),
    "ranks": (markdown.ranks, ("ranks",)),
    "mixed-load": (markdown.mixed_load, ("mixed-load",)),
    "prefill": (markdown.prefill, ("prefill",)),
    "batches": (markdown.batches, ("batches",)),
    "vllm": (vllm.table, vllm.NEEDS),
    "formats": (markdown.formats, ("formats",)),
    "formats-prefill": (markdown.formats_prefill, ("formats-prefill",)),
    "models": (markdown.models, ("models",)),
    "models-prefill": (markdown.models_prefill, ("models-prefill",)),
    "lossless-size": (markdown.lossless_size, ("lossless-size",)),
    "perplexity": (markdown.perplexity, ("perplexity",)),
    "rounds": (markdown.rounds, ("rounds",)),
    "acceptance": (markdown.acceptance, ("acceptance",)),
    "curve": (markdown.curve, ("curve",)),
    "serving": (markdown.serving, ("serving",)),
    "sampling": (markdown.sampling, ("sampling",)),
    "scaling": (markdown.scaling, ("scaling",)),
}
PAGES, CHART = (
    ("performance.md", "gpus.md", "serving.md", "formats.md", "speculation.md"),
    "speed.svg",
)
VLLM_CHART = "vllm.svg"
_SERIES = {"mpkspec": SPEED, "A kernel for each op": BASELINE, "torch.compile": TORCH_COMPILE}


def splice(pages, name, table):
    """Into whichever page has the markers. `pages` maps a file to its text."""
    begin, end = f"<!-- table: {name} -->", "<!-- end of table -->"
    # Another marker before the end means that this one's is missing, and prose would be lost.
    between = re.compile(f"{begin}\n(?:(?!<!--).)*{end}", re.DOTALL)
    if len(found := [page for page, text in pages.items() if between.search(text)]) != 1:
        raise InputError(f"exactly one page must have `{begin}`, and then `{end}`")
    pages[found[0]] = between.sub(lambda _: f"{begin}\n\n{table}\n\n{end}", pages[found[0]])


def _problems(results):
    for name, table in TABLES.items():
        entries = results.entries(table)
        if entries and (lacking := [s.label for s in table.subjects if s.label not in entries]):
            yield f"{name} lacks {'; '.join(lacking)}"
        for label, entry in entries.items():
            yield from (f"{name}: {label} {what}" for what in complaints(entry))


@contextmanager
def _noting(problems, problem):
    """A trace that cannot be read costs only its own table."""
    try:
        yield
    except Exception:
        traceback.print_exc()
        problems.append(problem)


def _from_traces(results, problems):
    """The tables that simulate what was recorded, by marker. Adds what is amiss to `problems`."""
    tables = {}
    if results.rows(TABLES["simulator"]):
        with _noting(problems, "the simulator could not be compared with its runs"):
            predictions, met = compare_rows(results.folder)
            tables["simulator"] = markdown.simulator(predictions)
            problems += ["the simulator missed a target"] * (not met)
    divided = [row for row in results.rows(TABLES["ranks"]) if row["ranks"] > 1]
    untraced = [row for row in divided if "trace" not in row]
    problems += [f"ranks: {row['spec']} on {row['ranks']} ranks has no trace" for row in untraced]
    if len(untraced) < len(divided):
        with _noting(problems, "the simulator could not be compared with the ranks' traces"):
            tables["simulated-ranks"] = list(markdown.simulated_ranks(results))
    if results.rows(TABLES["planted"]):
        with _noting(problems, "the debugger could not read the planted problems' traces"):
            verdicts = Verdicts(results)
            tables |= {"planted": list(verdicts.problems()), "ledgers": list(verdicts.ledgers())}
            problems += verdicts.misses
    return tables


def _chart(results):
    times = {name: {r["spec"]: r["ms"] for r in results.rows(t)} for name, t in _SERIES.items()}
    groups = []
    for row in results.rows(SPEED):
        bars_ms = {name: ms[row["spec"]] for name, ms in times.items() if row["spec"] in ms}
        groups.append(Group(row["spec"], bars_ms, row["floor_ms"]))
    series = [name for name, ms in times.items() if ms]
    return draw("Milliseconds a token; less is better", groups, series)


def write_docs(results, folder):
    """A table without results keeps its figures. Gives what is amiss with those that it wrote."""
    measured = {name for name, table in TABLES.items() if results.rows(table)}
    if not measured:
        raise InputError(f"there are no results in {results.folder}; measure a part first")
    problems = list(_problems(results))
    tables = {name: lines(results) for name, (lines, of) in BLOCKS.items() if measured >= set(of)}
    pages = {folder / page: (folder / page).read_text("utf-8") for page in PAGES}
    if measured & {table.name for table in PARTS["host"]}:
        tables["host"] = markdown.host(results, "\n".join(pages.values()))
    tables |= _from_traces(results, problems)
    for name, lines in tables.items():
        splice(pages, name, markdown.as_text(lines))
    for path, text in pages.items():
        path.write_text(text, "utf-8")
    if "rivals" in tables:
        (folder / CHART).write_text(_chart(results), "utf-8")
    if "vllm" in tables:
        (folder / VLLM_CHART).write_text(vllm.chart(results), "utf-8")
    print(f"wrote {', '.join(tables) or 'no table'}")
    if unmeasured := [name for name in TABLES if name not in measured]:
        print(f"there are no results for {', '.join(unmeasured)}")
    return problems
