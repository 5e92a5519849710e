"""What a spec's `weights:` rules make of a checkpoint's names."""

import fnmatch
from collections.abc import Mapping

from mpkspec.schema.document import WeightRules

_ANYWHERE = "*."


def _replace_parts(name: str, old: str, new: str) -> str:
    if old not in name:
        return name
    left, run = name.split("."), old.split(".")
    done = []
    while left:
        matches = left[: len(run)] == run
        done.append(new if matches else left[0])
        del left[: len(run) if matches else 1]
    return ".".join(filter(None, done))


def renamed(name: str, rules: Mapping[str, str]) -> str:
    """Applies the first rule that matches the name's start, and then every `*.` rule in turn."""
    for old, new in rules.items():
        if not old or name == old or name.startswith(f"{old}."):
            name = ".".join(filter(None, (new, name[len(old) :].removeprefix("."))))
            break
    for old, new in rules.items():
        if old.startswith(_ANYWHERE):
            name = _replace_parts(name, old.removeprefix(_ANYWHERE), new)
    return name


def stack_ending(name: str, rules: WeightRules) -> str | None:
    """The key of the `unstack` rule that applies, if one does."""
    return next((end for end in rules.unstack if f".{name}".endswith(f".{end}")), None)


def is_spare(name: str, rules: WeightRules) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in rules.spare)


def is_ignored(name: str, rules: WeightRules) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in rules.ignore)
