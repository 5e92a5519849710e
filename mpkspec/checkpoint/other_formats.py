"""Recognises weights that mpkspec does not read, so that a refusal can name their format."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

# A pattern of names in lower case, and what such a file is.
_FORMATS = {
    "*.gguf": "in the GGUF format",
    "adapter_model.*": "a LoRA or other PEFT adapter, for `--adapter` with its base model",
    "consolidated*": "in its maker's own layout",
    "*model*.bin": "a PyTorch pickle",
    "*.pt": "a PyTorch pickle",
    "*.pth": "a PyTorch pickle",
    "*.onnx": "in the ONNX format",
    "*.h5": "in TensorFlow's format",
    "*.msgpack": "in Flax's format",
}


def other_format(filenames: Iterable[str]) -> str | None:
    """Says what the first such file is, and what is needed in its place."""
    names = sorted(filenames)
    for pattern, kind in _FORMATS.items():
        if name := next((name for name in names if fnmatchcase(name.lower(), pattern)), None):
            return f"{name} is {kind}, and mpkspec reads only safetensors files with a config.json"
    return None
