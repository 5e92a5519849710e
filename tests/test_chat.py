"""Conversations, in Python and in the terminal."""

import codecs
import io
import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, decoders, models

import mpkspec
from mpkspec import ContextFullError, InputError
from tests.engine.watch import commands_of

KEEPING = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"
REWRITING = KEEPING.replace("m.content", "'-' if m.role == 'assistant' else m.content")
SAMPLED = {"temperature": 2, "seed": 1}


@pytest.fixture
def talker(saved, tmp_path):
    """Makes a checkpoint with a character for each token, most of them control codes or Latin."""

    def make(template=KEEPING):
        folder = shutil.copytree(saved("tiny"), tmp_path / "talker")
        tokenizer = Tokenizer(models.BPE({chr(n): n for n in range(301)}, []))
        tokenizer.decoder = decoders.Fuse()
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
        (folder / "generation_config.json").unlink()
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": None}))
        return folder

    return make


@pytest.fixture
def model(talker):
    with mpkspec.load(talker(), device="cpu", max_context=64) as loaded:
        yield loaded


@pytest.fixture
def chat(cli, monkeypatch):
    def run(typed, *arguments):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
        return cli("chat", *arguments, "--device", "cpu")

    return run


def test_a_reused_cache_gives_the_tokens_of_a_fresh_run(model):
    conversation = model.chat("be", 8, **SAMPLED)
    first = conversation.send("hi")
    commands = commands_of(model._engine)
    second = conversation.send("more")
    assert (first.reused_tokens, second.reused_tokens) == (0, first.prompt_tokens + 7)
    rows = [order.rows * command.steps for command in commands for order in command.orders]
    assert sum(rows) == second.prompt_tokens - second.reused_tokens + 7
    fresh = model.generate(f"s:be;u:hi;a:{first.text};u:more;a:", 8, **SAMPLED)
    assert (fresh.token_ids, fresh.reused_tokens) == (second.token_ids, 0)
    contents = [message["content"] for message in conversation.messages]
    assert contents == ["be", "hi", first.text, "more", second.text]


def test_a_template_that_rewrites_history(talker):
    with mpkspec.load(talker(REWRITING), device="cpu") as model:
        conversation = model.chat(None, 8, **SAMPLED)
        conversation.send("hi")
        second = conversation.send("more")
        assert second.reused_tokens == len("u:hi;a:")
        assert second.token_ids == model.generate("u:hi;a:-;u:more;a:", 8, **SAMPLED).token_ids


def test_other_calls_between_turns_cost_nothing(model):
    alone, disturbed = (model.chat(None, 8, **SAMPLED) for _ in range(2))
    alone.send("hi")
    expected = alone.send("more")
    unread = disturbed.stream("hi")
    model.generate("u:other", 30)
    second = disturbed.send("more")
    assert (second.token_ids, second.reused_tokens) == (expected.token_ids, expected.reused_tokens)
    assert second.reused_tokens > len("u:hi;a:")
    assert "".join(unread) == alone.messages[1]["content"]


@pytest.mark.parametrize("pieces", [0, 3])
def test_an_interrupt_inside_a_step_keeps_what_was_said(model, pieces):
    conversation, said, order = model.chat(None, 8, **SAMPLED), [], model._engine.backend.order

    def interrupted(program):
        yield from range(len(program.tasks) // 2)
        if len(said) == pieces:
            raise KeyboardInterrupt
        yield from range(len(program.tasks) // 2, len(program.tasks))

    model._engine.backend.order = interrupted
    with pytest.raises(KeyboardInterrupt):
        conversation.send("hi", on_text=said.append)
    model._engine.backend.order = order
    history = f"u:hi;a:{''.join(said)};" if pieces else ""
    second = conversation.send("more")
    assert second.token_ids == model.generate(f"{history}u:more;a:", 8, **SAMPLED).token_ids


def test_a_full_context_leaves_the_history_and_a_way_on(model):
    conversation = model.chat("be", 30, **SAMPLED)
    conversation.send("one")
    second = conversation.send("two")
    assert second.prompt_tokens + len(second.token_ids) == 64
    with pytest.raises(ContextFullError, match=r"75 tokens.*context of 64"):
        conversation.send("three")
    conversation.forget_oldest()
    assert [message["content"] for message in conversation.messages] == ["be", "two", second.text]
    assert conversation.send("three").token_ids
    conversation.clear()
    assert conversation.messages == [{"role": "system", "content": "be"}]


def test_edits_to_the_history_apply_to_the_next_turn(model):
    conversation = model.chat("be", 4, **SAMPLED)
    conversation.messages.append({"role": "user", "content": "x"})
    conversation.messages += [{"role": "assistant", "content": "y"}]
    conversation.messages[0]["content"] = "do"
    first = conversation.send("hi")
    assert first.token_ids == model.generate("s:do;u:x;a:y;u:hi;a:", 4, **SAMPLED).token_ids
    conversation.forget_oldest()
    assert [message["content"] for message in conversation.messages] == ["do", "hi", first.text]
    conversation.messages = conversation.messages[1:2]
    assert conversation.send("z").prompt_tokens == len("u:hi;u:z;a:")


@pytest.mark.parametrize("entry", ["hi", {"role": "user"}, {"role": "a", "content": "", "b": {1}}])
def test_a_bad_edit_to_the_history_is_named(model, entry):
    (conversation := model.chat()).messages.append(entry)
    with pytest.raises(InputError, match=r"messages\[0\]"):
        conversation.send("hi")


def test_a_stop_string_may_be_a_special_token(talker):
    with mpkspec.load(folder := talker(), device="cpu") as model:
        free = model.generate("a", 8, **SAMPLED)
    special = free.text[3]
    assert free.text.index(special) == 3
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": special}))
    with mpkspec.load(folder, device="cpu") as model:
        for stop, kept in ((special, 3), (free.text[2:4], 2)):
            result = model.generate("a", 8, ignore_eos=True, stop=stop, **SAMPLED)
            assert (result.text, result.finish_reason) == (free.text[:kept], "stop")
            assert result.token_ids == free.token_ids[:4]
        unstopped = model.generate("a", 8, ignore_eos=True, **SAMPLED)
        assert unstopped.text == free.text.replace(special, "")


def test_a_byte_order_mark_is_no_part_of_the_input(chat, talker):
    options = talker(), "--temperature", 2, "--seed", 1, "--max-new-tokens", 9
    for typed in (b"hi\n", b"/exit\nhi\n"):
        plain, marked = chat(typed, *options), chat(codecs.BOM_UTF8 + typed, *options)
        assert marked[:2] == plain[:2] and marked[2].split()[:3] == plain[2].split()[:3]
    with_mark = chat(codecs.BOM_UTF8 + b"/help\n", *options)
    assert with_mark[1] == "" and "/forget drops" in with_mark[2]


def test_bad_messages(model):
    for message in ([1], "\ud800", "a" * 10**6):
        with pytest.raises(InputError, match="message"):
            model.chat().send(message)
    for arguments in ([7], ["a" * 64], ["a" * 10**6], [None, 0]):
        with pytest.raises(InputError):
            model.chat(*arguments)


def test_piped_messages_and_answers_that_cannot_steer_the_terminal(chat, talker):
    folder, options = talker(), ("--temperature", 2, "--seed", 1, "--max-new-tokens", 40)
    status, output, errors = chat(b"hi\r\n\nmore\n/exit\nunread", folder, *options)
    with mpkspec.load(folder, device="cpu") as model:
        conversation = model.chat(None, 40, **SAMPLED)
        exact = "".join(conversation.send(text).text + "\n" for text in ("hi", "more"))
    controls = {chr(n) for n in (*range(32), *range(127, 160))} - set("\n\t")
    assert controls & set(exact) and not controls & set(output)
    assert all(a == b or a in controls for a, b in zip(exact, output, strict=True))
    assert status == 0 and "(0 reused)" in errors and "(46 reused)" in errors


def test_refused_lines_do_not_end_the_chat(chat, talker):
    status, _, errors = chat(b"a\nb\n\xff\n/forget\nc\n", talker(), "--max-context", 12)
    assert status == 2 and errors.count("(0 reused)") == errors.count("(2 reused)") == 1
    for words in ("context of 12 is full", "not sent; /forget", "not valid Unicode", "left: 0"):
        assert words in errors


def test_a_checkpoint_without_a_template_is_refused_before_its_weights(chat, talker):
    (folder := talker(None)).joinpath("model.safetensors").unlink()
    status, _, errors = chat(b"hi", folder)
    assert status == 2 and "no chat template" in errors


@pytest.fixture
def terminal():
    """Starts a command on a terminal; gives it, a way to type, and a way to await some words."""
    ours, theirs = pty.openpty()
    started = []

    def read_until(words):
        seen = b""
        while words.encode() not in seen:
            assert select.select([ours], [], [], 30)[0], seen
            seen += os.read(ours, 1)
        assert b"Traceback" not in seen
        return seen.decode()

    def start(*arguments):
        process = subprocess.Popen(
            [sys.executable, "-m", "mpkspec", *map(str, arguments), "--device", "cpu"],
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
            env=os.environ | {"TERM": "dumb"},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        started.append(process)
        return process, lambda keys: os.write(ours, keys), read_until

    yield start
    for process in started:
        process.kill()
        process.wait()
    os.close(ours)
    os.close(theirs)


def test_ctrl_c_stops_an_answer_and_ctrl_d_leaves(terminal, tiny_spec):
    process, press, read_until = terminal("chat", tiny_spec)
    for message in ("hi", "more"):
        read_until("> ")
        press(f"{message}\n".encode())
        read_until(message)
        read_until(" ")
        process.send_signal(signal.SIGINT)
        read_until("keeps this much")
        assert ("(0 reused)" in read_until("on cpu")) == (message == "hi")
    read_until("> ")
    press(b"\x04")
    assert process.wait(30) == 0


def test_ctrl_c_ends_run_cleanly(terminal, tiny_spec):
    process, _, read_until = terminal("run", tiny_spec, "--max-new-tokens", 2000)
    read_until('time"')
    read_until(" ")
    process.send_signal(signal.SIGINT)
    assert read_until("interrupted").endswith("\ninterrupted") and process.wait(30) == 130


@pytest.mark.hub
def test_smollm2_remembers_the_first_turn(smollm2):
    import transformers

    with mpkspec.load("smollm2-135m", device="cpu") as model:
        conversation = model.chat("Answer briefly.", 16)
        first = conversation.send("What is the capital of France?")
        second = conversation.send("And of Italy?")
        tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
        theirs = tokenizer.apply_chat_template(
            conversation.messages[:-1], add_generation_prompt=True
        )["input_ids"]
        assert model.generate(theirs, 16).token_ids == second.token_ids
    assert "Paris" in first.text and "Rome" in second.text and second.prompt_tokens == len(theirs)
    assert second.reused_tokens == first.prompt_tokens + len(first.token_ids) - 1


def test_min_tokens_is_held_to_the_length_of_an_answer_and_not_of_a_completion(talker, chat):
    folder = talker()
    with mpkspec.load(folder, device="cpu", max_context=256) as model:
        assert len(model.chat(None, 131, min_tokens=130).send("hi").token_ids) == 131
        assert model.chat(min_tokens=130).messages == []
        with pytest.raises(InputError, match="is 9, but at most 8 tokens"):
            model.chat(None, 8, min_tokens=9)
    assert chat(b"", folder, "--max-context", 256, "--min-tokens", 130)[0] == 0
    long = "--max-context", 4096, "--max-new-tokens", 3000, "--min-tokens", 2500
    assert chat(b"", folder, *long)[0] == 0
