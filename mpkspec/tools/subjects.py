"""Opens what `view` and `graph` are given: a trace, or else a spec, which is then simulated."""

from collections.abc import Sequence
from pathlib import Path

from mpkspec.errors import InputError
from mpkspec.trace.file import load_trace, looks_like_trace
from mpkspec.trace.format import Timeline, Trace

DEMO = Path(__file__).parent.parent / "trace" / "demo.mpktrace"


def names_a_trace(reference: str) -> bool:
    return reference.endswith((".mpktrace", ".trace")) or looks_like_trace(Path(reference))


def open_subject(
    reference: str, overrides: Sequence[str] = (), like: Timeline | None = None
) -> Trace:
    """A spec that is to be compared with `like` gets its GPU, its SMs and its context."""
    if names_a_trace(reference):
        if overrides:
            raise InputError("`--set` changes a spec, and this is a trace")
        return load_trace(Path(reference))
    from mpkspec.checkpoint.as_spec import resolve_spec
    from mpkspec.lower.pipeline import lower  # a trace opens faster without the compiler
    from mpkspec.tools.what_if import simulate_spec
    from mpkspec.trace.profile import DEFAULT, load_profile, profile_for

    lowered = lower(resolve_spec(reference), overrides)
    if like is None:
        return simulate_spec(lowered, load_profile(DEFAULT))
    profile = profile_for(like.manifest).model_copy(update={"sms": like.kind.sms})
    return simulate_spec(lowered, profile, round(like.steps.position.mean()))
