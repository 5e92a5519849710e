"""Opens what the debugger is given: a trace, or else a spec, which is then simulated."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mpkspec.checkpoint.overwrite import check_output
from mpkspec.errors import InputError
from mpkspec.files import holds
from mpkspec.ir.bucket import ROUNDS
from mpkspec.schema.overrides import as_flags
from mpkspec.tools.what_if.question import DEFAULT_CONTEXT
from mpkspec.trace.file import load_trace, looks_like_trace
from mpkspec.trace.format import Timeline, Trace

if TYPE_CHECKING:
    from mpkspec.lower.pipeline import Lowered

DEMO = Path(__file__).parent.parent / "trace" / "demo.mpktrace"
_SPEC_SUFFIXES = (".yaml", ".yml", ".json")


def names_a_server(reference: str) -> bool:
    return reference.lower().startswith(("http://", "https://"))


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


def simulate_subject(lowered: "Lowered") -> Trace:
    """A step in which one sequence decodes, or with a drafter a round, as `simulate` gives."""
    from mpkspec.tools.what_if.simulate import simulate_spec
    from mpkspec.tools.what_if.steps import batches_for
    from mpkspec.trace.profile import DEFAULT, load_profile

    batches = batches_for(lowered, None, DEFAULT_CONTEXT, None)
    return simulate_spec(lowered, load_profile(DEFAULT), batches=batches)


def _simulate_like(lowered: "Lowered", like: Timeline) -> Trace:
    """On the same GPU and SMs, with the sequences of the middle one of the selected steps."""
    from mpkspec.tools.what_if.simulate import simulate_spec
    from mpkspec.tools.what_if.steps import Batch
    from mpkspec.trace.profile import profile_for

    manifest, steps = like.manifest, list(like.shown)
    profile = profile_for(manifest).model_copy(update={"sms": like.kind.sms // manifest.gpus})
    batch = Batch.decoding(1, round(like.steps.position[steps].mean()))
    if like.kind.rows > 1 and like.is_logged:
        batch = Batch.of(like, steps[len(steps) // 2])
    if not lowered.drafter:
        batch = batch.with_drafts(0) if batch.is_round else batch
    elif manifest.measured_on == "simulated" or batch.drafts > lowered.drafter.tokens:
        batch = batch.with_drafts(lowered.drafter.tokens)
    return simulate_spec(lowered, profile, shared_gpu=manifest.shared_gpu, batches=[batch])


def open_subject(
    reference: str,
    overrides: Sequence[str] = (),
    like: Timeline | None = None,
    ranks: int | None = None,
    outputs: Sequence[Path] = (),
    drafts: bool = True,
) -> Trace:
    """A spec that is to be compared with `like` gets its GPU, SMs, ranks and step.

    `outputs` are files that the command will write, and are refused if they are the subject's.
    Without `drafts`, a spec's `draft` section is ignored.
    """
    if names_a_server(reference):
        raise InputError(
            "this is a server's URL; `mpkspec view URL` captures a trace, and its key `s` saves it"
        )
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
    from mpkspec.trace.profile import shipped_profiles

    if like and ranks is None:
        ranks = like.manifest.ranks
    lowered = lower_subject(reference, overrides, ranks)
    # Beside a measurement, the spec drafts only if that run did.
    if drafts and (
        not like or like.manifest.measured_on == "simulated" or like.kind.name in ROUNDS
    ):
        lowered = with_draft(lowered)
    for output in outputs:
        check_output(output, *shipped_profiles().values(), spec=lowered.with_drafters_sources)
    return _simulate_like(lowered, like) if like else simulate_subject(lowered)
