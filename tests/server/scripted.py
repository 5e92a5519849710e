"""A tiny model with Qwen's markers, served in this process, whose replies a test can script."""

import json
import socket
import threading
from collections import deque
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import uvicorn
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mpkspec.api.model import load_lowered
from mpkspec.lower.pipeline import lower
from mpkspec.server.app import build_app
from mpkspec.server.run import bind
from mpkspec.server.service import Service, Settings
from tests import shapes
from tests.server.process import HOST, Server, wait_for

VOCABULARY, CONTEXT, END = 301, 1024, "<|end|>"
JSON_CALLS, XML_CALLS = "Call with <tool_call>.", "Call with <tool_call> and <parameter=."
_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_TEMPLATE = """
{%- if tools %}HOW_TO_CALL {{ tools | map(attribute='function.name') | join(',') }}{% endif %}
{%- for message in messages %}[{{ message.role }}]{{ message.content }}
  {%- for call in message.tool_calls or [] %}
    {{- call.function.name }}{% for key, item in call.function.arguments.items() %} {{ key }}=
    {{- item }}{% endfor %}
  {%- endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}[assistant]
  {%- if enable_thinking is false %}<think></think>{% elif opens_thinking %}<think>{% endif %}
{%- endif %}"""


def write_model(folder, how_to_call=JSON_CALLS):
    """Gives the spec. The tokenizer has a token for each byte, for "Hello" and for " world"."""
    merges = [(word[:at], word[at]) for word in ("Hello", "Ġworld") for at in range(1, len(word))]
    entries = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(entries)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.add_tokens(_MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": END, "chat_template": _TEMPLATE.replace("HOW_TO_CALL", how_to_call)}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return shapes.write_spec(folder, *shapes.AWKWARD["tiny"])


def flags(folder):
    """For a process that serves the same model."""
    return write_model(folder), "--tokenizer", folder, "--device", "cpu"


class _Script:
    """A grammar that allows only its next token, which the request's own grammar must allow."""

    def __init__(self, tokens, grammar):
        self._tokens, self._grammar = deque(tokens), grammar

    def allowed(self):
        mask, token = np.zeros(VOCABULARY // 32 + 1, np.uint32), self._tokens[0]
        mask[token // 32] = 1 << token % 32
        own = self._grammar.allowed() if self._grammar else None
        return mask if own is None else mask & own

    def accept(self, token):
        self._tokens.popleft()
        if self._grammar:
            self._grammar.accept(token)


@dataclass
class Scripted(Server):
    service: Service = None
    scripts: deque = field(default_factory=deque)
    sequences: list = field(default_factory=list)  # all that have reached the engine

    @property
    def engine(self):
        return self.service._model._engine

    def will_say(self, *replies):
        """One for each of the next sequences."""
        encode = self.service.checkpoint.codec.encode
        self.scripts.clear()
        self.scripts.extend(encode(reply + END, add_special_tokens=False) for reply in replies)

    @property
    def last_prompt(self):
        prompt = self.sequences[-1].request.prompt.tolist()
        return self.service.checkpoint.codec.decode(prompt, special=True)

    def intercept(self):
        submit, scripts = self.engine.submit, self.scripts

        def scripted(requests):
            sequences = submit(
                [
                    replace(own, grammar=_Script(scripts.popleft(), own.grammar))
                    if scripts
                    else own
                    for own in requests
                ]
            )
            self.sequences += sequences
            return sequences

        self.engine.submit = scripted


@contextmanager
def hosted(service, bound):
    """Serves from a thread of this process."""
    config = uvicorn.Config(build_app(service), log_config=None, timeout_graceful_shutdown=1)
    http = uvicorn.Server(config)
    thread = threading.Thread(target=http.run, args=[[bound]], daemon=True)
    thread.start()
    try:
        wait_for(lambda: http.started)
        yield
    finally:
        http.should_exit = True
        thread.join()


@contextmanager
def scripted(folder, how_to_call=JSON_CALLS, cache_gb=0.01, spec=None, **settings):
    """With a `spec`, the folder holds its tokenizer already."""
    lowered = lower(spec or write_model(folder, how_to_call))
    model = load_lowered(
        lowered, "random", "cpu", CONTEXT, cache_gb=cache_gb, tokenizer=str(folder)
    )
    with closing(Service(model, Settings("tiny", **settings))) as service, bind(HOST, 0) as bound:
        server = Scripted(bound.getsockname()[1], key=settings.get("api_key"), service=service)
        server.intercept()
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so a slow reader soon shows
        with hosted(service, bound):
            yield server
