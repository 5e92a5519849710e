"""What a device does in a round of speculation, beside the model. cuda/draft/ is the twin."""

import numpy as np

from mpkspec.device.numpy.sampler import Sampler
from mpkspec.device.numpy.tables import Planner
from mpkspec.ir import drafting
from mpkspec.ir.drafting import HISTORY_TOKENS, REJECTED, VERDICT_KEPT, VERDICT_TOKEN
from mpkspec.ir.layout import MAX_SEQUENCES
from mpkspec.ir.step_tables import HAS_PENALTIES, TOKEN_NAN, TOKEN_NONE
from mpkspec.ir.values import Array


def drafts_up_to(tables: Array, row: int) -> Array:
    """The drafted tokens of the row's sequence, up to and including the row's own."""
    rows = tables["row"][: row + 1]
    return np.asarray(rows["token"][rows["slot"] == rows["slot"][row]][1:])


class Rounds:
    def __init__(self, planner: Planner, sampler: Sampler) -> None:
        self._planner, self._sampler = planner, sampler
        self.histories: dict[int, Array] = {}  # by slot
        self.forced_tokens = 0

    def look_up(self, rows: Array) -> Array:
        """The drafts for a chunk's Row records."""
        if len(rows) == 1:
            return np.zeros(0, np.uint32)
        end = int(rows["position"][0]) + 1
        positions = np.arange(max(0, end - HISTORY_TOKENS), end)
        tokens = self.histories[int(rows["slot"][0])][positions % HISTORY_TOKENS]
        return drafting.look_up(tokens, len(rows) - 1)

    def _kept(self, chosen: Array, drafts: Array, stop_tokens: Array) -> tuple[int, bool]:
        """How many of a chunk's rows count, and whether the last of those ends its sequence."""
        stops = (chosen < 0) | np.isin(chosen, stop_tokens)
        agrees = chosen[:-1] == drafts
        if self.forced_tokens:
            agrees = np.arange(1, len(chosen)) < self.forced_tokens
        last = int(np.argmin(np.append(agrees, False) & ~stops))
        return last + 1, bool(stops[last])

    def accept(self, tables: Array, tokens: Array, moves_on: bool) -> Array:
        """Takes each row's token, or -1 for a NaN. Gives the verdicts."""
        verdicts = np.full((len(tokens), drafting.VERDICT_COLUMNS), REJECTED, np.float32)
        for chunk in tables["chunk"][: tables["head"]["chunks"]]:
            slot, first, rows, position = chunk[["slot", "first_row", "rows", "position"]].item()
            sequence, chosen = self._planner.sequences[slot], tokens[first:][:rows].astype(np.int64)
            drafts = tables["row"]["token"][first + 1 : first + rows]
            kept, stops = self._kept(chosen, drafts, sequence["stop_token"])
            verdicts[first : first + kept, VERDICT_TOKEN] = chosen[:kept]
            verdicts[first, VERDICT_KEPT] = kept
            if not moves_on:
                continue
            new = np.maximum(chosen[:kept], 0)
            if slot in self.histories:
                self.histories[slot][(position + 1 + np.arange(kept)) % HISTORY_TOKENS] = new
            if chunk["options"] & HAS_PENALTIES:
                np.add.at(self._sampler.penalties[slot]["word"], new, 1)
            sequence["token"], sequence["position"] = new[-1], position + kept
            if stops:
                sequence["has_ended"], sequence["ended_serial"] = 1, tables["head"]["serial"]
        return verdicts

    def report(self, tables: Array, verdicts: Array) -> None:
        results = self._planner.rings.results.reshape(-1, MAX_SEQUENCES)
        steps, orders = np.divmod(
            tables["chunk"]["result"][: tables["head"]["chunks"]], MAX_SEQUENCES
        )
        tokens = np.where(verdicts < 0, TOKEN_NAN, verdicts.astype(np.int64))
        results[steps[0] + 1, : len(tokens)] = np.where(verdicts == REJECTED, TOKEN_NONE, tokens)
        results[steps[0], orders] = TOKEN_NONE
