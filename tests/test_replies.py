"""Messages, tools, schemas and log-probabilities, in Python and on the command line."""

import io
import json
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

import mpkspec
from mpkspec import ContextFullError, InputError, RunError
from mpkspec.text.reply.format import ReplyFormat
from tests import reference
from tests.engine.watch import commands_of
from tests.shapes import some_tokens

END = 300
TEMPLATE = (
    "{# <think></think><tool_call> #}"
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}({{ c.function.arguments.x }}){% endfor %};{% endfor %}"
    "a:{{ '<think>' if enable_thinking }}"
)
THOUGHT = "<think>\na.b\n</think>\n\nok"
HELLO = [{"role": "user", "content": "hi"}]
NUMBER = {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "required": ["x"]}
NUMBER["additionalProperties"] = False
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": NUMBER}}]


def call(x):
    return f'<tool_call>\n{{"name": "f", "arguments": {{"x": {x}}}}}\n</tool_call>'


@pytest.fixture(scope="module")
def folder(saved, tmp_path_factory):
    """A checkpoint with a token for each character."""
    folder = shutil.copytree(saved("tiny"), tmp_path_factory.mktemp("replies") / "model")
    vocabulary = {f"<0x{n:02X}>" if 128 <= n < 256 else chr(n): n for n in range(END)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": END}))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    with mpkspec.load(folder, device="cpu", max_context=300) as loaded:
        yield loaded


class Script:
    """A grammar that allows one text."""

    def __init__(self, text):
        self.tokens = [*text.encode(), END]

    def allowed(self):
        return np.packbits(np.arange(320) == self.tokens[0], bitorder="little").view(np.uint32)

    def accept(self, token):
        self.tokens.pop(0)


@pytest.fixture
def will_say(monkeypatch):
    """Gives the model its next replies."""
    replies = []
    monkeypatch.setattr(ReplyFormat, "grammar", lambda _: Script(replies.pop(0)))
    return lambda *texts: replies.extend(texts)


def test_messages_are_the_prompt_that_the_tokenizer_renders(model):
    parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    ids = model.tokenizer.encode(model.tokenizer.render(HELLO), add_special_tokens=False)
    assert model.tokenizer.decode([*ids, END]) == "u:hi;a:"
    assert model.tokenizer.render(HELLO, TOOLS, {"enable_thinking": True}) == "f;u:hi;a:<think>"
    results = [model.generate(HELLO, 4), *model.generate([parts, ids], 4, batch=1)]
    results.append(model.generate("hi", 4, chat=True))
    assert len({(result.prompt_tokens, *result.token_ids) for result in results}) == 1
    assert b"".join(map(model.tokenizer.token_bytes, model.tokenizer.encode("🦊"))) == "🦊".encode()


def test_reasoning_and_calls_come_apart_and_the_deltas_agree(model, will_say):
    said = f"<think>a.b</think>ok{call(1)}\n{call(2)}"
    will_say(said, said)
    stream = model.stream(HELLO, 200, tools=TOOLS, stop=["k!", "\n!"])
    deltas, pieces = list(stream.deltas()), []
    result, whole = (
        stream.generation,
        model.generate(HELLO, 200, tools=TOOLS, on_text=pieces.append),
    )
    for own in (result, whole):
        assert (own.reasoning, own.content, own.finish_reason) == ("a.b", "ok", "tool_calls")
        assert [(c.name, c.arguments) for c in own.tool_calls] == [
            ("f", '{"x": 1}'),
            ("f", '{"x": 2}'),
        ]
    assert "".join(pieces) == said and "".join(delta.reasoning for delta in deltas) == "a.b"
    named = [(c.index, c.id) for delta in deltas for c in delta.tool_calls if c.name]
    assert named == list(enumerate(c.id for c in result.tool_calls)) and named[0][1] != named[1][1]
    assert [delta.finish_reason for delta in deltas[-2:]] == [None, "tool_calls"]


def test_one_call_is_all_that_is_given_if_only_one_is_allowed(model, will_say):
    will_say(f"{call(1)}\n{call(2)}")
    result = model.generate(HELLO, 200, tools=TOOLS, parallel_tool_calls=False)
    assert [c.arguments for c in result.tool_calls] == ['{"x": 1}']
    assert (result.finish_reason, result.content) == ("tool_calls", "")
    assert END not in result.token_ids


def test_markers_are_text_after_a_plain_prompt(model, will_say):
    will_say("<think>a</think>b", "a</think>b")
    assert model.generate("hi").text == "<think>a</think>b"
    result = model.generate(HELLO, template_variables={"enable_thinking": True})
    assert (result.text, result.reasoning, result.content) == ("a</think>b", "a", "b")


def test_the_text_of_a_chat_is_the_whole_reply(model, will_say):
    will_say(*[THOUGHT] * 5)
    pieces, conversation = [], model.chat()
    result = model.generate("hi", chat=True, on_text=pieces.append)
    assert result.text == "".join(pieces) == "".join(model.stream("hi", chat=True)) == THOUGHT
    assert result.message == {"role": "assistant", "content": "ok", "reasoning_content": "a.b"}
    assert [own.text for own in model.generate(["a", "b"], chat=True)] == [THOUGHT] * 2
    assert conversation.send("hi").text == THOUGHT
    assert conversation.messages == [*HELLO, {"role": "assistant", "content": THOUGHT}]


@pytest.mark.parametrize(
    ("stop", "reasoning", "content"),
    [(".b", "a", ""), ("</think>", "a.b", ""), ("ok", "a.b", ""), ("ok!", "a.b", "ok")],
)
def test_stop_strings_match_anywhere_in_a_reply(model, will_say, stop, reasoning, content):
    will_say(THOUGHT)
    result = model.generate("hi", chat=True, stop=stop)
    assert (result.text, result.finish_reason) == (THOUGHT.partition(stop)[0], "stop")
    assert (result.reasoning, result.content) == (reasoning, content)


def test_a_special_marker_does_not_overtake_held_text(folder, tmp_path, monkeypatch):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    described = json.loads(tokenizer.to_str().replace("<end>", "</think>"))
    shutil.copytree(folder, own := tmp_path / "model")
    (own / "tokenizer.json").write_text(json.dumps(described))
    (script := Script("ab")).tokens += b"c"
    monkeypatch.setattr(ReplyFormat, "grammar", lambda _: script)
    with mpkspec.load(own, device="cpu") as model:
        variables = {"enable_thinking": True}
        result = model.generate(HELLO, 4, ignore_eos=True, stop="bx", template_variables=variables)
    assert (result.text, result.reasoning, result.content) == ("abc", "ab", "c")


def test_a_conversation_takes_the_results_of_calls(model, will_say):
    will_say(call(1), "done")
    conversation = model.chat(tools=TOOLS)
    first = conversation.send("hi")
    answer = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "7"}
    second = conversation.send([answer])
    assert second.prompt_tokens == len("f;u:hi;a:(1);t:7;a:")
    assert conversation.messages == [*HELLO, first.message, answer, second.message]


def test_a_conversation_goes_on_after_a_call_that_was_cut_short(model, will_say):
    will_say(call(1), "done")
    conversation = model.chat(None, call(1).index("1"), tools=TOOLS)
    first = conversation.send("hi")
    assert (first.finish_reason, first.tool_calls[0].arguments) == ("length", '{"x": ')
    assert conversation.send("again").text == "done"


def test_a_prompt_of_a_list_whose_grammar_fails_fails_alone(model, monkeypatch):
    scripts, results = [Script("ab"), Script("cdef")], []
    scripts[0].tokens[1] = 319  # beyond the vocabulary
    monkeypatch.setattr(ReplyFormat, "grammar", lambda _: scripts.pop(0))
    with pytest.raises(RunError, match="prompt 1: the grammar allows none"):
        model.generate(["a", "b"], on_done=results.append)
    assert [(own.text, own.finish_reason) for own in results] == [("a", "error"), ("cdef", "stop")]


def test_each_prompt_of_a_list_has_a_grammar_of_its_own(model):
    options = {"temperature": 1, "seed": 0, "logit_bias": dict.fromkeys(b" \t\n\r<", -100)}
    results = model.generate(["a", HELLO, "b", "c"], schema=NUMBER, **options)
    assert all(json.loads(result.text)["x"] in (1, 2) for result in results)
    (forced,) = model.generate(
        HELLO, tools=TOOLS, tool_choice="f", logit_bias={116: 100}
    ).tool_calls
    assert json.loads(forced.arguments)["x"] in (1, 2)


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("hi", {"tools": TOOLS}, "`tools` needs a chat"),
        ([1], {"template_variables": {"a": 1}}, "`template_variables` needs a chat"),
        ([{"role": "user"}], {}, r"messages\[0\]\.content"),
        ([HELLO, [*HELLO, 5]], {}, r"prompt 2: `messages\[1\]`"),
        (HELLO, {"schema": {"type": "dog"}}, "`schema`"),
    ],
)
def test_what_is_refused(model, prompt, options, words):
    with pytest.raises(InputError, match=words):
        model.generate(prompt, **options)


def test_messages_that_fill_the_context_are_refused(model):
    for messages in ([{"role": "user", "content": "a" * 10**6}], HELLO * 60):
        with pytest.raises(ContextFullError, match="context of 300"):
            model.generate(messages)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def test_scores_and_logprobs_are_those_of_transformers(model, folder):
    tokens, theirs = some_tokens(300, END), reference.load(folder)
    expected = log_softmax(reference.logits(theirs, tokens))[np.arange(299), tokens[1:]]
    lengths = [70, 1, 2, 300, 9]
    scores = model.score([tokens[:length] for length in lengths], batch=3)
    for own, length in zip(scores, lengths, strict=True):
        np.testing.assert_allclose(own, expected[: length - 1], rtol=1e-4)
    result = model.generate(tokens[:9], 5, logprobs=2, temperature=3, logit_bias={END: -100})
    rows = log_softmax(reference.logits(theirs, tokens[:9] + result.token_ids))[8:-1]
    for row, token, own in zip(rows, result.token_ids, result.logprobs, strict=True):
        assert (own.token_id, own.logprob) == (token, pytest.approx(row[token], rel=1e-4))
        assert [other.token_id for other in own.top] == np.argsort(-row)[:2].tolist()
    assert model.generate([1], 1).logprobs is None and model.score([]) == []
    with pytest.raises(InputError, match="list of prompts"):
        model.score([1, 2])


def test_the_bias_and_the_penalties_reach_a_greedy_run(model):
    def tokens(**options):
        return model.generate([1], 12, logit_bias={65: 100, 66: 100}, **options).token_ids

    assert set(tokens()) <= {65, 66}
    assert tokens(repetition_penalty=100)[:2] in ([65, 66], [66, 65])
    assert abs(tokens(frequency_penalty=2).count(65) - 6) < abs(tokens().count(65) - 6)
    assert tokens(min_p=1, temperature=50) == tokens()


def test_the_prefix_cache_is_off_unless_asked_for_but_on_in_a_chat(model):
    prompt = some_tokens(140, END)
    assert [model.generate(prompt, 2).reused_tokens for _ in range(2)] == [0, 0]
    results = model.generate([prompt, prompt], 2, prefix_cache=True)
    assert [result.cached_tokens for result in results] == [0, 128]
    assert model.generate(prompt, 2).reused_tokens == 0
    assert [model.chat("x" * 70, 2).send(text).reused_tokens for text in "ab"] == [0, 64]
    without = model.chat("x" * 70, 2, prefix_cache=False)
    assert [without.send(text).reused_tokens for text in "ab"] == [0, 0]


def test_scoring_shares_steps(tiny):
    commands = commands_of(tiny._engine)
    tiny.score([[1, 2, 3]] * 5, batch=4)
    assert [len(command.orders) for command in commands] == [4, 1]


# ---- The command line


@pytest.fixture
def files(spec_file):
    given = {"tools": TOOLS, "messages": HELLO, "schema": NUMBER}
    return {name: spec_file(json.dumps(own), f"{name}.json") for name, own in given.items()}


@pytest.fixture
def run(cli, folder):
    return lambda *arguments: cli("run", folder, "--device", "cpu", *arguments)


def test_run_prints_reasoning_apart_and_then_the_calls(run, files, will_say):
    will_say(f"hmm</think>ok{call(2)}")
    status, output, errors = run(
        *("--messages", files["messages"], "--tools", files["tools"]),
        *("--template-var", "enable_thinking=true"),
    )
    assert (status, output) == (0, 'ok\nf({"x": 2})\n') and "hmm\n" in errors


def test_run_and_chat_print_the_whole_reply(cli, run, folder, will_say, monkeypatch):
    will_say(*[THOUGHT] * 3)
    assert run("--chat", "--prompt", "hi")[:2] == (0, f"{THOUGHT}\n")
    result = json.loads(run("--chat", "--prompt", "hi", "--json")[1])
    assert (result["text"], result["reasoning"], result["content"]) == (THOUGHT, "a.b", "ok")
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\n"))
    assert cli("chat", folder, "--device", "cpu")[:2] == (0, f"{THOUGHT}\n")


def test_run_gives_what_python_gives(run, model, files, spec_file):
    prompts = spec_file(f'{{"messages": {json.dumps(HELLO)}}}\n"a"', "prompts.jsonl")
    options = {"min_p": 0.1, "seed": 3, "presence_penalty": 1, "frequency_penalty": 0.5}
    options |= {"repetition_penalty": 1.5, "logprobs": 1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--logit-bias", "50=100", "--template-var", "enable_thinking=False"]
    output = run("--prompts", prompts, "--schema", files["schema"], "--json", *flags[:-2])[1]
    expected = model.generate([HELLO, "a"], schema=NUMBER, logit_bias={50: 100}, **options)
    for line, own in zip(map(json.loads, output.splitlines()), expected, strict=True):
        assert line["token_ids"] == own.token_ids and json.loads(line["text"]) == {"x": 2}
        assert line["logprobs"][0]["top"][0]["token_id"] == own.logprobs[0].top[0].token_id
    output = run("--messages", files["messages"], "--max-new-tokens", 1, "--json", *flags)[1]
    assert json.loads(output)["prompt_tokens"] == len("u:hi;a:")


def test_a_conversation_continues_no_message(model):
    with pytest.raises(InputError, match="not for a conversation"):
        model.chat(template_variables={"continue_final_message": True})


def test_run_takes_choices_a_regex_or_a_grammar(run, spec_file):
    grammar = spec_file('root ::= "a" "b"', "g.gbnf")
    for flags in ("--choice", "ab"), ("--regex", "ab{1}"), ("--grammar", grammar):
        assert run("--prompt", "hi", *flags)[:2] == (0, "ab\n")
    assert run("--prompt", "hi", "--choice=a", "--choice=aaa", "--min-tokens=3")[1] == "aaa\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--regex a --choice b", "cannot be given with"),
        ("--logprobs 1", "needs --json"),
        ("--logit-bias 5", "ID=BIAS"),
        ("--template-var x", "NAME=VALUE"),
        ("--schema {tools}", "JSON object"),
        ("--tools {schema}", "`tools` must be a list"),
        ("--messages {schema}", "expected a list"),
        ("--messages {messages} --prompt a", "only one"),
        ("--messages {messages} --trace {messages}", "is an input"),
    ],
)
def test_run_refuses(run, files, arguments, words):
    status, _, errors = run(*(word.format(**files) for word in arguments.split()))
    assert status == 2 and words in errors


def test_chat_takes_a_line_for_the_result_of_each_call(cli, folder, files, will_say, monkeypatch):
    will_say(f"{call(1)}\n{call(2)}", "done", "bye")
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\n7\n8\nok\n"))
    status, output, _ = cli("chat", folder, "--device", "cpu", "--tools", files["tools"], "--json")
    first, second, third = map(json.loads, output.splitlines())
    assert status == 0 and [own["name"] for own in first["tool_calls"]] == ["f", "f"]
    assert second["prompt_tokens"] == len("f;u:hi;a:(1)(2);t:7;t:8;a:")
    assert third["reused_tokens"] == second["prompt_tokens"] + len("done")
