"""The `quantize` section that a quantised checkpoint's config stands for."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from mpkspec.checkpoint.matching.names import is_ignored, renamed, stack_ending
from mpkspec.schema.config import config_keys, quantization_config
from mpkspec.schema.config.hf_config import text_config
from mpkspec.schema.document import EXPERT, WeightRules
from mpkspec.schema.spec import Spec

_NUMBERED = re.compile(r"(.*?\.)([0-9]{1,9})(\..+)")
# transformers takes each name for a regular expression. These are its common forms, as patterns.
_AS_PATTERN = ((r"^(re:)?\^?|\$$", ""), (r"\\d\+|(?<=\\\.)\.[*+]", "*"), (r"\\\.", "."))
_OPEN_ENDED = re.compile(r"re:.*\w\.\*\$?")  # so `re:.*in_proj.*` also names `in_proj_qkv`
# A wildcard that is joined to the first part, or to the last, would keep a rule from renaming it.
_BETWEEN_WILDCARDS = re.compile(r"(\*(?=\w))?(.*?)((?<=\w)\*)?", re.DOTALL)


def _in_step_names(module: str, rules: WeightRules) -> Iterator[str]:
    if _OPEN_ENDED.fullmatch(module):
        module = module.removesuffix("$").removesuffix(".*") + "*"
    for form, pattern in _AS_PATTERN:
        module = re.sub(form, pattern, module)
    found = _BETWEEN_WILDCARDS.fullmatch(module.strip(".") or module)
    assert found
    before, module, after = found.groups("")
    # A pattern need not start where a name does, so a rule that only adds a prefix is left out.
    name = renamed(module, {old: new for old, new in rules.rename.items() if old}) or "*"
    if is_ignored(f"{name}.weight", rules):
        return
    name = before + name
    if (end := stack_ending(name, rules)) is None:
        yield name + after
    else:
        parts = (part.replace(EXPERT, "*") for part in rules.unstack[end])
        yield from (name.removesuffix(end) + part for part in parts)


def _number_patterns(numbers: set[int], layers: Any) -> list[str]:
    """Globs that match just these layers: `*` for all, or one like `1[0245]` for each ten."""
    if len(numbers) == layers == max(numbers) + 1:
        return ["*"]
    digits: dict[int, str] = defaultdict(str)
    for number in sorted(numbers):
        digits[number // 10] += str(number % 10)
    return [f"{ten or ''}{f'[{own}]' if own[1:] else own}" for ten, own in digits.items()]


def _joined_over_layers(names: list[str], layers: Any) -> list[str]:
    """With a few patterns in place of a name that is listed for many layers."""
    numbers: dict[tuple[str, str], set[int]] = {}  # by the text before them and after
    for name in names:
        if match := _NUMBERED.fullmatch(name):
            numbers.setdefault((match[1], match[3]), set()).add(int(match[2]))
        else:
            numbers[name, ""] = set()
    return [
        before + number + after
        for (before, after), found in numbers.items()
        for number in (_number_patterns(found, layers) if found else [""])
    ]


def quantize_section(
    family: Spec, config: Mapping[str, Any], quantisation: Any
) -> dict[str, Any] | None:
    if (scheme := quantization_config.scheme_of(quantisation)) is None:
        return None
    modules = quantization_config.unconverted_modules(quantisation)
    names = [name for module in modules for name in _in_step_names(module, family.weights)]
    patterns = _joined_over_layers(names, text_config(config).get(config_keys.LAYERS))
    section = {"format": scheme.format, "head": scheme.has_head, "except": patterns}
    return {key: value for key, value in section.items() if value}
