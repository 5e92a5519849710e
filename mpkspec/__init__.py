"""Compiles an LLM described in YAML into one persistent CUDA kernel, and runs it.

with mpkspec.load("smollm2-135m") as model:
    print(model.generate("Hello", max_new_tokens=32).text)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mpkspec.errors import InputError, MpkspecError, RunError
from mpkspec.version import __version__

if TYPE_CHECKING:
    from mpkspec.api.conversation import Conversation
    from mpkspec.api.model import Model, load
    from mpkspec.api.prompts import ContextFullError
    from mpkspec.api.results import Delta, Generation, Logprob
    from mpkspec.api.stream import Stream
    from mpkspec.api.tokenizer import Tokenizer
    from mpkspec.schema.diagnostics import SpecError
    from mpkspec.text.reply.parts import ToolCall

__all__ = [
    "ContextFullError",
    "Conversation",
    "Delta",
    "Generation",
    "InputError",
    "Logprob",
    "Model",
    "MpkspecError",
    "RunError",
    "SpecError",
    "Stream",
    "Tokenizer",
    "ToolCall",
    "__version__",
    "load",
]

# Imported on first use, so that the command line starts quickly.
_HOMES = {
    "ContextFullError": "mpkspec.api.prompts",
    "Conversation": "mpkspec.api.conversation",
    "Delta": "mpkspec.api.results",
    "Generation": "mpkspec.api.results",
    "Logprob": "mpkspec.api.results",
    "Model": "mpkspec.api.model",
    "SpecError": "mpkspec.schema.diagnostics",
    "Stream": "mpkspec.api.stream",
    "Tokenizer": "mpkspec.api.tokenizer",
    "ToolCall": "mpkspec.text.reply.parts",
    "load": "mpkspec.api.model",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mpkspec' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
