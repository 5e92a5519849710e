"""Opens what the debugger is given: a trace, or else a spec, which is then simulated."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mpkspec.checkpoint.overwrite import check_output
from mpkspec.errors import InputError
from mpkspec.files import holds
from mpkspec.schema.overrides import as_flags
from mpkspec.trace.file import load_trace, looks_like_trace
from mpkspec.trace.format import Timeline, Trace

if TYPE_CHECKING:
    from mpkspec.lower.pipeline import Lowered

DEMO = Path(__file__).parent.parent / "trace" / "demo.mpktrace"
_SPEC_SUFFIXES = (".yaml", ".yml", ".json")


def names_a_trace(reference: str) -> bool:
    is_named_so = reference.lower().endswith((".mpktrace", ".trace"))
    return is_named_so or looks_like_trace(Path(reference))


def lower_subject(reference: str, overrides: Sequence[str], ranks: int | None) -> "Lowered":
    from mpkspec.checkpoint.as_spec import resolve_spec
    from mpkspec.lower.pipeline import lower  # a trace opens faster without the compiler

    try:
        return lower(resolve_spec(reference), overrides, ranks)
    except InputError as error:
        path = Path(reference)
        if path.suffix.lower() in _SPEC_SUFFIXES or not holds(path.is_file):
            raise
        raise InputError(f"{path} is not an mpkspec trace, nor a valid spec:\n{error}") from None


def open_subject(
    reference: str,
    overrides: Sequence[str] = (),
    like: Timeline | None = None,
    ranks: int | None = None,
    outputs: Sequence[Path] = (),
) -> Trace:
    """A spec that is to be compared with `like` gets its GPU, SMs, ranks and step.

    `outputs` are files that the command will write, and are refused if they are the subject's.
    """
    if names_a_trace(reference):
        for output in outputs:
            check_output(output, reference)
        if overrides:
            raise InputError(
                f"`{as_flags(overrides)[0].split()[0]}` changes a spec, and this is a trace"
            )
        if ranks is not None:
            raise InputError("`--tensor-parallel` changes a spec, and this is a trace")
        return load_trace(Path(reference))
    from mpkspec.api.drafter import with_draft
    from mpkspec.tools.simulated_steps import Batch
    from mpkspec.tools.what_if import simulate_spec
    from mpkspec.trace.profile import DEFAULT, load_profile, profile_for, shipped_profiles

    if like and ranks is None:
        ranks = like.manifest.ranks
    lowered = lower_subject(reference, overrides, ranks)
    for output in outputs:
        check_output(output, *shipped_profiles().values(), spec=lowered.spec)
    if like is None:
        return simulate_spec(lowered, load_profile(DEFAULT))
    manifest, context = like.manifest, round(like.steps.position.mean())
    profile = profile_for(manifest).model_copy(update={"sms": like.kind.sms // manifest.gpus})
    batches = []
    if like.kind.rows > 1 and like.is_logged:
        batches = [Batch.of(like, like.shown[len(like.shown) // 2])]
        lowered = with_draft(lowered) if batches[0].is_round else lowered
        if batches[0].is_round and not lowered.drafter:
            batches = [batches[0].with_drafts(0)]
    return simulate_spec(lowered, profile, context, "", manifest.shared_gpu, batches)
