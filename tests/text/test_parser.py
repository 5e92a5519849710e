"""Scripted replies come apart into reasoning, content and tool calls."""

import json
import random
import re

import pytest

from tests.text.toy import (
    ANALYSIS,
    ARGUMENTS,
    CALLS,
    FIRST,
    GEMMA_CALLS,
    GLM_CALLS,
    HARMONY_CALL,
    KIMI_CALLS,
    ONE,
    PYTHON_CALL,
    QWEN_CALLS,
    TEXT,
    THOUGHT,
    TO_SELF,
    TOOLS,
    TWO,
    WHOLE,
    XML_CALLS,
    parts,
    tool,
    toy,
)

HM = "Hm, a < b."
LLAMA_CALL = CALLS["llama"][0]
OTHER_REPLIES = [
    ("qwen", f"{THOUGHT}    indented\n", (HM, "    indented\n", [])),
    ("qwen", " Use <think> or <tool_call>. ", ("", " Use <think> or <tool_call>. ", [])),
    ("qwen", f"Before.\n{QWEN_CALLS}\nAfter.", ("", "Before.\nAfter.", TWO)),
    ("qwen", f"Looking.\n\n{QWEN_CALLS}\n</s>", ("", "Looking.", TWO)),
    ("qwen", f"<think>{QWEN_CALLS}</think>No.", (QWEN_CALLS, "No.", [])),
    ("qwen", "<think>\nCut off </thi", ("Cut off </thi", "", [])),
    ("qwen", "<think>\n\n</think>\n\nA<pad>B", ("", "AB", [])),
    ("qwen", f'<tool_call>{{"name":"get","arguments":{ARGUMENTS} }}</tool_call>', ("", "", ONE)),
    ("qwen", f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "get"}}</tool_call>', ("", "", ONE)),
    ("qwen", '<tool_call>\n{"name": "new"}\n</tool_call>', ("", "", [("new", "{}")])),
    ("qwen", f"<tool_call>\n{FIRST}", ("", "", ONE)),
    ("glm", "Sure." + GLM_CALLS.replace("\n", ""), ("", "Sure.", TWO)),
    ("kimi", "Sure." + KIMI_CALLS.replace(":1<", ":104<"), ("", "Sure.", TWO)),
    ("kimi", KIMI_CALLS.replace("get_time", "a:b.c"), ("", "", [*ONE, ("a:b.c", "{}")])),
    ("muse", f"{TO_SELF} to=user<|message|>Set to=3<|eot|>", (HM, "Set to=3", [])),
    ("llama", f"<|python_tag|>{LLAMA_CALL}; {LLAMA_CALL}<|eot|>", ("", "", ONE + ONE)),
    ("llama", f"Write {LLAMA_CALL}", ("", f"Write {LLAMA_CALL}", [])),
    ("llama", '{"name": "Al", "parameters": {}}', ("", '{"name": "Al", "parameters": {}}', [])),
    ("gemma", f"Sure.{GEMMA_CALLS}<pad>", ("", "Sure.", TWO)),
    ("gemma", "<|channel>thought\n<channel|>Yes.", ("", "Yes.", [])),
    ("llama4_python", f"<|python_start|>[{PYTHON_CALL}]<|python_end|><|eot|>", ("", "", ONE)),
    ("llama4_python", "[see(1)] or [get()]", ("", "[see(1)] or [get()]", [])),
    ("llama4_json", f"<|python_start|>{LLAMA_CALL}<|python_end|>", ("", "", ONE)),
    ("lfm", CALLS["lfm"][0] + "Checking.", ("", "Checking.", TWO)),
    ("olmo", f"<function_calls>\n{PYTHON_CALL}\n</function_calls>", ("", "", ONE)),
    ("mistral_list", f'[TOOL_CALLS] [{FIRST[:-1]}, "id": "abcDEF123"}}]\nOK', ("", "OK", ONE)),
    ("mistral", f"Sure.[TOOL_CALLS]get[ARGS]{ARGUMENTS}</s>", ("", "Sure.", ONE)),
    ("harmony", f"{ANALYSIS}<|channel|>final<|message|>Go to it<|return|>", (HM, "Go to it", [])),
    (
        "harmony",
        f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{HARMONY_CALL}"
        "<|call|>",
        (HM, "Wait.", ONE),
    ),
    (
        "harmony",
        f"{ANALYSIS} to=functions.get<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>",
        (HM, "", ONE),
    ),
]
REPLIES = OTHER_REPLIES + [(s, text, (why, "", calls)) for s, (text, why, calls) in CALLS.items()]


@pytest.mark.parametrize(("syntax", "text", "expected"), REPLIES, ids=range(len(REPLIES)))
def test_replies(syntax, text, expected):
    assert toy(syntax).read(text) == expected


def read_pieces(reply, pieces):
    parser = reply.parser()
    return parts([delta for piece in pieces for delta in parser.push(piece)] + parser.finish())


@pytest.mark.parametrize("syntax", CALLS)
def test_cuts_change_nothing_even_in_damaged_replies(syntax):
    rng, texts = random.Random(syntax), [text for name, text, _ in REPLIES if name == syntax]
    replies = [toy(syntax).reply(prompt, tools=TOOLS) for prompt in ("?", "<think>")]
    for _ in range(150):
        words = re.findall(r"<[^<>]*>|\w+|.", "".join(rng.choices(texts, k=2)), re.DOTALL)
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(words))
            words[at : at + rng.randrange(3)] = rng.choices([*words, "\n", " "], k=rng.randrange(3))
        text, reply = "".join(words)[: rng.randrange(1, 700)], rng.choices(replies, [3, 1])[0]
        cuts = sorted(rng.choices(range(len(text) + 1), k=len(text) // 4))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        whole = read_pieces(reply, [text])
        assert read_pieces(reply, pieces) == read_pieces(reply, text) == whole, text


@pytest.mark.parametrize("syntax", CALLS)
def test_a_reply_that_is_cut_off_anywhere_loses_no_text(syntax):
    text, _, calls = CALLS[syntax]
    reply = toy(syntax).reply(tools=TOOLS)
    for end in range(len(text)):
        reasoning, content, begun = read_pieces(reply, [text[:end]])
        for (name, arguments), (whole_name, whole) in zip(begun, calls, strict=False):
            assert name == whole_name
            # After a parameter, a marker that is cut is text.
            assert whole.startswith(arguments) or syntax in (
                "xml",
                "glm",
                "glm_flash",
                "muse",
                "gemma",
            )
        kept = reasoning + content + str(begun)
        for word in ("Hm", "get", "city", "Łódź", "🦊", "days", "get_time"):
            assert word in kept or word not in text[:end], text[:end]


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("qwen", "<tool_call>\nget(city='Oslo')\n</tool_call>"),
        ("qwen", '<tool_call>\n{"name": "get", "arguments": "Oslo"}\n</tool_call>'),
        ("qwen", '<tool_call>\n{"arguments": {"city": "Oslo"}}\n</tool_call>'),
        ("qwen", '<tool_call>\n{"name": "ge'),
        ("xml", "<tool_call>\n<function get>\n</tool_call>"),
        ("mistral", "[TOOL_CALLS]get the time"),
    ],
)
def test_what_is_no_call_is_content(syntax, text):
    assert toy(syntax).read(text) == ("", text, [])


def test_arguments_that_never_close_do_not_swallow_the_next_call():
    text = '<tool_call>{"name": "a", "arguments": {"b": {"c": 1</tool_call>' + QWEN_CALLS
    assert toy("qwen").read(text) == ("", "</tool_call>", [("a", '{"b": {"c": 1'), *TWO])


@pytest.mark.parametrize("syntax", ["qwen", "xml", "mistral_list", "mistral", "gemma", "lfm"])
def test_two_calls_stream_with_their_own_indexes_and_ids(syntax):
    model = toy(syntax)
    deltas = model.deltas(model.reply(tools=TOOLS), model.ids(CALLS[syntax][0]))
    first, second = (delta for delta in deltas if delta.kind == "call")
    assert (first.index, second.index) == (0, 1) and first.id != second.id
    assert sum(delta.kind == "arguments" and delta.index == 0 for delta in deltas) > 10
    assert {delta.index for delta in deltas if delta.kind == "arguments"} == {0, 1}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (TEXT, "123", "123"),
        (TEXT, "null", "null"),
        (TEXT, '\n  "a"\n', '\n  "a"\n'),
        (TEXT, "", ""),
        (WHOLE, "123", 123),
        (WHOLE, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": ["string", "null"]}, "123", "123"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "object"}, {"type": "null"}]}, '{"a": [1]}', {"a": [1]}),
        ({"anyOf": [TEXT, {"type": "object"}]}, '{"a": [1]}', {"a": [1]}),
        ({"$ref": "#/properties/text"}, "123", "123"),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
        ({}, "words", "words"),
    ],
)
def test_xml_parameters_are_typed_by_the_schema(schema, text, value):
    call = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n"
    _, content, [(_, arguments)] = toy("xml").read(call, tools=[tool("f", x=schema, text=TEXT)])
    assert not content and json.dumps(json.loads(arguments)) == json.dumps({"x": value})


def test_the_prompt_says_whether_the_model_thinks():
    read = toy("qwen").read
    assert read("So.\n</think>\n\nYes.", prompt="<think>\n") == ("So.", "Yes.", [])
    assert read(THOUGHT, prompt="<think>\n\n</think>\n\n") == ("", THOUGHT, [])
    assert read("Yes.", prompt="<think> said the user.\nassistant\n") == ("", "Yes.", [])


@pytest.mark.parametrize("wanted", [{"tools": None}, {"tool_choice": "none"}])
def test_without_tools_a_call_is_text(wanted):
    assert toy("xml").read(XML_CALLS, **wanted) == ("", XML_CALLS, [])


def test_text_is_held_back_only_while_it_could_be_a_marker():
    parser = toy("qwen").reply(tools=TOOLS).parser()
    texts = ["".join(d.text for d in parser.push(piece)) for piece in ("a", " <to", "p>", "!")]
    assert texts == ["a", "", " <top>", "!"]
