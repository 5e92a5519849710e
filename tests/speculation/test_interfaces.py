"""Speculation as a user meets it."""

import json

import pytest

import mpkspec
from mpkspec.api.drafter import with_draft
from mpkspec.api.model import load_lowered
from mpkspec.lower.pipeline import lower
from mpkspec.server.metrics import Metrics
from mpkspec.trace.file import load_trace
from mpkspec.trace.log import POSITION, Contents
from tests.server import scripted
from tests.speculation.oracle import RIGHT, always_drafting, drafting_from

LOOPING = "--prompt-ids", "1,2,3", "--max-new-tokens", 60, "--logit-bias", "5=100"
_CPU = "--device", "cpu"


def test_run_counts_the_rounds(cli, tiny_spec):
    plain, drafted = (
        json.loads(cli("run", tiny_spec, *LOOPING, *_CPU, "--json", *flags)[1])
        for flags in ((), ("--draft", "ngram"))
    )
    assert plain["token_ids"] == drafted["token_ids"]
    assert drafted["rounds"] < plain["rounds"] == 59
    assert "tokens a round" in cli("run", tiny_spec, *LOOPING, *_CPU, "--draft", "ngram")[2]


@pytest.mark.parametrize(
    ("options", "tokens"), [({}, 3), ({"draft_tokens": 5}, 5), ({"draft": "none"}, None)]
)
def test_a_specs_section_and_what_overrides_it(tiny_spec, options, tokens):
    tiny_spec.write_text(tiny_spec.read_text() + "draft: {model: ngram, tokens: 3}\n")
    with mpkspec.load(tiny_spec, device="cpu", **options) as model:
        drafter = model._lowered.drafter
    assert (drafter and drafter.tokens) == tokens


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("run --draft-tokens 3", "needs a drafter"),
        ("run --draft ngram --draft-tokens 32", "31"),
        ("run --draft ngrma", "did you mean `ngram`"),
        ("bench --accept 2", "needs a drafter"),
        ("bench --draft ngram --draft-tokens 3 --accept 5", "at most 4 tokens"),
        ("bench --draft ngram --accept 2 --requests 4", "--requests"),
        ("bench --draft ngram --baseline", "--draft none"),
    ],
)
def test_refusals(cli, tiny_spec, flags, message):
    command, *rest = flags.split()
    status, _, error = cli(command, tiny_spec, *_CPU, *rest)
    assert status == 2 and message in error


@pytest.mark.parametrize("batch", [1, 2])
def test_bench_forces_the_accepted_length(cli, tiny_spec, monkeypatch, batch):
    monkeypatch.setattr("mpkspec.tools.bench.timing._cpu_bytes_a_second", lambda: 1e10)
    monkeypatch.setattr("mpkspec.tools.bench.rounds.RUNS", 1)
    flags = "--draft", "ngram", "--draft-tokens", 7, "--accept", 4, "--batch", batch
    result = json.loads(
        cli("bench", tiny_spec, *_CPU, *flags, "--prompt-tokens", 4, "--new-tokens", 12, "--json")[
            1
        ]
    )
    assert result["forced_tokens"] == 4 and result["accepted_length"] == 4
    speed = batch * result["accepted_length"] * 1e3 / result["ms_per_round"]
    assert result["tokens_per_second"] == pytest.approx(speed)


def test_the_floor_has_no_drafting_pass_that_did_not_run(cli, tiny_spec, monkeypatch):
    monkeypatch.setattr("mpkspec.engine.speculation._LEAST_GAIN", 100)  # so that no round pays
    monkeypatch.setattr("mpkspec.tools.bench.timing._cpu_bytes_a_second", lambda: 1e10)
    monkeypatch.setattr("mpkspec.tools.bench.rounds.RUNS", 1)
    flags = "bench", tiny_spec, *_CPU, "--prompt-tokens", 4, "--new-tokens", 3, "--json"
    plain = json.loads(cli(*flags)[1])
    idle, forced = (
        json.loads(cli(*flags, "--draft", tiny_spec, "--draft-tokens", 2, *more)[1])
        for more in ((), ("--accept", 2))
    )
    assert (idle["drafting_share"], forced["drafting_share"]) == (0, 1)
    assert 1 < idle["floor_ms"] / plain["floor_ms"] < 2  # the model, and the drafter's cache
    assert forced["floor_ms"] - idle["floor_ms"] == pytest.approx(2 * plain["floor_ms"], rel=0.02)


def test_a_trace_shows_drafting_and_verifying_in_one_step(cli, tiny_spec, tmp_path):
    path = tmp_path / "run.mpktrace"
    with mpkspec.load(tiny_spec, device="cpu", draft="ngram", draft_tokens=7) as model:
        always_drafting(model._engine).backend.force_tokens(3)
        model.generate([1, 2, 3], 50, ignore_eos=True, trace=path)
    (rounds,) = (own for own in load_trace(path).timelines if own.kind.name == "round32")
    names = [op.name for op in rounds.manifest.ops]
    assert names[0] == "draft_tokens" and names[-3:] == ["sample", "accept", "advance"]
    assert set(rounds.contents) == {Contents(0, 0, 1)}
    positions = rounds.log.chunks[:6, POSITION]
    assert (positions[1:] - positions[:-1]).tolist() == [3] * 5
    status, text, _ = cli("report", path, "--kind", "round32")
    assert status == 0 and "round32" in text


@pytest.fixture
def saying(tmp_path):
    """Gives a model with a tokenizer that says a text, for which every draft is right."""
    lowered = lower(scripted.write_model(tmp_path))

    def generate(text, draft, **options):
        own = with_draft(lowered, draft)
        with load_lowered(own, "random", "cpu", tokenizer=str(tmp_path)) as model:
            engine, reply = model._engine, model.tokenizer.encode(text, add_special_tokens=False)

            def answer(sequence):
                return [*sequence.request.prompt, *reply, *[0] * 20]

            def choose(number, output, logits, drafts):
                return answer(engine.scheduler.residents.running[0])[output["position"]]

            engine.backend.state.sampler.choose = choose  # which any option calls for
            with drafting_from(always_drafting(engine) if draft else engine, answer, RIGHT):
                messages = [{"role": "user", "content": "Hi"}]
                result = model.generate(messages, presence_penalty=0.1, **options)
            return result, Metrics(engine.scheduler)

    return generate


def test_reasoning_and_a_call_end_within_a_run_of_drafts(saying):
    call = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    tools = [{"type": "function", "function": {"name": "f"}}]
    (plain, _), (drafted, metrics) = (
        saying(f"<think>so</think>Hello{call}{scripted.END}", draft, tools=tools)
        for draft in (None, "ngram")
    )
    for result in plain, drafted:
        assert (result.reasoning, result.content) == ("so", "Hello")
        assert [own.arguments for own in result.tool_calls] == ['{"a": 1}']
    assert drafted.finish_reason == "tool_calls" and drafted.accepted_length > 4
    assert metrics.sample("accepted_length") > 10
    assert (
        30 < metrics.sample("accepted_draft_tokens_total") < metrics.sample("drafted_tokens_total")
    )


def test_a_stop_string_cuts_a_run_of_drafts(saying):
    result, _ = saying("abcdefg Hello world and so on", "ngram", stop="lo w")
    assert (result.text, result.finish_reason) == ("abcdefg Hel", "stop") and result.rounds < 5
