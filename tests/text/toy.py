"""A small tokenizer with each family's markers, and a reply in each syntax."""

import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mpkspec.schema.diagnostics import Report
from mpkspec.schema.spec import load_spec
from mpkspec.text.detokenize import TextStream
from mpkspec.text.reply.format import ChatFormat
from mpkspec.text.reply.wanted import check_wanted
from mpkspec.text.tokenizer import CheckpointTokenizer

# Tokens that reach across the ends of markers and of JSON's parts.
WORDS = ['{"', '":', '": ', '", "', '"}', "}}", "}\n", ">\n", "\n\n", '>{"', "</", "\n<", "name"]
STOPS = ["</s>", "<|eot|>", "<|call|>", "<|return|>"]
HARMONY = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"]
MISTRAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
QWEN = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
GLM = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
GEMMA = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
LFM = ["<|tool_call_start|>", "<|tool_call_end|>"]
LLAMA_4 = ["<|python_start|>", "<|python_end|>"]
DEEPSEEK = [
    f"<\N{FULLWIDTH VERTICAL LINE}tool▁{name}\N{FULLWIDTH VERTICAL LINE}>"
    for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
]
KIMI = ["<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_argument_begin|>"]
KIMI += ["<|tool_call_end|>", "<|tool_calls_section_end|>"]

# A family, what its template holds, its special tokens, and its other added tokens.
SYNTAXES = {
    "qwen": ("qwen3", "</think> <tool_call>", [], QWEN),
    "spelled": ("llama", "</think> <tool_call>", [], []),
    "xml": ("qwen3_moe", "</think> <tool_call> <parameter=", [], QWEN),
    "llama": ("llama", "<|start_header_id|>", ["<|python_tag|>"], []),
    "mistral_list": ("mistral", "[TOOL_CALLS]", MISTRAL[:1], []),
    "mistral_ids": ("mistral", "[TOOL_CALLS] [CALL_ID] [ARGS]", MISTRAL[:3], []),
    "mistral": ("mixtral", "[TOOL_CALLS] [ARGS] [/THINK]", MISTRAL, []),
    "harmony": ("gpt_oss", "", HARMONY, []),
    "glm": ("glm4_moe", "</think> <tool_call> <arg_key>", [], [*QWEN, *GLM]),
    "muse": ("muse_glimmer_text", "", ["<|start|>", "<|message|>", "<|eom|>"], []),
    "gemma": ("gemma4_text", "<|channel> <|tool_call>", GEMMA, []),
    "llama4_json": ("llama4_text", '<|header_start|> "parameters":', LLAMA_4, []),
    "llama4_python": ("llama4_text", "<|header_start|>", LLAMA_4, []),
    "lfm": ("lfm2_moe", "", LFM, []),
    "olmo": ("olmo3", "<function_calls>", [], []),
    "glm_flash": ("glm4_moe_lite", "</think> <tool_call> <arg_key>", [], [*QWEN, *GLM]),
    "deepseek": (
        "deepseek_v3",
        f"</think> tool['type'] + '{DEEPSEEK[2]}' + tool['function']['name']",
        [],
        [*QWEN[:2], *DEEPSEEK],
    ),
    "deepseek_3.1": ("deepseek_v3", f"tool['function']['name'] + '{DEEPSEEK[2]}'", DEEPSEEK, []),
    "kimi": ("kimi_linear", f"</think> {KIMI[2]}", KIMI, QWEN[:2]),
    "none": ("gpt2", "", [], []),
}
LAST_MESSAGE = "{{ messages[-1].content }}"


def tool(name, required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
TOOLS = [tool("get", ["city"], city=TEXT, days=WHOLE), tool("get_time")]


class Files:
    name = "toy"

    def __init__(self, template):
        self._settings = {"eos_token": "</s>", "chat_template": template}

    def find_optional(self, filename):
        return None

    find_if_reachable = find_optional

    def json(self, filename):
        return self._settings


def tokenizer_json(special=(), added=()):
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    symbols = sorted(spell.alphabet()) + [spell.pre_tokenize_str(word)[0][0] for word in WORDS]
    tokenizer = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = spell, decoders.ByteLevel()
    tokenizer.add_special_tokens([*STOPS, "<pad>", *special])
    tokenizer.add_tokens(list(added))
    return tokenizer.to_str()


@cache
def chat_of(spec):
    loaded = load_spec(spec, (), report := Report())
    report.raise_any()
    return loaded.chat


class Toy:
    """Its template gives the last message as the prompt."""

    def __init__(self, syntax, template=None, padding=45):
        family, marks, special, added = SYNTAXES[syntax]
        template = template or f"{{# tools {marks} #}}{LAST_MESSAGE}"
        self.codec = CheckpointTokenizer(Files(template), tokenizer_json(special, added))
        self.stops = frozenset(self.codec.added_tokens[text] for text in STOPS)
        self.vocabulary = self.codec.size + padding
        self.format = ChatFormat(self.codec, chat_of(family), self.vocabulary, self.stops)

    def ids(self, text):
        return self.codec.encode(text, add_special_tokens=False)

    def reply(self, prompt="?", **wanted):
        return self.format.reply(self.ids(prompt), check_wanted(**wanted))

    def deltas(self, reply, ids):
        parser, text, special = (
            reply.parser(),
            TextStream(self.codec, []),
            self.codec.special_tokens,
        )
        deltas = []
        for token in ids:
            deltas += parser.push(special.get(token) or text.push(token), token in special)
        return deltas + parser.push(text.flush()) + parser.finish()

    def read(self, text, prompt="?", **wanted):
        """Reasoning, content, and each call's name and arguments."""
        return parts(self.deltas(self.reply(prompt, **{"tools": TOOLS} | wanted), self.ids(text)))


toy = cache(Toy)


def parts(deltas):
    def text(kind, index=0):
        return "".join(d.text for d in deltas if (d.kind, d.index) == (kind, index))

    calls = [(d.text, text("arguments", d.index)) for d in deltas if d.kind == "call"]
    return text("reasoning"), text("content"), calls


CITY = 'Łódź 🦊 "}" <b> \\'
ARGUMENTS = json.dumps({"city": CITY, "days": 3}, ensure_ascii=False)
ONE, TWO = [("get", ARGUMENTS)], [("get", ARGUMENTS), ("get_time", "{}")]
FIRST, SECOND = (
    f'{{"name": "get", "arguments": {ARGUMENTS}}}',
    '{"name": "get_time", "arguments": {}}',
)
QWEN_CALLS = f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>"
XML_CALLS = (
    f"<tool_call>\n<function=get>\n<parameter=city>\n{CITY}\n</parameter>\n<parameter=days>\n3\n"
    "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=get_time>\n</function>\n"
    "</tool_call>"
)
THOUGHT = "<think>\nHm, a < b.\n</think>\n\n"
ANALYSIS = "<|channel|>analysis<|message|>Hm, a < b.<|end|><|start|>assistant"
HARMONY_CALL = f"<|channel|>commentary to=functions.get <|constrain|>json<|message|>{ARGUMENTS}"
GLM_CALLS = (
    f"<tool_call>get\n<arg_key>city</arg_key>\n<arg_value>{CITY}</arg_value>\n<arg_key>days"
    "</arg_key>\n<arg_value>3</arg_value>\n</tool_call>\n<tool_call>get_time\n</tool_call>"
)
TO_SELF = " to=self<|message|>Hm, a < b.<|eom|><|start|>assistant"
MUSE_CALLS = (
    ' to=get<|message|><atem:function_calls>\n<atem:invoke name="get">\n'
    f'<atem:parameter name="city">{CITY}</atem:parameter>\n'
    '<atem:parameter name="days">3</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
    "<|eom|><|start|>assistant to=get_time<|message|><atem:function_calls>\n"
    '<atem:invoke name="get_time">\n</atem:invoke>\n</atem:function_calls>'
)
GEMMA_THOUGHT = "<|channel>thought\nHm, a < b.\n<channel|>"
GEMMA_CALLS = (
    f'<|tool_call>call:get{{city:<|"|>{CITY}<|"|>,days:3}}<tool_call|>'
    "<|tool_call>call:get_time{}<tool_call|>"
)
PYTHON_CALL = f"get(city={json.dumps(CITY, ensure_ascii=False)}, days=3)"


def two_calls(markers, head, tail="", between=""):
    """In DeepSeek's or Kimi's five markers. `head` has a place for the middle one."""
    start, opening, middle, closing, end = markers
    calls = (
        opening + head.format(middle, name=name, index=index) + arguments + tail + closing
        for index, (name, arguments) in enumerate(TWO)
    )
    return start + between.join(calls) + end


KIMI_CALLS = two_calls(KIMI, "functions.{name}:{index}{}")

# What each grammar writes, and the reasoning and the calls in that.
CALLS = {
    "qwen": (THOUGHT + QWEN_CALLS, "Hm, a < b.", TWO),
    "spelled": (THOUGHT + QWEN_CALLS, "Hm, a < b.", TWO),
    "xml": (THOUGHT + XML_CALLS, "Hm, a < b.", TWO),
    "llama": (f'{{"name": "get", "parameters": {ARGUMENTS}}}', "", ONE),
    "mistral_list": (f"[TOOL_CALLS][{FIRST}, {SECOND}]", "", TWO),
    "mistral_ids": (
        f"[TOOL_CALLS]get[CALL_ID]abcDEF123[ARGS]{ARGUMENTS}"
        "[TOOL_CALLS]get_time[CALL_ID]abcDEF124[ARGS]{}",
        "",
        TWO,
    ),
    "mistral": (
        f"[THINK]Hm.[/THINK][TOOL_CALLS]get[ARGS]{ARGUMENTS}[TOOL_CALLS]get_time[ARGS]{{}}",
        "Hm.",
        TWO,
    ),
    "harmony": (ANALYSIS + HARMONY_CALL, "Hm, a < b.", ONE),
    "glm": (THOUGHT + GLM_CALLS, "Hm, a < b.", TWO),
    "glm_flash": (THOUGHT + GLM_CALLS.replace("\n", ""), "Hm, a < b.", TWO),
    "deepseek": (
        THOUGHT + two_calls(DEEPSEEK, "function{}{name}\n```json\n", "\n```", "\n"),
        "Hm, a < b.",
        TWO,
    ),
    "deepseek_3.1": (two_calls(DEEPSEEK, "{name}{}"), "", TWO),
    "kimi": (THOUGHT + KIMI_CALLS, "Hm, a < b.", TWO),
    "muse": (TO_SELF + MUSE_CALLS, "Hm, a < b.", TWO),
    "gemma": (GEMMA_THOUGHT + GEMMA_CALLS, "Hm, a < b.", TWO),
    "llama4_json": ((FIRST + SECOND).replace("arguments", "parameters"), "", TWO),
    "llama4_python": (f"[{PYTHON_CALL}, get_time()]", "", TWO),
    "lfm": (f"{LFM[0]}[{PYTHON_CALL}, get_time()]{LFM[1]}", "", TWO),
    "olmo": (f"<function_calls>{PYTHON_CALL}\nget_time()</function_calls>", "", TWO),
}
