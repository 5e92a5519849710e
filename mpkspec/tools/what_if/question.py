"""Reads what the simulator is asked. `--help` quotes this module, so it must import quickly."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, get_args

from mpkspec.errors import InputError, suggest
from mpkspec.schema import limits

if TYPE_CHECKING:
    from mpkspec.trace.simulator import Changes

USAGE = (
    "OP=2x, OP=free, handoffs=free, sms=66, ranks=8, link=2x, link=free, a schedule key such as "
    "attention_parts=4, quantize=fp8, kv_cache=fp8, draft=mtp or params.NAME=VALUE"
)
DEFAULT_CONTEXT = 256  # cached tokens

_COUNTED = {
    "sms": ("SMs", limits.SMS),
    "ranks": ("ranks", limits.RANKS),
    "draft_tokens": ("drafts", limits.DRAFT_TOKENS),
}
_NAMES = ("handoffs", "link", "quantize", "kv_cache", "draft", "accept", *_COUNTED)
_NAMES_OF_SPEC_KEYS = {
    "quantize.format": "quantize",
    "draft.model": "draft",
    "draft.tokens": "draft_tokens",
}


@dataclass(frozen=True)
class Question:
    changes: "Changes"
    sms: int | None  # of a rank
    ranks: int | None  # each on a GPU of its own
    schedule: Mapping[str, Any]  # keys of that section
    format: str | None  # of the weights
    overrides: tuple[str, ...]  # as for `--set`
    kv_cache: str | None
    draft: str | None  # as for `--draft`
    draft_tokens: int | None
    accept: float | None  # the tokens that a round gives a sequence

    @property
    def changes_the_model(self) -> bool:
        return bool(self.format or self.overrides or self.kv_cache or self.draft)

    @property
    def edits_the_spec(self) -> bool:
        return bool(self.schedule) or self.changes_the_model


def without_yaml(text: str) -> str:
    """Findings quote the spec, so `schedule: {ring_tiles: 8}` is read as `ring_tiles=8`."""

    def change(section: str, key: str, value: str) -> str:
        name = f"{section}.{key.strip()}"
        return f"{_NAMES_OF_SPEC_KEYS.get(name, name)}={value.strip()}"

    def changes(match: re.Match[str]) -> str:
        entries = (entry.partition(":") for entry in match[2].split(","))
        return ",".join(change(match[1], key, value) for key, _, value in entries)

    text = re.sub(r"(?<![^, ])(schedule|quantize|draft|params): *\{([^{}]*)\}", changes, text)
    return re.sub(r"(?<![^, ])kv_cache: *", "kv_cache=", text)


def _schedule_value(key: str, text: str) -> Any:
    from pydantic import ValidationError

    from mpkspec.schema.tuning import Tuning

    if key not in Tuning.model_fields:
        raise InputError(f"`schedule` has no key `{key}`; {suggest(key, Tuning.model_fields)}")
    value = int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None if text == "null" else text
    try:
        Tuning.model_validate({key: value})
    except ValidationError as error:
        raise InputError(f"`{key}={text}`: {error.errors()[0]['msg']}") from None
    return value


def _format(name: str) -> str:
    from mpkspec.ir.formats import BF16, FORMATS

    if name not in (known := [BF16.name, *FORMATS]):
        raise InputError(f"there is no format `{name}`; {suggest(name, known, 'formats')}")
    return name


def _cache_format(name: str) -> str:
    from mpkspec.schema.document import CacheFormat

    if name not in (known := get_args(CacheFormat)):
        raise InputError(f"the KV cache is {' or '.join(known)}, not `{name}`")
    return name


def _known_op(name: str, op_names: Sequence[str] | None) -> str:
    if op_names is not None and name not in op_names:
        whole = [known for known in op_names if name in known.split("+")]
        advice = f"it is fused into `{whole[0]}`" if whole else suggest(name, op_names, "ops")
        raise InputError(f"there is no op `{name}`; {advice}")
    return name


def parse_question(text: str, op_names: Sequence[str] | None = None) -> Question:
    """Changes that hold together are separated by commas. Without `op_names`, any op will do."""
    from mpkspec.schema.tuning import Tuning
    from mpkspec.trace.simulator import Changes

    schedule: dict[str, Any] = {}
    format, kv_cache, draft, accept, overrides = None, None, None, None, []
    speedups: dict[str, float] = {}
    counts: dict[str, int] = {}
    free_ops, free_handoffs, link_speedup = set(), False, 1.0
    for part in filter(None, (part.strip() for part in text.split(","))):
        name, _, value = (side.strip() for side in part.rpartition("="))
        is_link = name == "link" and name not in (op_names or ())
        factor = float(value[:-1]) if re.fullmatch(r"[0-9]{1,6}(\.[0-9]{1,3})?x", value) else 0
        is_of_an_op = factor or value == "free"
        if part.startswith("params."):
            overrides.append(part.removeprefix("params."))
        elif name in ("quantize", "quantize.format") and not is_of_an_op:
            format = _format(value)
        elif name == "kv_cache" and not is_of_an_op:
            kv_cache = _cache_format(value)
        elif name == "draft" and value and not is_of_an_op:
            if draft:  # it replaces an earlier one, such as that of a simulated trace
                counts.pop("draft_tokens", None)
            draft = value
        elif name == "accept" and re.fullmatch(r"[1-9][0-9]{0,2}(\.[0-9]{1,3})?", value):
            accept = float(value)
        elif (name.replace("-", ""), value) == ("handoffs", "free"):
            free_handoffs = True
        elif (name.startswith("schedule.") or name in Tuning.model_fields) and not is_of_an_op:
            key = name.removeprefix("schedule.")
            schedule[key] = _schedule_value(key, value)
        elif is_link and (factor or value == "free"):
            link_speedup *= factor or math.inf
        elif name and value == "free":
            free_ops.add(_known_op(name, op_names))
        elif name in _COUNTED and re.fullmatch(r"[0-9]{1,9}", value):
            counts[name], (noun, most) = int(value), _COUNTED[name]
            if not 1 <= counts[name] <= most:
                raise InputError(f"`{part}`: the {noun} must number from 1 to {most:,}")
        elif name and factor:
            speedups[name] = speedups.get(_known_op(name, op_names), 1) * factor
        else:
            close = get_close_matches(name, [*_NAMES, *Tuning.model_fields], 1, cutoff=0.8)
            help = f"did you mean `{close[0]}`?" if close and close != [name] else f"write {USAGE}"
            raise InputError(f"cannot read the what-if `{part}`; {help}")
    changes = Changes(speedups, frozenset(free_ops), free_handoffs, link_speedup=link_speedup)
    sms, ranks = counts.get("sms"), counts.get("ranks")
    drafting = draft, counts.get("draft_tokens"), accept
    if any(drafting) and not draft:
        raise InputError("`draft_tokens` and `accept` need a drafter, as in `draft=mtp,accept=3`")
    return Question(changes, sms, ranks, schedule, format, tuple(overrides), kv_cache, *drafting)
