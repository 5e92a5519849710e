"""`--tensor-parallel` and `--share-gpu`, through the commands and without a GPU."""

import io
import json

import pytest

from mpkspec.lower.pipeline import lower
from mpkspec.tools.bench import timing as bench
from mpkspec.tools.tune.save import choose_destination
from tests.test_cli import reported
from tests.test_parallel import DENSE, spec_of
from tests.test_tune import FOUND

TWO = ("--tensor-parallel", 2)
ON_CPU = ("--device", "cpu")


@pytest.fixture
def spec(tmp_path):
    return spec_of(tmp_path, DENSE, num_hidden_layers=1, layer_types=None)


@pytest.fixture
def printed(cli):
    def run(*arguments):
        status, output, errors = cli(*arguments, "--json")
        assert status == 0, errors
        return json.loads(output)

    return run


def test_run_gives_the_tokens_of_one_rank(printed, spec, tmp_path):
    run, trace = ("run", spec, *ON_CPU, "--max-new-tokens", 4), tmp_path / "two.mpktrace"
    two = printed(*run, *TWO, "--share-gpu", "--trace", trace)
    assert two["token_ids"] == printed(*run)["token_ids"]
    assert "all_reduce" in {row["op"] for row in printed("report", trace)["ops"]}


@pytest.mark.parametrize("command", ["run", "chat", "bench", "tune", "check", "emit", "verify"])
def test_each_command_refuses_ranks_that_cannot_share(cli, monkeypatch, spec, tmp_path, command):
    monkeypatch.setattr("sys.stdin", io.StringIO())
    given = (command, spec, *("-o", tmp_path / "emitted") * (command == "emit"))
    for ranks, cause in ((7, "7 ranks cannot share"), (9, "Invalid value")):
        status, _, errors = cli(*given, "--tensor-parallel", ranks)
        assert status == 2 and cause in errors


def test_check_says_how_the_model_is_divided(cli, printed, spec):
    one, two = printed("check", spec), printed("check", spec, *TWO)
    assert (one["ranks"], one["parallel"], two["ranks"]) == (1, None, 2)
    assert two["bytes_per_token"] == one["bytes_per_token"]
    assert two["device_bytes_per_cached_token"] * 2 == one["device_bytes_per_cached_token"]
    held = {row["weight"]: row["held"] for row in two["parallel"]["weights"]}
    assert held["model.layers.#.mlp.down_proj.weight"] == "in 2 pieces, by inputs"
    assert "Each of 2 ranks" in cli("check", spec, *TWO)[1]


def test_bench_keeps_the_floor_of_the_undivided_model(cli, printed, monkeypatch, spec):
    monkeypatch.setattr(bench, "_cpu_bytes_a_second", lambda: 1e9)
    run = ("bench", spec, *ON_CPU, "--prompt-tokens", 2, "--new-tokens", 2)
    one, two = printed(*run), printed(*run, *TWO, "--share-gpu")
    assert (two["ranks"], two["gpus"], two["floor_ms"]) == (2, 1, one["floor_ms"])
    assert "on the CPU, 2 ranks, 2 + 2 tokens" in cli(*run, *TWO)[1]


def test_the_baseline_is_refused_with_ranks(cli, spec):
    status, _, errors = cli("bench", spec, "--baseline", *TWO)
    assert status == 2 and "the baseline runs on one GPU" in errors


def test_tune_notes_the_ranks(printed, spec):
    assert printed("tune", spec, *ON_CPU, "--sms", 2, *TWO, "--share-gpu")["ranks"] == 2
    assert "2 ranks" in " ".join(spec.read_text().replace("#", "").split())


def test_a_tuned_copy_has_the_ranks_that_were_tuned(spec, tmp_path):
    for ranks in (2, 1):  # each extends the one before
        copy = tmp_path / f"{ranks}.yaml"
        choose_destination(str(spec), lower(spec, (), ranks).spec, copy).save(FOUND)
        assert lower(copy).spec.ranks == ranks
        spec = copy


def test_emit_writes_a_ranks_graph(cli, monkeypatch, spec, tmp_path):
    monkeypatch.setattr("mpkspec.emit.nvrtc.compile_cubin", reported)
    assert cli("emit", spec, "-o", tmp_path, *TWO)[0] == 0
    whole, own = ((tmp_path / name).read_text() for name in ("values.txt", "rank_values.txt"))
    assert "out_put" in own and "out_put" not in whole


def test_verify_passes_with_ranks(printed, spec):
    assert printed("verify", spec, "--prompt-tokens", 9, *TWO)["passed"]
