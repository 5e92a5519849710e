"""How the specs of two traces differ, and the settings that they ran under."""

from collections.abc import Iterator
from difflib import unified_diff
from itertools import zip_longest
from pathlib import PurePath

from mpkspec.schema.overrides import as_flags
from mpkspec.trace.format import Manifest, SourceFile, Timeline

_MOST_COMPARED_LINES = 5000  # a comparison's time can grow with the square of this
_UNLESS_NULL = "attention_parts", "long_from"
_NO_FILE = SourceFile(name="nothing", text="")


def _pairs(theirs: Manifest, ours: Manifest) -> Iterator[tuple[SourceFile, SourceFile]]:
    """Files that both have drop out. The rest are paired by name, or else in turn."""
    shared = {file.text for file in theirs.sources} & {file.text for file in ours.sources}
    old, new = ({f.name: f for f in own.sources if f.text not in shared} for own in (theirs, ours))
    for name in [name for name in new if name in old]:
        yield old.pop(name), new.pop(name)
    yield from zip_longest(old.values(), new.values(), fillvalue=_NO_FILE)


def _file_changes(old: SourceFile, new: SourceFile) -> Iterator[str]:
    names = f"{PurePath(old.name).name} (other)", f"{PurePath(new.name).name} (this)"
    before, after = old.text.splitlines(), new.text.splitlines()
    if max(len(before), len(after)) > _MOST_COMPARED_LINES:
        yield f"{names[0]} and {names[1]} differ, and are too long to compare"
    else:
        yield from unified_diff(before, after, *names, n=1, lineterm="")


def _settings(timeline: Timeline) -> list[str]:
    manifest, kind = timeline.manifest, timeline.kind
    ran_with = {
        "ranks": manifest.ranks,
        "sms": timeline.tasks.rank_sms,
        "handoff": "data" if kind.polls else "counters",
        "ring_tiles": kind.ring_slots,
        "register_tiles": kind.register_tiles,
        "tiles_in_flight": kind.tiles_in_flight,
        "prefetch_tiles": kind.prefetch_tiles,
    }
    ran_with |= {key: own for key in _UNLESS_NULL if (own := kind.schedule.get(key))}
    return [
        *as_flags(manifest.overrides),
        *[f"--what-if {manifest.what_if}"] * bool(manifest.what_if),
        *(f"ran with {key}: {value}" for key, value in ran_with.items()),
    ]


def differences(ours: Timeline, other: Timeline) -> list[str]:
    """As a unified diff, from the other to ours. Empty if there are none."""
    files = [
        line for pair in _pairs(other.manifest, ours.manifest) for line in _file_changes(*pair)
    ]
    old, new = dict.fromkeys(_settings(other)), dict.fromkeys(_settings(ours))
    settings = [f"-{s}" for s in old if s not in new] + [f"+{s}" for s in new if s not in old]
    return files + ["@@ settings @@"] * bool(settings) + [f"{s[0]} {s[1:]}" for s in settings]
