"""The server's benchmark, with a tiny model and short runs on the CPU."""

import shutil
from contextlib import closing

import pytest

from benchmarks import docs, many_rows, run, serving
from benchmarks.results import Results
from benchmarks.rig import Rig
from benchmarks.subject import QWEN, Subject
from mpkspec.tools.bench import requests as bench_requests
from mpkspec.tools.bench import timing as bench
from tests.test_benchmarks import CARD, DOCS, TINY


@pytest.mark.hub
def test_it_measures_each_case_and_writes_its_table(smollm2, monkeypatch, tmp_path):
    monkeypatch.setenv("MPKSPEC_TEST_TOKENIZER", smollm2)
    for module, values in {
        serving: {"CACHED_TOKENS": 128, "PROMPT_TOKENS": 8, "NEW_TOKENS": 20},
        many_rows: {"REQUESTS": 3, "PROMPT_LENGTHS": range(65, 70), "NEW_TOKENS": 2},
        bench: {"RUNS": 2, "_cpu_bytes_a_second": lambda: 1e10},
        bench_requests: {"RUNS": 2},
    }.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    sizes = TINY | {"vocab_size": 50_000, "intermediate_size": 24, "max_position_embeddings": 256}
    with closing(Rig(tmp_path, "cpu")) as rig:
        rows = list(serving.measure(rig, Subject("qwen3-8b", tuple(sizes.items()))))
    assert ["met" in row for row in rows] == [True, True, True, True, False]
    assert all(len(row["runs_ms"]) == 2 and row["ms"] > 0 for row in rows)
    results, named = Results(tmp_path), [{"spec": "tiny"} | row for row in rows]
    results.save(serving.SERVING, QWEN, run.entry(named, False, 1.0, CARD))
    for page in docs.PAGES:
        shutil.copy(DOCS / page, tmp_path)
    docs.write_docs(results, tmp_path)
    assert (tmp_path / "serving.md").read_text("utf-8").count("| tiny |") == len(rows)
