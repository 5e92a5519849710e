"""Moves an error from a family's steps to the param that the user wrote."""

from collections.abc import Iterable
from dataclasses import replace

from mpkspec.schema.diagnostics import Diagnostic
from mpkspec.schema.source import Span
from mpkspec.schema.spec import Spec
from mpkspec.schema.validation import describe

_CAUSED_BY_VALUES = {"value", "arithmetic", "index", "type", "shape", "limit"}


def _distance(spec: Spec, span: Span) -> int:
    """How many `extends` lie between the user's file and the span. An override is nearer still."""
    return spec.sources.index(span.source) if span.source in spec.sources else -1


def blame(spec: Spec, diagnostic: Diagnostic, params: Iterable[str]) -> Diagnostic:
    """`params` are those that the faulty part was computed from, the likeliest cause first."""
    if diagnostic.code not in _CAUSED_BY_VALUES:
        return diagnostic
    spans = {name: spec.params[name].node.span for name in params}
    nearer = [n for n in spans if _distance(spec, spans[n]) < _distance(spec, diagnostic.span)]
    if not nearer:
        return diagnostic
    first, *others = sorted(nearer, key=lambda name: _distance(spec, spans[name]))
    settings = {name: f"`{name}` is {describe(spec.params[name].value)}" for name in nearer}
    return replace(
        diagnostic,
        span=spans[first],
        message=f"{settings[first]}, so {diagnostic.message}",
        notes=(
            (diagnostic.span, "it is used here"),
            *((spans[name], settings[name]) for name in others),
            *diagnostic.notes,
        ),
    )
