"""Replies that are held to a list of choices, a regex or a grammar."""

import re

import pytest

from mpkspec.errors import FieldError
from tests.text.test_grammar import allows, finished_walks
from tests.text.toy import QWEN_CALLS, THOUGHT, TOOLS, toy

CHOICES = ["no", "not yet", '🦊 "a/b" \\', "</s>"]
GBNF = """
    root ::= sum "=" digit  # a comment
    sum ::= digit | "(" sum "+" sum ")"
    digit ::= [0-9]
"""
LARK = '?start: sum "=" DIGIT\nsum: DIGIT | "(" sum "+" sum ")"\nDIGIT: /[0-9]/'


def is_sum(text):
    while (shorter := re.sub(r"\(\d\+\d\)", "0", text)) != text:
        text = shorter
    return re.fullmatch(r"\d=\d", text)


@pytest.mark.parametrize("syntax", ["qwen", "spelled", "harmony", "none"])
@pytest.mark.parametrize(
    ("wanted", "fits"),
    [
        ({"choice": CHOICES}, CHOICES.__contains__),
        ({"regex": r"^\d{2}/[a-c]+(é|\.)?$"}, re.compile(r"[0-9]{2}/[a-c]+(é|\.)?").fullmatch),
        ({"grammar": GBNF}, is_sum),
        ({"grammar": LARK}, is_sum),
    ],
    ids=["choice", "regex", "gbnf", "lark"],
)
def test_the_content_always_fits(syntax, wanted, fits):
    for prompt in ("?", "<think>\n"):
        walks = finished_walks(toy(syntax), toy(syntax).reply(prompt, **wanted), syntax)
        contents = {content for _, content, _ in walks}
        assert len(contents) > 1 and all(map(fits, contents))


def test_every_choice_is_allowed_and_no_part_of_one():
    model = toy("none")
    reply = model.reply(choice=[*CHOICES[:3], ""])
    assert all(allows(model, reply, text) for text in [*CHOICES[:3], ""])
    assert not any(allows(model, reply, text) for text in ["n", "not", "nono"])


@pytest.mark.parametrize("syntax", ["qwen", "spelled"])
def test_a_wide_regex_leaves_the_reasoning_free(syntax):
    model = toy(syntax)
    reply = model.reply(regex="[^,]{9,30}")
    assert allows(model, reply, f"{THOUGHT}Long enough") and not allows(model, reply, THOUGHT + "a")
    assert not allows(model, reply, "<think>a</think>b")


def test_a_choice_beside_optional_tools_allows_either():
    model = toy("qwen")
    reply = model.reply(tools=TOOLS, choice=["no"])
    assert allows(model, reply, QWEN_CALLS) and allows(model, reply, "no")
    assert not allows(model, reply, "Words.")


@pytest.mark.parametrize(
    ("field", "given", "words"),
    [
        ("choice", [], "empty"),
        ("choice", "yes", "a list"),
        ("choice[1]", ["a", 1], "text"),
        ("choice", ["a" * 100_000], "the limit is 100,000"),
        ("regex", "(", "unclosed"),
        ("regex", "a\\", "backslash"),
        ("regex", "(?=a)b", "look-"),
        ("regex", "\ud800", "Unicode"),
        ("regex", r"[^\s\S]", "no text"),
        ("grammar", "root ::= absent", "absent"),
        ("grammar", 'root ::= "a', "not valid GBNF"),
        ("grammar", "root ::= " + "(" * 5_000, "too deeply"),
        ("grammar", 'root ::= "a"\n' * 1_001, "the limit is 1,000"),
        ("grammar", "start: absent", "absent"),
        ("grammar", 'other: "a"', "start"),
        ("grammar", "start: " + "(" * 40_000 + '"a"' + ")" * 40_000, "not supported"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_patterns_that_are_refused(field, given, words):
    with pytest.raises(FieldError, match=words) as refusal:
        toy("qwen").reply(**{field.partition("[")[0]: given})
    assert refusal.value.field == field


def test_only_one_form_may_be_given():
    with pytest.raises(FieldError, match="cannot be given with `schema`"):
        toy("none").reply(schema={}, regex="a")
