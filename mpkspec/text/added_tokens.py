"""The tokens that the files beside tokenizer.json name or add, read as transformers reads them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from mpkspec.json_files import read_json_object

Token = dict[str, Any]  # the arguments of `tokenizers.AddedToken`

_LISTED = "added_tokens_decoder"
_EXTRA, _OLDER_EXTRA = "extra_special_tokens", "additional_special_tokens"
_MODEL_SPECIFIC = "model_specific_special_tokens"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_STANDARD = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_END = "<|endoftext|>"
# The special tokens that a class of transformers has where its files do not name them.
_CLASS_DEFAULTS = {
    "GPT2Tokenizer": {"bos": _END, "eos": _END, "unk": _END},
    "GPTNeoXTokenizer": {"bos": _END, "eos": _END, "unk": _END, "pad": "<|padding|>"},
    "Qwen2Tokenizer": {"eos": _END, "unk": _END, "pad": _END},
    "LlamaTokenizer": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    "GemmaTokenizer": {name: f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
}


class TokenizerFiles(Protocol):
    """The folder, or the repository on the Hub, that holds a tokenizer.json."""

    name: str

    def find_optional(self, filename: str) -> Path | None: ...

    def find_if_reachable(self, filename: str) -> Path | None: ...

    def json(self, filename: str) -> dict[str, Any]: ...


@dataclass(frozen=True)
class AddedTokens:
    named: dict[str, str]  # special tokens, by the names that a chat template knows them by
    listed_ids: dict[str, int]  # that the files beside tokenizer.json give
    to_add: list[Token]  # new or changed. A new one gets the next free id, so the order matters
    special: list[str]  # all that decoding leaves out


def _token(entry: Any, **forced: bool) -> Token:
    """An entry is a token's text, or a mapping with that as its `content`. Else this is empty."""
    fields = entry if isinstance(entry, dict) else {"content": entry}
    if not (isinstance(text := fields.get("content"), str) and text):
        return {}
    flags = {flag: bool(fields[flag]) for flag in _FLAGS if fields.get(flag) is not None}
    return {"content": text, **flags, **forced}


def _special_tokens(settings: dict[str, Any]) -> tuple[dict[str, Token], list[Token]]:
    """Those that have a name, such as `sep_token` or `image_token`, and the others."""
    entries = dict.fromkeys(_STANDARD) | {k: v for k, v in settings.items() if k.endswith("_token")}
    groups = [settings.get(key) for key in (_MODEL_SPECIFIC, _EXTRA, _OLDER_EXTRA)]
    for group in groups:
        if isinstance(group, dict):
            entries |= group
    extra = next((group for group in groups if group and isinstance(group, list)), [])
    named = {key: token for key, entry in entries.items() if (token := _token(entry, special=True))}
    return named, [token for entry in extra if (token := _token(entry, special=True))]


def _class_defaults(settings: dict[str, Any], own: dict[str, Token]) -> dict[str, str]:
    """Only those among tokenizer.json's `own` added tokens. GPT-2's own files name no class."""
    name = str(settings.get("tokenizer_class") or "GPT2Tokenizer").removesuffix("Fast")
    defaults = _CLASS_DEFAULTS.get(name, {})
    return {f"{role}_token": text for role, text in defaults.items() if text in own}


def _older_file(repository: TokenizerFiles, filename: str) -> dict[str, Any]:
    """Many checkpoints lack these, and in most others they only repeat the newer files."""
    path = repository.find_if_reachable(filename)
    return read_json_object(path) if path else {}


def read_added_tokens(
    repository: TokenizerFiles, settings: dict[str, Any], tokenizer: dict[str, Any]
) -> AddedTokens:
    """`settings` is what tokenizer_config.json holds, and `tokenizer` what tokenizer.json does."""
    own = {entry["content"]: _token(entry) for entry in tokenizer.get("added_tokens", ())}
    if is_older := _LISTED not in settings:
        settings = settings | _older_file(repository, "special_tokens_map.json")
    if padding := tokenizer.get("padding"):
        settings = {"pad_token": padding["pad_token"]} | settings
    named, unnamed = _special_tokens(_class_defaults(settings, own) | settings)
    declared = [*named.values(), *unnamed]
    if is_older:
        special = {token["content"] for token in declared}
        listed = {
            int(number): own.get(text) or _token(text, special=text in special)
            for text, number in _older_file(repository, "added_tokens.json").items()
        }
    else:
        listed = {int(number): _token(entry) for number, entry in (settings[_LISTED] or {}).items()}
    listed_ids = {token["content"]: number for number, token in sorted(listed.items()) if token}
    tokens = own | {text: listed[number] for text, number in listed_ids.items()}
    for token in declared:
        tokens.setdefault(token["content"], token)
    for token in named.values():
        tokens[token["content"]] = tokens[token["content"]] | {"special": True}
    return AddedTokens(
        named={name: token["content"] for name, token in named.items()},
        listed_ids=listed_ids,
        to_add=[token for text, token in tokens.items() if token != own.get(text)],
        special=[text for text, token in tokens.items() if token.get("special")],
    )
