"""Drafters with weights. A wrong one would still give the right text, so their logits are gated."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import mpkspec
from mpkspec.api.drafter import with_draft
from mpkspec.engine.request import Request
from mpkspec.errors import InputError
from mpkspec.ir.cost import floor_bytes
from mpkspec.ir.gpu import H100
from mpkspec.ir.sampling import Sampling
from mpkspec.lower.pipeline import lower, with_format_overrides
from mpkspec.schema.diagnostics import SpecError
from mpkspec.trace.file import load_trace
from tests import fp8, reference
from tests.buckets import program_of
from tests.engine.scripts import assert_nothing_leaks, run_alone
from tests.engine.watch import request_of
from tests.shapes import AWKWARD, some_tokens, write_spec
from tests.speculation.last_round import buffers_kept, last_rounds
from tests.speculation.oracle import always_drafting
from tests.speculation.references import PAIRS
from tests.speculation.test_rounds import assert_as_plain, plain_runs


@pytest.mark.parametrize("name", PAIRS)
def test_a_drafters_logits_are_those_of_transformers(tmp_path, name):
    pair, how = PAIRS[name](tmp_path), Sampling(4.0, seed=1)  # so hot that many drafts agree
    sms = 24 if name == "dspark" else 1  # with which each row of one sequence attends by itself
    with (
        buffers_kept(),
        mpkspec.load(pair.target, device="cpu", draft=pair.draft, sms=sms) as model,
    ):
        prompts = [[5], some_tokens(59, 301)]
        rounds = [*last_rounds(model, prompts, how, 2), *last_rounds(model, prompts[1:], how, 1)]
        totals = model._engine.scheduler.speculation.totals
    assert 0 < totals.accepted < totals.drafted
    for tokens, drafts, logits in rounds:
        assert reference.error(logits, pair.logits(tokens, drafts, torch.float32)) < 1e-4
        assert drafts == [how.draw(own, at) for at, own in enumerate(logits, len(tokens))]


def test_a_quantised_drafter_keeps_what_its_checkpoint_left_in_bfloat16(tmp_path):
    pair = PAIRS["dflash"](tmp_path)
    coded, _ = fp8.convert(pair.draft, tmp_path, torch.float32, spared=["fc", "layers.1.mlp"])
    config = json.loads((coded / "config.json").read_text())
    config["quantization_config"]["modules_to_not_convert"] = []
    (coded / "config.json").write_text(json.dumps(config))
    with mpkspec.load(pair.target, device="cpu", draft=coded) as model:
        tensors = model._lowered.drafter.model.graph.tensors
        always_drafting(model._engine)
        model.generate([1, 2], 3)
    assert tensors["layers.0.mlp.up_proj.weight"].is_quantised
    assert not tensors["layers.1.mlp.up_proj.weight"].is_quantised


def test_the_warnings_about_a_useless_drafter(tmp_path, tiny_spec, caplog, monkeypatch):
    monkeypatch.setattr("mpkspec.engine.speculation._LEAST_GAIN", 100)  # so that no round pays
    reference.initialise("llama", AWKWARD["tiny"][1]).save_pretrained(tmp_path / "target")
    mpkspec.load(tmp_path / "target", device="cpu", draft=tiny_spec).close()
    assert "names no `checkpoint`, so its weights are random; the answer stays" in caplog.text
    assert "it still slows every step" in caplog.text and "token ids" not in caplog.text


def run_beside_plain(model, plain, requests):
    engine = always_drafting(model._engine)
    engine.finish(sequences := engine.submit(requests))
    assert_nothing_leaks(engine)
    assert_as_plain(sequences, plain_runs(plain._engine))
    return engine.scheduler.speculation.totals


@pytest.mark.parametrize("name", ["windowed", "experts", "hybrid"])
def test_a_model_that_drafts_for_itself_is_always_right(open_model, tmp_path, name):
    plain = open_model(name)
    model = open_model(name, draft=tmp_path / "model.yaml", draft_tokens=2)
    requests = [request_of(3, 7, logprobs=0), Request(np.arange(58), 10)]
    totals = run_beside_plain(model, plain, requests)
    assert totals.accepted == totals.drafted > 7


def test_a_drafters_cache_comes_from_the_prefix_cache_too(open_model, tmp_path):
    plain = open_model("dense")
    model = open_model("dense", draft=tmp_path / "model.yaml", draft_tokens=3)
    first = run_alone(plain._engine, request_of(60, 9))
    run_beside_plain(model, plain, [replace(first.request, shares_prefix=True)])
    engine = model._engine
    engine.finish(later := engine.submit([Request(np.array(first.tokens), 9, shares_prefix=True)]))
    totals = engine.scheduler.speculation.totals
    assert later[0].reused_tokens == 64 and totals.accepted == totals.drafted


def test_another_family_drafts_past_its_last_position(open_model, tmp_path):
    (folder := tmp_path / "draft").mkdir()
    plain = open_model("dense")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    draft = write_spec(folder, "gpt2", sizes | {"vocab_size": 331, "max_position_embeddings": 16})
    model = open_model("dense", draft=draft)
    totals = run_beside_plain(model, plain, [Request(np.arange(30), 6)])
    assert totals.accepted == 0 < totals.drafted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("vocab_size: 151000, mask_token_id: 5", "has 151,000 tokens, and the model's 151,936"),
        ("hidden_size: 2560", "reads `x` with 2,560 columns, and the model's .* has 4,096"),
        ("num_target_layers: 28", "made for 28 layers, and the model has 36"),
        ("target_layer_ids: [1, 36]", "reads layer 36, and the model has 36"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(spec_file, qwen3_8b, change, message):
    draft = spec_file(f"extends: qwen3-8b-dflash\nparams: {{{change}}}\n")
    with pytest.raises(InputError, match=message):
        with_draft(qwen3_8b, draft)


@pytest.fixture(scope="module")
def qwen3_8b():
    return lower("qwen3-8b")


def test_other_refusals(spec_file, tiny_spec, qwen3_8b):
    with pytest.raises(InputError, match="is a drafter; give it as `--draft`"):
        lower("qwen3-8b-dflash")
    with pytest.raises(InputError, match="at most 15 tokens"):
        with_draft(qwen3_8b, "qwen3-8b-dflash", 16)
    with pytest.raises(InputError, match="no multi-token head"):
        with_draft(qwen3_8b, "mtp")
    with pytest.raises(InputError, match="only with `ngram`"):
        with_draft(lower(tiny_spec, ranks=2), tiny_spec)
    early = spec_file(
        "model:\n  - x: {op: embed, in: tokens, weight: target.embedding, rows: 301, size: 48}\n"
        "  - t: {op: target, name: h, size: 48}\n"
        "  - logits: {op: linear, in: x + t, weight: target.head, size: 301}\n"
    )
    with pytest.raises(SpecError, match="has yet to run on the rows that are drafted"):
        with_draft(lower(tiny_spec), early)
    with pytest.raises(SpecError, match="only a drafter has `target`"):
        lower(early)


def test_the_shipped_drafter_shares_the_head_and_is_quantised_with_the_model(qwen3_8b):
    drafted = with_draft(qwen3_8b, "qwen3-8b-dflash")
    own_bytes = 2 * drafted.drafter.model.graph.parameters
    assert own_bytes == 2 * 1_048_626_432  # as z-lab/Qwen3-8B-DFlash-b16's config implies
    head_bytes, twice_bytes = 2 * 151_936 * 4096, 2 * 5 * 2 * 1024 * 4096  # k_proj and v_proj
    read = sum(floor_bytes(own, 0) for own in drafted.draft_passes())
    assert read == pytest.approx(own_bytes + head_bytes + twice_bytes, rel=1e-4)
    added = drafted.whole.weight_bytes - qwen3_8b.whole.weight_bytes
    assert added == pytest.approx(own_bytes, rel=1e-3)
    in_int4 = with_draft(lower("qwen3-8b", with_format_overrides(None, "int4")), "qwen3-8b-dflash")
    assert in_int4.drafter.model.graph.tensors["fc.weight"].format.name == "int4"
    assert program_of(in_int4, "round32", H100.sms).plan.ops[0].name.startswith("draft_")


def test_a_spec_names_its_drafter_and_a_trace_cites_both(cli, tiny_spec, spec_file, tmp_path):
    spec_file("extends: model.yaml\nparams: {num_hidden_layers: 1}\n", "small.yaml")
    spec = spec_file("extends: model.yaml\ndraft: {model: small.yaml, tokens: 2}\n")
    with mpkspec.load(spec, device="cpu") as model:
        always_drafting(model._engine)
        model.generate([1, 2], 6, trace=(path := tmp_path / "run.mpktrace"))
    trace = load_trace(path)
    assert any(source.name.endswith("small.yaml") for source in trace.manifest.sources)
    (rounds,) = (own for own in trace.timelines if own.kind.name == "round32")
    names = [op.name for op in rounds.manifest.ops]
    assert names.count("draft_tokens") == 2 and {"context_append", "accept"} <= set(names)
    assert cli("report", path, "--kind", "round32")[0] == 0
    assert json.loads(cli("check", spec, "--json")[1])["draft"]["passes"] == 2


@pytest.mark.parametrize(("name", "tokens"), [("Qwen3-8B-DFlash-b16", 15), ("Qwen3-8B-DSpark", 7)])
def test_published_configs_import(cli, tmp_path, qwen3_8b, name, tokens):
    if not (folder := os.environ.get("MPKSPEC_TEST_CONFIGS")):
        pytest.skip("MPKSPEC_TEST_CONFIGS names no folder")
    status, _, error = cli("import", Path(folder, f"{name}.json"), "-o", tmp_path / "draft.yaml")
    assert status == 0, error
    drafter = with_draft(qwen3_8b, tmp_path / "draft.yaml").drafter
    assert (drafter.tokens, drafter.model.spec.values["mask_token_id"]) == (tokens, 151_669)
    assert drafter.model.spec.values["target_layer_ids"] == [1, 9, 17, 25, 33]
