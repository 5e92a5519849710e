"""The result of a comparison, as text and as JSON."""

import json
import math
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from mpkspec.ir.values import Value
from mpkspec.schema.spec import Spec
from mpkspec.tools.verify.gate import Gate
from mpkspec.tools.verify.locate import Blame
from mpkspec.tools.verify.step_text import params_used, quoted_lines


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _place(value: Value) -> dict[str, Any]:
    span = value.origin.span
    return {
        "name": value.name,
        "file": span.source.name,
        "line": span.line,
        "layer": value.origin.layer,
        "called_from": [f"{caller.source.name}:{caller.line}" for caller in value.origin.callers],
    }


def _in_layer(value: Value) -> str:
    return "" if value.origin.layer is None else f" in layer {value.origin.layer}"


@dataclass(frozen=True)
class Verdict:
    spec: Spec
    reference: str
    tokens: int
    errors: Mapping[Value, float]  # in the order of the steps
    unfused_error: float  # with every step a task of its own
    fused_error: float
    gate: Gate
    blame: Blame | None

    @property
    def passed(self) -> bool:
        return not self.blame and max(self.unfused_error, self.fused_error) <= self.gate.logits

    def _layers(self) -> Iterator[dict[str, Any]]:
        """As far as the step to blame. The steps before and after the layers have none."""
        for layer, group in groupby(self.errors, key=lambda value: value.origin.layer):
            values = list(group)
            agreed = [self.errors[v] for v in values if self.errors[v] <= self.gate.of(v)]
            counts = {"values": len(values), "agreed": len(agreed)}
            yield {"layer": layer, **counts, "largest_error": max(agreed, default=None)}
            if self.blame and self.blame.value in values:
                return

    def as_json(self) -> dict[str, Any]:
        divergence = None
        if blame := self.blame:
            used = params_used(self.spec, blame.value.origin)
            divergence = _place(blame.value) | {
                "error": _finite(blame.error),
                "against": blame.against,
                "last_agreed": blame.last_agreed and _place(blame.last_agreed),
                "params": {name: self.spec.params[name].value for name in used},
                "notes": list(blame.notes),
            }
        return {
            "spec": self.spec.name,
            "passed": self.passed,
            "reference": self.reference,
            "prompt_tokens": self.tokens,
            "layers": list(self._layers()),
            "unfused_error": _finite(self.unfused_error),
            "fused_error": _finite(self.fused_error),
            "gate": self.gate.logits,
            "divergence": divergence,
        }

    def _divergence(self, blame: Blame) -> Iterator[str]:
        value, origin = blame.value, blame.value.origin
        yield f"{origin}: `{value.name}` diverges{_in_layer(value)}"
        yield from (f"  {line}" for line in quoted_lines(self.spec, origin))
        for caller in reversed(origin.callers):
            yield f"  called from {caller.source.name}:{caller.line}"
        if math.isfinite(blame.error):
            yield f"  error: {blame.error:.1e} against {blame.against} in transformers"
        else:
            yield "  error: no figure: the value is not finite, or transformers has nothing like it"
        if last := blame.last_agreed:
            yield f"  last agreed: `{last.name}` ({last.origin}){_in_layer(last)}"
        for name in params_used(self.spec, origin):
            param = self.spec.params[name]
            shown, span = textwrap.shorten(json.dumps(param.value), 200), param.node.span
            line = f":{span.line}" if span.source in self.spec.sources else ""
            yield f"  param: {name} = {shown} ({span.source.name}{line})"
        yield from (f"  note: {note}" for note in blame.notes)

    def _lines(self) -> Iterator[str]:
        yield f"{self.spec.name} against {self.reference}: float32, {self.tokens:,} tokens"
        for number, row in enumerate(self._layers()):
            outside = "after" if number else "before"
            label = outside if row["layer"] is None else f"layer {row['layer']}"
            within = f", within {row['largest_error']:.1e}" if row["agreed"] else ""
            yield f"  {label:<9} {row['agreed']} of {row['values']} values agree{within}"
        yield (
            f"  logits    {self.unfused_error:.1e} step by step, {self.fused_error:.1e} fused; "
            f"the gate is {self.gate.logits:.1e}"
        )
        if self.blame:
            yield from self._divergence(self.blame)
            if self.unfused_error <= self.gate.logits:
                yield "not verified: the logits agree, but other weights or tokens may show this"
        elif self.passed:
            if any(row["agreed"] < row["values"] for row in self._layers()):
                yield "the other values are not formed in transformers, but lead to its logits"
            yield "verified: the spec agrees with transformers"
        else:
            yield "the steps agree, but the fused task graph misses the gate: a fault in mpkspec"

    def __str__(self) -> str:
        return "\n".join(self._lines())
