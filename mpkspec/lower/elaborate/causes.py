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
from mpkspec.schema.spec import Spec, load_spec

_MOST_TRIALS = 8  # each unrolls the whole spec


class _Trials:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.left = spec, _MOST_TRIALS

    def remains_without(self, names: Collection[str], at_step: Diagnostic) -> bool:
        """Whether the step fails even with these params as its own file has them."""
        spec, report = self.spec, Report()
        if not self.left or at_step.span.source not in spec.sources:
            return False
        self.left -= 1
        try:
            family = load_spec(
                spec.sources[spec.sources.index(at_step.span.source) :], (), Report()
            )
            if not family.params.keys() >= set(names):
                return False
            nodes = {n: (family if n in names else spec).params[n].node for n in spec.params}
            elaborate(replace(spec, params=resolve_params(nodes, spec.sources, report)), report)
        except SpecError as error:
            found = (each.moved_from or each for each in error.diagnostics)
            return (at_step.code, at_step.span) in ((each.code, each.span) for each in found)
        return False

    def tested(self, diagnostic: Diagnostic) -> Diagnostic:
        if (at_step := diagnostic.moved_from) is None:
            return diagnostic
        suspects = diagnostic.suspects
        if self.remains_without(suspects, at_step):
            return at_step
        if len(suspects) == 1:
            return diagnostic
        causes = [name for name in suspects if not self.remains_without([name], at_step)]
        params = {name: self.spec.params[name] for name in causes or suspects}
        return blame(at_step, params, self.spec.sources)


def with_true_causes(error: SpecError, spec: Spec) -> SpecError:
    if any(each.code in (EXHAUSTED, "limit") for each in error.diagnostics):
        return error  # a spec that is too large is refused at once
    tested = {(each.code, each.span): each for each in map(_Trials(spec).tested, error.diagnostics)}
    return SpecError(*sorted(tested.values(), key=lambda d: (d.span.source.name, d.span.start)))
