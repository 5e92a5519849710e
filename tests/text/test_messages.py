"""OpenAI's messages reach a chat template as they would through transformers."""

import copy
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer, decoders, models

from mpkspec.errors import FieldError, InputError
from mpkspec.text import chat_template
from mpkspec.text.messages import CONTINUES
from mpkspec.text.reply.wanted import check_wanted
from mpkspec.text.tokenizer import CheckpointTokenizer
from tests.text.toy import TOOLS, Files, Toy, tokenizer_json, tool, toy

EVERYTHING = """
{% for tool in tools or [] %}{{ tool | tojson(indent=1) }}{% endfor %}
{% for m in messages %}
  [{{ m.role }} {{ m.tool_call_id }}] {{ m.reasoning_content }}|{{ m.thinking }}|{{ m.content }}
  {% if 'tool_calls' in m %}
    {% for key, value in m.tool_calls[0].function.arguments | items %}
      {{ m.tool_calls[0].id }} {{ key }}={{ value | tojson }}
    {% endfor %}
  {% endif %}
{% endfor %}
{{ eos_token }}{{ enable_thinking is false }}{{ add_generation_prompt }}{{ documents }}
"""
USER = {"role": "user", "content": "Hi"}


def calling(arguments, id="call_1", **more):
    call = {"id": id, "type": "function", "function": {"name": "get", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call], **more}


@pytest.fixture(scope="module")
def given():
    """The messages that a template gets."""
    model = Toy("none", "{{ messages | tojson }}")
    return lambda *messages: json.loads(model.format.render(list(messages), check_wanted()))


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_whole_conversation_as_in_transformers(tools):
    transformers = pytest.importorskip("transformers")
    arguments = {"city": "<Łódź>", "days": [1, None]}
    rest = [
        {"role": "tool", "tool_call_id": "call_1", "content": "Sun"},
        {"role": "assistant", "content": "Fine.", "reasoning": "So.", "tool_calls": None},
    ]
    ours = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        calling(json.dumps(arguments), reasoning_content="Hm."),
        *rest,
    ]
    plain = [ours[0] | {"role": "system"}, USER, calling(arguments, thinking="Hm."), *rest]
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(tokenizer_json()), eos_token="</s>"
    ).apply_chat_template(
        [{key: value for key, value in m.items() if value is not None} for m in plain],
        tools,
        chat_template=EVERYTHING,
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
    )
    before, render = copy.deepcopy(ours), Toy("none", EVERYTHING).format.render
    assert render(ours, check_wanted(tools), {"enable_thinking": False}) == theirs
    assert ours == before


@pytest.mark.parametrize("role", ["user", "tool"])
def test_text_parts_are_joined(given, role):
    a, b = ({"type": "text", "text": text} for text in "ab")
    assert given({"role": role, "content": [a]}) == given({"role": role, "content": "a"})
    assert given({"role": role, "content": [a, b]})[0]["content"] == "a\nb"


@pytest.mark.parametrize(
    ("sent", "got"),
    [('{"a": 1}', {"a": 1}), ({"a": 1}, {"a": 1}), ("", {}), ('{"a": ', '{"a": '), ("[]", "[]")],
)
def test_past_arguments(given, sent, got):
    assert given(calling(sent)) == [calling(got, content="")]


def test_a_template_that_knows_the_developer_role_gets_it():
    model = Toy("none", "{{ messages[0].role == 'developer' }}")
    assert model.format.render([USER | {"role": "developer"}], check_wanted()) == "True"


@pytest.mark.parametrize(("role", "warns"), [("ipython", False), ("User", True), ("human", True)])
def test_a_role_that_the_template_does_not_name_gets_a_warning(caplog, role, warns):
    model = Toy("none", "{# 'ipython' #}{{ messages[0].role }}")
    assert model.format.render([USER | {"role": role}], check_wanted()) == role
    assert ("messages[0].role is" in caplog.text) == warns


def test_ids_are_shortened_for_a_template_that_needs_it():
    model = Toy("mistral_list", "{# [TOOL_CALLS] #}{{ messages | tojson }}")
    result = {"role": "tool", "tool_call_id": "call_1", "content": ""}
    messages = [calling("{}"), calling("{}", "call_2"), calling("{}", "abcDEF123"), result]
    *turns, result = json.loads(model.format.render(messages, check_wanted()))
    first, second, third = (turn["tool_calls"][0]["id"] for turn in turns)
    assert result["tool_call_id"] == first != second and third == "abcDEF123"
    assert len(first) == 9 and first.isalnum()


def test_ids_name_the_tool_for_a_model_that_expects_it():
    model = Toy("kimi", "{# <|tool_call_argument_begin|> #}{{ messages | tojson }}")
    result = {"role": "tool", "tool_call_id": "call_1", "content": ""}
    stray = result | {"tool_call_id": "other"}
    messages = [calling("{}"), result, calling("{}"), result, stray]
    turns = json.loads(model.format.render(messages, check_wanted()))
    ids = [turn.get("tool_call_id") or turn["tool_calls"][0]["id"] for turn in turns]
    assert ids == [*["functions.get:0"] * 2, *["functions.get:1"] * 2, "other"]


def test_a_template_that_joins_arguments_to_text_gets_them_as_json():
    joining = "{% for c in messages[0].tool_calls %}{{ '>' + c.function.arguments }}{% endfor %}"
    rendered = Toy("none", joining).format.render([calling('{"a":"Ł"}')], check_wanted())
    assert rendered == '>{"a": "Ł"}'
    with pytest.raises(InputError, match="can only concatenate"):
        Toy("none", "{{ '>' + 1 }}").format.render([calling("{}")], check_wanted())


def test_with_channels_content_before_a_call_joins_the_reasoning():
    model = Toy("harmony", "{{ messages[0].thinking }}|{{ messages[0].content }}")
    message = calling("{}", content="Wait.", reasoning="Hm.")
    assert model.format.render([message], check_wanted()) == "Hm.\n\nWait.|"


def test_a_template_for_tools_replaces_the_default():
    named = {"default": "plain", "tool_use": "tools <tool_call>"}
    model = Toy("spelled", [{"name": name, "template": text} for name, text in named.items()])
    assert [model.format.render([USER], check_wanted(t)) for t in ([], TOOLS)] == [*named.values()]
    assert model.reply(tools=TOOLS).syntax.calls.when == "<tool_call>"


def circle():
    items = []
    items += [items, items]
    return items


@pytest.mark.parametrize(
    ("messages", "field"),
    [
        ([], "messages"),
        (["Hi"], "messages[0]"),
        ([{"content": "Hi"}], "messages[0].role"),
        ([USER, {"role": "user"}], "messages[1].content"),
        ([USER | {"content": [{"type": "image_url"}]}], "messages[0].content[0].type"),
        ([USER | {"content": [{"type": "text"}]}], "messages[0].content[0].text"),
        ([USER | {"content": "\ud800"}], "messages[0]"),
        ([USER | {"more": {1}}], "messages[0]"),
        ([USER | {"more": circle()}], "messages[0]"),
        ([USER | {"tool_calls": [{}]}], "messages[0].tool_calls[0].function"),
        ([calling(1)], "messages[0].tool_calls[0].function.arguments"),
    ],
)
def test_messages_that_are_refused(given, messages, field):
    with pytest.raises(FieldError) as refusal:
        given(*messages)
    assert refusal.value.field == field


def allowing(**allowed):
    return {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}


@pytest.mark.parametrize(
    ("wanted", "field"),
    [
        ({"tools": {}}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [tool("a b")]}, "tools[0].function.name"),
        ({"tools": [tool("a"), tool("a")]}, "tools[1].function.name"),
        ({"tools": [tool(f"f{n}") for n in range(513)]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "absent"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "custom"}}, "tool_choice"),
        (allowing(mode="none", tools=TOOLS), "tool_choice.allowed_tools.mode"),
        (allowing(mode="auto", tools=[]), "tool_choice.allowed_tools.tools"),
        (allowing(mode="auto", tools=[tool("absent")]), "tool_choice"),
        ({"parallel_tool_calls": 1}, "parallel_tool_calls"),
        ({"schema": "json"}, "schema"),
    ],
)
def test_wishes_that_are_refused(wanted, field):
    with pytest.raises(FieldError) as refusal:
        check_wanted(**wanted)
    assert refusal.value.field == field


def test_tools_that_a_model_could_not_choose_are_refused():
    with pytest.raises(FieldError, match="does not show it any tools"):
        Toy("qwen", "<tool_call>").reply(tools=TOOLS)
    with pytest.raises(FieldError, match="no entry of the spec's"):
        toy("none").reply(tools=TOOLS)


def test_a_rendering_that_hangs_does_not_hold_up_others(monkeypatch):
    template = chat_template.ChatTemplate("{{ 9**power }}", {})
    workers, is_asked, ask = [], threading.Event(), chat_template._Worker.ask

    def watched(worker, job):
        workers.append(worker)
        is_asked.set()
        return ask(worker, job)

    monkeypatch.setattr(chat_template._Worker, "ask", watched)
    monkeypatch.setattr(chat_template, "_DEADLINE_S", 120)
    with ThreadPoolExecutor(1) as pool:
        hung = pool.submit(template.render, [USER], None, {"power": 10**9})
        is_asked.wait()
        assert template.render([USER], None, {"power": 2}) == "81" and not hung.done()
        workers[0]._process.kill()
    assert "process ended" in str(hung.exception())
    with pytest.raises(InputError, match="power"):
        template.render([USER])


def test_the_bytes_of_a_character_that_is_split_over_tokens():
    codec = toy("qwen").codec
    assert [[*codec.token_bytes(t)] for t in toy("qwen").ids("🦊")] == [[240], [159], [166], [138]]
    text = "".join(map(chr, range(300))) + "<think></s>"
    assert b"".join(map(codec.token_bytes, toy("qwen").ids(text))) == text.encode()
    assert codec.token_bytes(codec.size + 5) == b""


def test_the_bytes_of_a_tokenizer_with_byte_fallback():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁": 256, "é": 257}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    codec = CheckpointTokenizer(Files(None), tokenizer.to_str())
    assert (
        b"".join(map(codec.token_bytes, codec.encode("▁é🦊", add_special_tokens=False)))
        == " é🦊".encode()
    )


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
@pytest.mark.parametrize("begun", ["Hi", "Well, ", " {{ a }}\n", ""])
def test_a_message_is_left_open_as_in_transformers(content, begun):
    from transformers.utils.chat_template_utils import render_jinja_template

    template = f"{{% for m in messages %}}[{{{{ m.role }}}}] {{{{ {content} }}}}</s>{{% endfor %}}"
    template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    messages, variables = [USER, {"role": "assistant", "content": begun}], {CONTINUES: True}
    (theirs,), _ = render_jinja_template([messages], chat_template=template, **variables)
    assert Toy("none", template).format.render(messages, check_wanted(), variables) == theirs


def test_messages_that_cannot_be_continued():
    with pytest.raises(FieldError, match="leaves out its content"):
        Toy("none", "?").format.render([USER], check_wanted(), {CONTINUES: True})
    with pytest.raises(FieldError, match="channels"):
        toy("harmony").format.reply([1], check_wanted(regex="a"), begun="So")
