"""Gives a model the drafter that its caller or its spec asks for."""

from difflib import get_close_matches
from os import PathLike
from pathlib import Path

from mpkspec.arguments import check_count, shown
from mpkspec.checkpoint.as_spec import resolve_spec
from mpkspec.errors import InputError
from mpkspec.files import holds
from mpkspec.ir.drafter import Drafter
from mpkspec.lower.draft.model import draft_model, own_head
from mpkspec.lower.pipeline import Lowered
from mpkspec.schema import limits
from mpkspec.schema.document import MTP, NGRAM, NO_DRAFTER
from mpkspec.schema.overrides import format_overrides

_NGRAM_TOKENS, _MTP_TOKENS, _MODEL_TOKENS = 15, 3, 4


def _drafter(lowered: Lowered, draft: str | Path, tokens: int | None) -> Drafter:
    if draft == NGRAM:
        return Drafter(NGRAM, tokens or _NGRAM_TOKENS)
    if draft == MTP:
        return Drafter(MTP, tokens or _MTP_TOKENS, own_head(lowered.spec))
    if isinstance(draft, str) and not holds(Path(draft).exists):
        for word in get_close_matches(draft, (NGRAM, MTP, NO_DRAFTER), 1, cutoff=0.65):
            raise InputError(f"there is no drafter `{draft}`; did you mean `{word}`?")
    model = draft_model(resolve_spec(draft), format_overrides(lowered.spec.overrides))
    name, most = model.spec.name, model.most_tokens
    if tokens and most and tokens > most:
        raise InputError(f"{name} drafts at most {most} tokens a round, not {tokens}")
    return Drafter(name, tokens or min(most or _MODEL_TOKENS, limits.DRAFT_TOKENS), model)


def with_draft(lowered: Lowered, draft: object = None, tokens: int | None = None) -> Lowered:
    """`draft` takes the place of the spec's section, and `tokens` that of its number."""
    if tokens is not None:
        tokens = check_count("the drafted tokens", tokens, limits.DRAFT_TOKENS)
    if draft is None and (section := lowered.spec.draft):
        draft, tokens = section.model, tokens or section.tokens
    if draft is None or draft == NO_DRAFTER:
        if tokens:
            raise InputError("a number of drafted tokens needs a drafter, such as `--draft ngram`")
        return lowered
    if not isinstance(draft, str | PathLike):
        raise InputError(f"the drafter must be `{NGRAM}`, `{MTP}` or a spec, not {shown(draft)}")
    named = draft if isinstance(draft, str) else Path(draft)
    return lowered.drafted_by(_drafter(lowered, named, tokens))
