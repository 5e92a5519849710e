"""Decides which step to blame once the logits, or some value before them, are known to differ."""

import math
from dataclasses import dataclass, replace

from mpkspec.ir.values import Value
from mpkspec.tools.verify.gate import Gate
from mpkspec.tools.verify.matching import Matching, weighing_route, weight_of
from mpkspec.tools.verify.observed import Readings
from mpkspec.tools.verify.sketch import error, error_but_for_scale

_JUMP = 10  # a step that multiplies the error by this much is doing more than rounding
_ROUNDING = 1e-6
_MARGIN = 3  # times a value's tolerance, since its error is only an estimate


@dataclass(frozen=True)
class Blame:
    value: Value
    error: float  # infinite where there is nothing to measure against, or a NaN
    against: str
    last_agreed: Value | None
    notes: tuple[str, ...] = ()


def _named(value: Value) -> str:
    return f"`{value.name}` ({value.origin})"


class _Search:
    def __init__(self, matching: Matching, gate: Gate, last: Value) -> None:
        """`last` is known to differ."""
        self.matching, self.gate, graph = matching, gate, matching.graph
        self.place = {value: place for place, value in enumerate(graph.definitions)}
        self.agreed = {v for v, distance in matching.errors.items() if distance <= gate.of(v)}
        # A value that transformers never forms is harmless if its readers agree again. So only
        # those are suspect that reach it through values which all differ.
        self.suspects = self.differing_up_to(last)
        self.read_by_suspects = {v for suspect in self.suspects for v in matching.inputs(suspect)}
        # Even a suspect may be such a value, unless transformers has something else in its place.
        self.certain = next(filter(matching.counterpart, self.suspects), last)
        self.first = next(iter(self.differing_up_to(self.certain)))

    def differing_up_to(self, last: Value) -> dict[Value, None]:
        """In the order of the steps."""
        found = {last}
        for value in reversed(self.place):
            if value in found:
                found.update(v for v in self.matching.inputs(value) if v not in self.agreed)
        return {value: None for value in self.place if value in found}

    def equals(self, value: Value, theirs: Readings) -> bool:
        return error(self.matching.ours[value], theirs) <= self.gate.of(value)

    def value_equal_to(self, theirs: Readings) -> Value | None:
        agreed = (value for value in self.matching.errors if value in self.agreed)
        return next((value for value in agreed if self.equals(value, theirs)), None)

    def blame(self, value: Value, *notes: str, agreed: Value | None = None) -> Blame:
        nearest = self.matching.errors.get(value, math.inf), "the nearest tensor"
        distance, against = self.matching.counterpart(value) or nearest
        earlier = {v for v in self.agreed if self.place[v] < self.place[value]}
        earlier -= self.matching.stored
        candidates = earlier.intersection(self.matching.inputs(value)) or earlier
        agreed = agreed or max(candidates, key=self.place.__getitem__, default=None)
        if (call := self.matching.calls.get(value)) and call.settings:
            settings = ", ".join(f"{key} = {number:g}" for key, number in call.settings.items())
            notes = (*notes, f"transformers gives {call.name} {settings}")
        for source in self.matching.inputs(value):
            if source.op == "experts" and (factor := self.matching.factors.get(source)):
                notes = (*notes, f"transformers multiplies {_named(source)} by {factor:.4g}")
        return Blame(value, distance, against, agreed, notes)

    def is_only_reworked(self, value: Value, theirs: Readings) -> bool:
        """Whether the value is `theirs`, or comes from that alone by expressions."""
        while not self.equals(value, theirs):
            if (
                value.op not in ("expression", "share")
                or len(inputs := self.matching.inputs(value)) != 1
            ):
                return False
            value = inputs[0]
        return True

    def misplaced_norm(self) -> Blame | None:
        """A norm that comes too late is to blame, though the steps before it differ first."""
        for norm in self.matching.calls:
            weight, is_unread = weight_of(self.matching.graph, norm), norm not in self.matching.ours
            if not weight or weight.role != "scale" or not (is_unread or norm in self.suspects):
                continue
            for source, theirs in self.matching.given(norm):
                if not is_unread and self.is_only_reworked(source, theirs):
                    continue
                if right := self.value_equal_to(theirs):
                    here = "nothing reads its result" if is_unread else f"it has {_named(source)}"
                    note = f"transformers applies this norm to {_named(right)}, but here {here}"
                    return self.blame(norm, note, agreed=right)
        return None

    def wrong_input(self) -> Blame | None:
        """A step reads a value that transformers also has, but does not use there."""
        for value in sorted(self.matching.calls, key=self.place.__getitem__):
            if self.place[value] > self.place[self.first]:
                break
            for source, theirs in self.matching.given(value):
                feeds_a_suspect = source in self.agreed and source in self.read_by_suspects
                if not feeds_a_suspect or self.equals(source, theirs):
                    continue
                if right := self.value_equal_to(theirs):
                    note = f"transformers gives this step {_named(right)}, not {_named(source)}"
                    return self.blame(value, note, agreed=right)
                if source.op in ("expression", "share"):
                    note = f"transformers does more to this value before {_named(value)} reads it"
                    return self.blame(source, note)
                note = f"transformers does more to {_named(source)} first: a step may be missing"
                return self.blame(value, note, agreed=source)
        return None

    def repeated_slice(self) -> Blame | None:
        """A slice that repeats an earlier layer's columns seems to agree, but is to blame."""
        definitions = self.matching.graph.definitions
        for value in (v for v in self.matching.inputs(self.first) if v.op == "slice"):
            earliest = next(v for v in definitions if definitions[v] is definitions[value])
            if earliest.origin.layer != value.origin.layer:
                notes = (
                    f"layer {earliest.origin.layer} takes the same columns",
                    f"the error is that of {_named(self.first)}, the first to show it",
                )
                return replace(self.blame(self.first), value=value, last_agreed=None, notes=notes)
        return None

    def start_of_drift(self) -> Value:
        """A small mistake may stay within the tolerance for some steps."""
        errors, value = self.matching.errors, self.first
        while inputs := self.matching.inputs(value):
            worst = max(inputs, key=errors.__getitem__)
            if errors[value] > _JUMP * max(errors[worst], _ROUNDING / _JUMP):
                return value
            if errors[worst] < _ROUNDING or worst not in self.agreed:
                break
            value = worst
        return self.first

    def first_that_differs(self) -> Blame:
        matching = self.matching
        if (value := self.start_of_drift()) is not self.first:
            note = f"the error starts here, and passes the tolerance at {_named(self.first)}"
            return self.blame(value, note)
        if value in matching.other_experts:
            return self.blame(value, "transformers chooses other experts, and not by a near tie")
        if route := weighing_route(matching.graph, value):
            note = "the experts and their results agree, but transformers weighs them otherwise"
            distance = matching.errors[value]
            return replace(self.blame(route, note), error=distance)
        if value in self.agreed:
            note = "transformers has this value too, but not as its logits: a step may be missing"
            return self.blame(value, note)
        if value.origin != self.certain.origin and value.op != "route":
            note = f"if transformers never forms this value, look as far as {_named(self.certain)}"
            return self.blame(value, note)
        return self.blame(value)


def hidden_difference(matching: Matching, gate: Gate) -> Value | None:
    """A step that differs although the logits agree, as when a later weight is all zeros."""
    errors = matching.errors
    differing = [value for value in errors if errors[value] > gate.of(value)]
    for value in differing:
        if (call := matching.calls.get(value)) and any(s.width == value.size for s in call.output):
            distance = error_but_for_scale(matching.ours[value], call.output)
            if min(distance, errors[value]) > _MARGIN * gate.of(value):
                return value
    agreeing_layers = {v.origin.layer for v in errors.keys() - differing - matching.stored}
    return next((value for value in differing if value.origin.layer not in agreeing_layers), None)


def locate(matching: Matching, gate: Gate, last: Value) -> Blame:
    search = _Search(matching, gate, last)
    special = search.misplaced_norm() or search.wrong_input() or search.repeated_slice()
    return special or search.first_that_differs()
