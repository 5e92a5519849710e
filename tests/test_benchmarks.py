"""From the benchmark script's measurements to its results, the docs' tables and the chart."""

import re
import shutil
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from benchmarks import (
    ahead,
    cublas,
    curve,
    docs,
    kernels,
    many_rows,
    ranks,
    run,
    scaling,
    speculation,
)
from benchmarks.parts import PARTS, TABLES, choose
from benchmarks.results import Results, entry
from benchmarks.rig import Rig
from benchmarks.simulator import Prediction
from benchmarks.subject import LLAMA, QWEN, Subject
from benchmarks.table import Table
from mpkspec.api.model import load_lowered
from mpkspec.emit.source import emit_source
from mpkspec.errors import InputError
from mpkspec.files import shipped
from mpkspec.ir.formats import BF16, LOSSLESS
from mpkspec.ir.gpu import H100
from mpkspec.lower.pipeline import lower
from mpkspec.trace.file import load_trace
from mpkspec.trace.profile import load_profile
from tests.compatibility.test_traces import TWO_RANKS
from tests.shapes import REAL

DOCS = Path(__file__).parent.parent / "docs"
CARD = {"name": "A card", "driver": 13010, "context_mb": 5, "bandwidth_gb_s": 3000, "void": False}
SPEED = {"ms": 2.0, "floor_ms": 1.6, "ratio": 1.25, "target": 1.3}
SPEED |= {"tracing_cost": 0.01, "extra_mb": 99.4, "met": True}
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def results(tmp_path):
    return Results(tmp_path / "results")


@pytest.fixture
def pages(tmp_path):
    for page in docs.PAGES:
        shutil.copy(DOCS / page, tmp_path)
    return tmp_path


def save(results, name, *rows, card=CARD):
    for subject in TABLES[name].subjects:
        own = [{"spec": subject.spec} | row for row in rows]
        results.save(TABLES[name], subject, entry(own, False, 1.0, card))


def without(text, *names):
    return re.sub(rf"(?s)<!-- table: ({'|'.join(names)}) -->.*?<!-- end", "", text)


def test_results_replace_their_own_tables_and_nothing_else(results, pages):
    save(results, "speed", SPEED)
    save(results, "baseline", {"ms": 3.0})
    assert docs.write_docs(results, pages) == []
    before, after = ((folder / "performance.md").read_text("utf-8") for folder in (DOCS, pages))
    assert "| qwen3-8b | 2.000 | 1.600 | 1.250 | 1.3 | 1.0% | 99 MB |" in after
    assert "| qwen3-8b | 2.000 | 3.000 (1.50x) |  |  |" in after
    assert "| A card | 3,000 | 5 | 13.1 |" in after
    assert without(after, "cards", "speed", "rivals") == without(before, "cards", "speed", "rivals")
    docs.write_docs(results, pages)
    assert (pages / "performance.md").read_text("utf-8") == after


def test_a_host_table_replaces_only_its_own_line(results, pages):
    save(results, "compile-time", {"cold_s": 99.0, "cached_s": 9.0}, card=None)
    docs.write_docs(results, pages)
    before, after = (
        (folder / "performance.md").read_text("utf-8").splitlines() for folder in (DOCS, pages)
    )
    (changed,) = (new for old, new in zip(before, after, strict=True) if old != new)
    assert "| 99.0 s cold, 9.0 s cached |" in changed


def test_a_technique_says_which_way_it_was_turned(results, pages):
    off = {"technique": "polling", "on_by_default": True, "ms": 2.5, "defaults_ms": 2.0}
    on = {"technique": "register tiles", "on_by_default": False, "ms": 1.9, "defaults_ms": 2.0}
    save(results, "worth", off, on)
    docs.write_docs(results, pages)
    text = (pages / "performance.md").read_text("utf-8")
    assert (
        "counters | off: +0.500 (+25.0%) |" in text and "registers | on: -0.100 (-5.0%) |" in text
    )


@pytest.mark.parametrize(
    "name", [*docs.BLOCKS, "simulator", "simulated-ranks", "planted", "ledgers", "host"]
)
def test_every_table_has_its_markers_in_the_docs(name):
    texts = {page: (DOCS / page).read_text("utf-8") for page in docs.PAGES}
    docs.splice(texts, name, r"| \1 |")
    assert "".join(texts.values()).count(r"| \1 |") == 1


def test_a_lost_marker_is_refused_before_prose_is_overwritten():
    page = "<!-- table: a -->\nProse.\n<!-- table: b -->\n<!-- end of table -->\n"
    with pytest.raises(InputError, match="table: a"):
        docs.splice({"page": page}, "a", "")


def test_a_void_card_and_a_missed_target_are_said(results, pages):
    save(results, "speed", SPEED | {"met": False}, card=CARD | {"void": True})
    assert docs.write_docs(results, pages)[:2] == [
        "speed: qwen3-0.6b missed a target",
        "speed: qwen3-0.6b is void, as the card read too slowly",
    ]


def test_the_simulator_is_compared_with_the_runs_in_the_results(results, pages, monkeypatch):
    save(results, "simulator", {"ms": 2.0})
    compared = {results.folder: ([Prediction("a", "run", "decode", 2.0, 2.5, False)], False)}
    monkeypatch.setattr(docs, "compare_rows", compared.get)
    assert docs.write_docs(results, pages) == ["the simulator missed a target"]
    line = "| a | run | `decode` | 2.000 | 2.500 | **+25.0%** |"
    assert line in (pages / "performance.md").read_text("utf-8")


@pytest.fixture
def two_ranks(monkeypatch, tmp_path):
    """Measures a small model for the `ranks` table on the CPU, with a made-up time."""

    def measure(spec, **sizes):
        sizes |= {"num_hidden_layers": 1, "vocab_size": 64, "hidden_size": 64, "head_dim": 16}
        subject = Subject(spec, tuple(sizes.items()))
        monkeypatch.setitem(ranks.RANKS_OF, subject, (2,))
        rig = SimpleNamespace(
            folder=tmp_path,
            model=cache(lambda subject: load_lowered(subject.lowered(), "random", "cpu", sms=4)),
            time_alone=lambda subject: SimpleNamespace(ms_per_step=subject.ranks),
        )
        return list(ranks.measure(rig, subject))

    return measure


@pytest.mark.parametrize(
    ("spec", "sizes"),
    [
        ("qwen3-32b", {"intermediate_size": 64}),
        ("qwen3-30b-a3b", {"moe_intermediate_size": 64, "num_experts": 8}),
    ],
)
def test_several_ranks_leave_a_trace_of_their_decode_steps(two_ranks, tmp_path, spec, sizes):
    one, two = two_ranks(spec, **sizes)
    assert "trace" not in one and two["ratio"] == 2
    (timeline,) = load_trace(tmp_path / two["trace"]).timelines
    assert (timeline.kind.name, timeline.tasks.ranks) == ("decode", 2)
    assert timeline.steps.position.tolist() == [252, 253, 254, 255]


def test_recording_on_a_card_launches_only_kernels_compiled_ahead(card, monkeypatch, tmp_path):
    monkeypatch.setattr("mpkspec.device.cuda.support.Support.bandwidth", lambda *arguments: 3e12)
    sizes = {"num_hidden_layers": 1, "vocab_size": 64, "hidden_size": 256, "intermediate_size": 256}
    subject = Subject("qwen3-32b", tuple(sizes.items()), ranks=2)
    prompt_tokens, new_tokens = ranks.TRACED_TOKENS
    with load_lowered(subject.lowered(), "random", "cuda", share_gpu=True) as model:
        ranks.record(model, [1] * prompt_tokens, new_tokens, tmp_path / "t")
    launched = {name: source for name, source, _ in card.launches}
    assert launched.keys() == {"mpk_rows2048", "mpk_decode"}
    assert set(launched.values()) <= set(kernels.for_request(subject, card.gpu))
    assert len(load_trace(tmp_path / "t").timelines[0].steps) == new_tokens - 1


def test_a_failed_trace_keeps_the_times(two_ranks, monkeypatch, capsys):
    monkeypatch.setattr(ranks, "record", lambda *arguments: 1 / 0)
    assert two_ranks("qwen3-32b", intermediate_size=64)[1] == {"ranks": 2, "ms": 2, "ratio": 2}
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_the_ranks_traces_are_simulated_as_the_docs_are_written(results, pages):
    rows = [{"spec": "qwen3-8b", "ranks": n, "ms": 5.0, "ratio": 1.0} for n in (1, 2, 4)]
    rows[1]["trace"] = TWO_RANKS.name
    results.save(ranks.RANKS, QWEN, entry(rows, False, 1.0, CARD))
    assert docs.write_docs(results, pages)[1:] == [
        "ranks: qwen3-8b on 4 ranks has no trace",
        "the simulator could not be compared with the ranks' traces",
    ]
    assert "| qwen3-8b | 4 | 5.000 |" in (pages / "performance.md").read_text("utf-8")
    shutil.copy(TWO_RANKS, results.folder)
    assert len(docs.write_docs(results, pages)) == 2
    text = (pages / "performance.md").read_text("utf-8")
    (cells,) = re.findall(r"(?m)^\| qwen3-8b, 2 ranks \| (.*) \|$", text)
    context, measured, simulated, error, *overlap = cells.split(" | ")
    assert (context, measured) == ("703", "4.864")
    assert float(error[:-1]) == pytest.approx(100 * (float(simulated) / 4.864 - 1), abs=0.1)
    assert re.fullmatch(r"0\.5\d\d \(0\.\d+\)( \d+% \(\d+%\)){2}", " ".join(overlap))


TINY = {"num_hidden_layers": 2, "vocab_size": 50, "hidden_size": 32, "head_dim": 16}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
TINY_DENSE = Subject("qwen3-8b", (*TINY.items(), ("intermediate_size", 24)))
_EXPERTS = {"moe_intermediate_size": 8, "num_experts": 12, "num_experts_per_tok": 2}
TINY_EXPERTS = Subject("qwen3-30b-a3b", (*TINY.items(), *_EXPERTS.items()), cache_gb=0.5)


@pytest.fixture
def published(monkeypatch, results, pages):
    """Measures a small subject on the CPU. Gives its rows, and their lines in the docs."""
    monkeypatch.setattr("mpkspec.tools.bench.timing._cpu_bytes_a_second", lambda: 1e9)

    def measure(table, subject):
        with closing(Rig(results.folder, "cpu")) as rig:
            rows = [row | {"spec": "tiny"} for row in table.measure(rig, subject)]
        results.save(table, table.subjects[0], entry(rows, False, 1.0, CARD))
        docs.write_docs(results, pages)
        return rows, re.findall(r"(?m)^\| tiny.*", (pages / "performance.md").read_text("utf-8"))

    return measure


@pytest.mark.parametrize(
    ("least_rate", "most_gap_ms", "met"), [(1e-3, 1e9, True), (1e9, 1e9, False), (1e-3, 0, False)]
)
def test_the_mixed_load_has_two_targets(published, monkeypatch, least_rate, most_gap_ms, met):
    for name, value in {"REQUESTS": 3, "PROMPT_LENGTHS": range(5, 9), "NEW_TOKENS": 2}.items():
        monkeypatch.setattr(many_rows, name, value)
    monkeypatch.setitem(many_rows.LEAST_TOKENS_A_SECOND, TINY_EXPERTS, least_rate)
    monkeypatch.setitem(many_rows.MOST_GAP_P99_MS, TINY_EXPERTS, most_gap_ms)
    (row,), (line,) = published(many_rows.MIXED_LOAD, TINY_EXPERTS)
    assert (row["requests"], row["met"]) == (3, met)
    assert line.startswith(f"| tiny, 0.5 GiB of cache | {row['tokens_per_second']:,.0f} |")


def test_each_prompt_is_held_to_its_own_target(published, monkeypatch):
    monkeypatch.setitem(many_rows.MOST_FIRST_TOKEN_MS, TINY_DENSE, {3: 1e9, 20: 1e-9, 140: None})
    rows, lines = published(many_rows.PREFILL, TINY_DENSE)
    assert [row.get("met") for row in rows] == [True, False, None]
    assert lines[2] == f"| tiny | 140 | {rows[2]['ms']:,.1f} |  |"


def test_a_batch_is_published_with_its_experts(published, monkeypatch):
    monkeypatch.setitem(many_rows.MOST_TIMES_FLOOR, TINY_EXPERTS, {3: 1e9})
    monkeypatch.setattr(Rig.time, "__defaults__", (4, 3, 1))
    (row,), (line,) = published(many_rows.BATCHES, TINY_EXPERTS)
    assert row["met"] and 2 < row["distinct_experts"] <= 6
    assert line.startswith("| tiny | 3 |") and line.endswith(f" {row['distinct_experts']:.1f} |")


@pytest.mark.parametrize(("of", "limit", "met"), [("ms", 1e9, True), ("plain_ms", 1e-9, False)])
def test_a_round_is_held_to_its_own_limit(results, pages, monkeypatch, of, limit, met):
    monkeypatch.setattr("mpkspec.tools.bench.timing._cpu_bytes_a_second", lambda: 1e9)
    monkeypatch.setattr("mpkspec.tools.bench.rounds.RUNS", 1)
    monkeypatch.setattr(speculation, "NEW_TOKENS", 6)
    subject = replace(TINY_DENSE, draft="ngram")
    monkeypatch.setitem(speculation.CASES, subject, speculation.Case(8, limit, of))
    with closing(Rig(results.folder, "cpu")) as rig:
        (row,) = speculation.ROUNDS.measure(rig, subject)
    results.save(speculation.ROUNDS, speculation.DFLASH, entry([row], False, 1.0, CARD))
    docs.write_docs(results, pages)
    line = f"draft=ngram | 15 | 8 | {row['ms']:.3f} |"
    assert row["met"] == met and line in (pages / "speculation.md").read_text("utf-8")
    assert row["drafting_share"] == 1


@pytest.mark.parametrize("subject", [TINY_DENSE, TINY_EXPERTS])
def test_the_curve_holds_each_step_to_its_larger_bound(published, monkeypatch, subject):
    monkeypatch.setattr(curve, "ROWS", [1, 2, 32, 33, 129])
    monkeypatch.setattr(cublas, "CYCLED_BYTES", 10_000)
    monkeypatch.setattr(cublas, "flops_a_second", lambda device: 4e9)
    rows, lines = published(curve.CURVE, subject)
    assert [row["bucket"] for row in rows] == ["decode", "rows32", "rows32", "rows128", "rows2048"]
    assert (rows[0]["bound_by"], rows[-1]["bound_by"], len(lines)) == ("bytes", "FLOPs", 5)
    assert [row["rows"] for row in rows if "met" in row] == [2, 33]
    assert rows[3]["rise"] == pytest.approx(rows[3]["ratio"] / rows[2]["ratio"] - 1)
    assert all(row["cublas_ms"] > 0 for row in rows)


def test_the_curve_has_both_sides_of_each_buckets_edge():
    *edges, most = sorted({bucket.rows for bucket in TINY_DENSE.lowered().buckets(H100.sms)})
    assert {*edges, *(edge + 1 for edge in edges)} <= set(curve.ROWS) and curve.ROWS[-1] == most


def test_cublas_gets_every_matmul_of_a_step():
    attention = {(1, 10, 64 + 2 * 32, 32): 2, (1, 10, 32, 64): 2, (1, 1, 50, 32): 1}
    dense, routed = (subject.lowered().undivided for subject in (TINY_DENSE, TINY_EXPERTS))
    mlp = {(1, 10, 2 * 24, 32): 2, (1, 10, 32, 24): 2}
    assert curve.matmul_shapes(dense, 10, None) == attention | mlp
    experts = {(1, 10, 12, 32): 2, (5, 4, 2 * 8, 32): 2, (5, 4, 32, 8): 2}
    assert curve.matmul_shapes(routed, 10, {"first": 4, "second": 6}) == attention | experts
    in_a_layer = 128 * 32 + 32 * 64 + 12 * 32 + 2 * 3 * 8 * 32
    assert curve.step_flops(routed, 10) == 2 * (2 * 10 * in_a_layer + 4 * 64 * 55)


def test_the_rate_of_flops_is_that_of_one_large_matmul(monkeypatch):
    monkeypatch.setattr(cublas, "LARGE_SIDE", 10)
    monkeypatch.setattr(cublas, "_median_ms", lambda work, device: 4)  # for four of them
    assert cublas.flops_a_second("cpu") == pytest.approx(2e3 / 1e-3)


def test_scaling_takes_the_counts_that_divide_the_model():
    small = load_profile("h100").model_copy(update={"memory_bytes": 10**8})
    rows = list(scaling.predict(Subject("qwen3-0.6b", (("num_hidden_layers", 2),)), small))
    assert [(row["ranks"], row["fits"]) for row in rows] == [(n, n > 2) for n in (1, 2, 4, 8)]
    assert rows[0]["simulated_ms"] > rows[1]["simulated_ms"] > rows[1]["floor_ms"]
    assert rows[0]["communication_ms"] == 0 < rows[1]["communication_ms"]


def test_the_chart_draws_times_and_floors_to_one_scale(results, pages):
    save(results, "speed", SPEED)
    save(results, "baseline", {"ms": 3.0})
    save(results, "torch-compile", {"ms": 4.0})
    docs.write_docs(results, pages)
    chart = ElementTree.parse(pages / docs.CHART).getroot()
    bars, floors = chart.findall(f"{SVG}rect")[3:], chart.findall(f"{SVG}path")[1:]
    px_a_ms = float(bars[0].get("width")) / 2
    assert [float(bar.get("width")) / px_a_ms for bar in bars] == [2, 3, 4] * 3 + [2, 3] * 2
    floor_px = {float(floor.get("d")[1:].split()[0]) - float(bars[0].get("x")) for floor in floors}
    assert len(floors) == 5 and list(floor_px) == [pytest.approx(1.6 * px_a_ms, abs=0.1)]
    assert {"qwen3-8b-fp8", "torch.compile", "4.00", "1.60"} <= {node.text for node in chart}


def test_vllm_s_figures_stand_beside_ours_as_times(results, pages):
    case = {"ms": 3.3, "floor_ms": 3.0, "ratio": 1.1, "target": None, "distinct_experts": None}
    load = {"tokens_per_second": 2441, "target": 1, "cache_gb": None}
    save(results, "speed", SPEED | case | {"rows": 1})
    save(results, "batches", case | {"rows": 8})
    save(results, "prefill", *(case | {"prompt_tokens": n, "ms": 9.8} for n in (192, 32_768)))
    save(results, "mixed-load", load | {"token_gap_p50_ms": 1, "token_gap_p99_ms": 2})
    docs.write_docs(results, pages)
    text = (pages / "performance.md").read_text("utf-8")
    assert "| qwen3-8b | Batch 1, ms a step | 6.60 | -50% |" in text
    assert "| qwen3-8b | The mixed load, s | 6.71 | +100% |" in text  # at half of its rate
    bars = ElementTree.parse(pages / docs.VLLM_CHART).getroot().findall(f"{SVG}rect")[2:]
    widths = [float(bar.get("width")) for bar in bars]
    ratios = [ours / theirs for ours, theirs in zip(widths[::2], widths[1::2], strict=True)]
    assert ratios == pytest.approx([0.5, 3.3 / 6.95, 0.5, 2], abs=0.01)
    assert not (pages / docs.CHART).exists()  # which would have lost its rivals


def test_a_failure_keeps_its_rows_and_stops_nothing_else(results, capsys):
    def measure(rig, subject):
        yield {"ms": 1.0}
        if subject == LLAMA:
            raise ZeroDivisionError
        yield {"ms": 2.0}

    table = Table("made-up", (LLAMA, QWEN), measure, needs_gpu=False)
    problems = run.measure_all([(table, LLAMA), (table, QWEN)], results)
    assert problems == ["made-up: llama-3.2-1b failed"]
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert run.measure_all([(table, QWEN)], results) == []  # which keeps the other's entry
    assert [row["ms"] for row in results.rows(table)] == [1.0, 1.0, 2.0]


def test_no_job_is_chosen_twice():
    jobs = choose([*PARTS, *TABLES])
    assert len(jobs) == len(set(jobs)) == sum(len(table.subjects) for table in TABLES.values())


def test_tables_share_each_load_and_torch_compiles_last():
    jobs = run.in_running_order(choose(["techniques", "decode"], ["tune-30b", "worth:qwen3-8b"]))
    own = [(at, table.name) for at, (table, subject) in enumerate(jobs) if subject == QWEN]
    places, names = zip(*own, strict=True)
    assert names == ("speed", "long-answer", "baseline", "tune", "transformers", "torch-compile")
    assert places[3] - places[0] == 3 and places[-1] == len(jobs) - 1


@pytest.mark.parametrize(("name", "hint"), [("sped", "`speed`"), ("speed:qwen3-8", "`qwen3-8b`")])
def test_an_unknown_name_gets_a_suggestion(name, hint):
    with pytest.raises(InputError, match=f"did you mean {hint}"):
        choose([name])


def test_a_model_from_a_worker_has_the_very_formats_that_loading_looks_for():
    subject = Subject("smollm2-135m", (("num_hidden_layers", 1),), quantize="lossless")
    _, pickled = ahead.lower_and_pickle(
        subject.model, [(lambda s, _: s.lowered() and (), subject)], H100
    )
    ahead.keep(subject.model, pickled)
    formats = {id(pack.format) for pack in subject.lowered().plan.weight_offsets}
    assert formats == {id(LOSSLESS), id(BF16)}


def test_no_published_shape_hides_a_shipped_spec():
    assert not [name for name in REAL if (shipped("specs") / f"{name}.yaml").exists()]


def test_a_model_from_a_worker_gives_the_kernels_of_one_lowered_in_place():
    subject = Subject("qwen3-30b-a3b", (("num_hidden_layers", 1),))
    _, pickled = ahead.lower_and_pickle(subject.model, [(kernels.for_request, subject)], H100)
    ahead.keep(subject.model, pickled)
    own = lower(subject.spec, dict(subject.overrides))
    for bucket in own.buckets(H100.sms):  # the worker made the programs of only some
        sent, made = (emit_source(each.program(bucket), H100) for each in (subject.lowered(), own))
        assert sent.listing.text == made.listing.text
