"""Tests the params that an error is blamed on, by giving them back the family's values.

A step that fails reads several params, and any that the user has set is a suspect. But the step
may be wrong whatever they are, or only one of them may matter.
"""

from collections.abc import Collection
from dataclasses import replace

from mpkspec.lower.elaborate.unroll import elaborate
from mpkspec.schema.diagnostics import EXHAUSTED, Diagnostic, Report, SpecError
from mpkspec.schema.expressions.blame import blame
from mpkspec.schema.expressions.params import resolve_params
from mpkspec.schema.source import Span
from mpkspec.schema.spec import Spec, load_spec

_MOST_TRIALS = 8  # each unrolls the whole spec


def _places(error: SpecError) -> set[tuple[str, Span]]:
    at_steps = (each.moved_from or each for each in error.diagnostics)
    return {(each.code, each.span) for each in at_steps}


class _Trials:
    def __init__(self, spec: Spec, error: SpecError) -> None:
        self.spec, self.known, self.left = spec, _places(error), _MOST_TRIALS

    def is_mended(self, names: Collection[str], at_step: Diagnostic) -> bool | None:
        """Whether the step passes with these params as its own file has them. None if unknown."""
        spec, report = self.spec, Report()
        if not self.left or at_step.span.source not in spec.sources:
            return None
        self.left -= 1
        try:
            chain = spec.sources[spec.sources.index(at_step.span.source) :]
            usual = load_spec(chain, (), Report()).params
            if not usual.keys() >= set(names):
                return None
            nodes = {n: (usual if n in names else spec.params)[n].node for n in spec.params}
            elaborate(replace(spec, params=resolve_params(nodes, spec.sources, report)), report)
        except SpecError as error:
            if (at_step.code, at_step.span) in (places := _places(error)):
                return False
            if not places <= self.known:
                return None  # a new error may have kept the step from running
        return True

    def tested(self, diagnostic: Diagnostic) -> Diagnostic:
        if (at_step := diagnostic.moved_from) is None:
            return diagnostic
        mends = {name: self.is_mended([name], at_step) for name in diagnostic.suspects}
        proven = [name for name in mends if mends[name]]
        # A cause may only be a default that is computed from what the user wrote.
        likely = {n for name in proven for n in (name, *self.spec.params[name].inputs)} or {*mends}
        causes = [name for name in mends if name in likely and mends[name] is not False]
        if not causes and (len(mends) == 1 or self.is_mended(mends, at_step) is False):
            return at_step
        params = {name: self.spec.params[name] for name in causes or mends}
        return blame(at_step, params, self.spec.sources)


def with_true_causes(error: SpecError, spec: Spec) -> SpecError:
    if any(each.code in (EXHAUSTED, "limit") for each in error.diagnostics):
        return error  # a spec that is too large is refused at once
    tested = {
        (each.code, each.span): each for each in map(_Trials(spec, error).tested, error.diagnostics)
    }
    return SpecError(*sorted(tested.values(), key=lambda d: (d.span.source.name, d.span.start)))
