"""A model of a step's time. The scheduler goes by it, never by a clock, so that a call repeats."""

from dataclasses import dataclass

import numpy as np

from mpkspec.ir.bucket import ROUNDS
from mpkspec.ir.cost import cached_token_bytes, fixed_state_bytes, floor_bytes, row_flops
from mpkspec.ir.expr import Dot, walk
from mpkspec.ir.graph import Graph
from mpkspec.ir.step_tables import COMMAND_STEPS

_COMMAND_S = 6e-3  # long enough for the host to write the next, and short enough to let others in
_LEAST_STEP_S = 100e-6
_MIXED_STEP_S = 46e-3  # the longest that a prompt may keep the decoding sequences waiting
_ROWS_GRAIN = 256  # that a matmul takes together
_LEAST_MATMUL_S = 5e-6  # with its share of the hand-offs
_ROUND_FACTOR = 1.04  # by which a round is slower than a plain step of as many rows
_CPU_ROWS_FACTOR = 2.5  # by which a matmul of a few rows is slower there than one of a single row


@dataclass(frozen=True)
class StepCosts:
    weights_s: float  # to read those that one row uses
    cached_token_s: float  # to read one token's state
    row_s: float  # of a row's matmuls
    attended_token_s: float  # of a prompt row's attention to one token
    fixed_state_s: float = 0  # to read and write a sequence's

    @staticmethod
    def of(graph: Graph, bytes_a_second: float, flops: float) -> "StepCosts":
        matmul_flops, attention_flops = row_flops(graph)
        return StepCosts(
            floor_bytes(graph, 0) / bytes_a_second,
            sum(cached_token_bytes(graph).values()) / bytes_a_second,
            matmul_flops / flops,
            attention_flops / flops,
            fixed_state_bytes(graph) / bytes_a_second,
        )

    def command_steps(self, context_tokens: int) -> int:
        """How many decoding steps to order at once, for sequences with so many between them."""
        step_s = max(_LEAST_STEP_S, self.weights_s + context_tokens * self.cached_token_s)
        return max(1, min(COMMAND_STEPS, round(_COMMAND_S / step_s)))

    def mixed_step_rows(self, decoding: int, context_tokens: int, position: int) -> int:
        """The most rows in a step in which so many decode, and a prompt goes on from `position`.

        However slow the decoding rows are, prompts get some rows too.
        """
        spare_s = (
            _MIXED_STEP_S - context_tokens * self.cached_token_s - decoding * self.fixed_state_s
        )
        row_s = self.row_s + (position + 2 * _ROWS_GRAIN) * self.attended_token_s
        rows = int(spare_s / max(row_s, 1e-9)) // _ROWS_GRAIN * _ROWS_GRAIN
        return max(rows, (decoding // _ROWS_GRAIN + 1) * _ROWS_GRAIN, decoding + _ROWS_GRAIN // 2)


class _PassCosts:
    """Of one pass through a graph, for sequences that all decode."""

    def __init__(self, graph: Graph, bytes_a_second: float, flops: float, on_cpu: bool) -> None:
        self.step, most_rows = StepCosts.of(graph, bytes_a_second, flops), max(ROUNDS.values())
        known = [1, 4, 16, most_rows]  # more rows choose more experts
        sizes = [floor_bytes(graph, 0, rows) - rows * fixed_state_bytes(graph) for rows in known]
        matrices = {n.tensor for n in walk(*graph.definitions.values()) if isinstance(n, Dot)}
        weights_s = np.interp(range(most_rows + 1), known, sizes) / bytes_a_second
        if on_cpu:
            weights_s[2:] *= _CPU_ROWS_FACTOR
        self._weights_s = np.maximum(weights_s, len(matrices) * _LEAST_MATMUL_S).tolist()

    def seconds(self, sequences: int, rows: int, context: int) -> float:
        step = self.step
        state_s = context * step.cached_token_s + sequences * step.fixed_state_s
        return float(self._weights_s[rows] + rows * step.row_s + state_s)


class RoundCosts:
    """For sequences that all decode. `context` counts the tokens of all."""

    def __init__(
        self, graph: Graph, draft_passes: list[Graph], rates: tuple[float, float], on_cpu: bool
    ) -> None:
        """The last of a drafter's passes is in every step."""
        self._model = _PassCosts(graph, *rates, on_cpu)
        self._passes = [_PassCosts(own, *rates, on_cpu) for own in draft_passes]

    def step_s(self, sequences: int, context: int) -> float:
        passes = self._model, *self._passes[-1:]
        return _LEAST_STEP_S + sum(own.seconds(sequences, sequences, context) for own in passes)

    def round_s(self, sequences: int, rows: int, context: int) -> float:
        passes_s = sum(
            own.seconds(sequences, rows, context) for own in (self._model, *self._passes)
        )
        commit_s = sequences * self._model.step.fixed_state_s / 2  # it reads the state once more
        return _ROUND_FACTOR * (_LEAST_STEP_S + passes_s) + commit_s
