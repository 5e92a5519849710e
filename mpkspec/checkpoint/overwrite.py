"""Keeps a command from writing over a checkpoint, or over anything else that it reads."""

from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from mpkspec.checkpoint.repository import ADAPTER_CONFIG, CONFIG, INDEX, shard_names
from mpkspec.errors import InputError
from mpkspec.files import check_writable, expand_home, holds, shipped

if TYPE_CHECKING:
    from mpkspec.schema.spec import Spec

# Patterns of names in lower case. A file of the first kind makes its folder a checkpoint.
_MAIN_FILES = (CONFIG, ADAPTER_CONFIG, "tokenizer.json", "*.safetensors", "*.gguf")
_OTHER_FILES = (
    *("*_config.json", "*.index.json", "*.bin", "*.pt", "*.pth", "*.onnx", "*.model", "*.jinja"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.json", "params.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.tiktoken"),
    *("readme*", "license*", "*.py", "tokenizer.model*", "configuration.json", ".gitattributes"),
)
_CACHED_MODEL = "models--"  # starts the name of each model's folder in the Hub's cache


def _matches(path: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(path.name.lower(), pattern) for pattern in patterns)


def _checkpoint_files(folder: Path) -> list[Path]:
    """The files of any checkpoint in the folder, without a user's specs and traces there."""
    files: list[Path] = []
    with suppress(OSError, ValueError):  # a folder or an index that cannot be read
        if any(_matches(path, _MAIN_FILES) for path in folder.iterdir()):
            nearby = (*folder.iterdir(), *folder.glob("*/*"))  # such as original/tokenizer.model
            files = [path for path in nearby if _matches(path, _MAIN_FILES + _OTHER_FILES)]
        if (folder / INDEX).is_file():
            files += [folder / name for name in shard_names(folder / INDEX)]
    return files


def _folders(*references: str | Path | None) -> Iterator[Path]:
    """Each reference is a folder, a file in one, or a Hub id."""
    for reference in filter(None, references):
        if holds((path := expand_home(reference)).exists):
            yield path if path.is_dir() else path.parent
            continue
        from huggingface_hub import constants  # slow to import

        cached = _CACHED_MODEL + str(reference).replace("/", "--")
        with suppress(OSError, ValueError):
            yield from Path(constants.HF_HUB_CACHE, cached, "snapshots").iterdir()


def check_output(
    path: Path,
    *inputs: str | Path | None,
    spec: "Spec | None" = None,
    weights: str | Path | None = None,
    adapter: str | Path | None = None,
) -> None:
    """As `check_writable`, and refuses the files of `spec` and of any checkpoint or adapter too."""
    check_writable(path, *inputs, *(spec.files if spec else ()))
    if not holds(path.exists):
        return
    check_writable(path, *shipped("cuda").rglob("*.cuh"))
    # A checkpoint's files may be links to files elsewhere, and `path` may be a link to one of its.
    named = (spec.checkpoint, spec.tokenizer) if spec else ()
    around = (path.absolute().parent.parent, path.resolve().parent.parent)
    for folder in _folders(path, path.resolve(), *around, weights, adapter, *named):
        if any(holds(file.exists) and file.samefile(path) for file in _checkpoint_files(folder)):
            raise InputError(
                f"{path} is a file of the checkpoint {folder}; name another file to write"
            )
    real = path.resolve().parent
    if real.name in ("blobs", "refs") and real.parent.name.startswith(_CACHED_MODEL):
        raise InputError(f"{path} is a file of the Hub's cache; name another file to write")
