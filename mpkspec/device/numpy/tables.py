"""Builds each step's tables from the commands, and ends the step. cuda/step/ is the twin."""

import numpy as np

from mpkspec.device.commands import COUNTER_WRAP, Rings
from mpkspec.ir import step_tables as records
from mpkspec.ir.bucket import BUCKET_NAMES
from mpkspec.ir.layout import MAX_SEQUENCES, PIECE_ROWS
from mpkspec.ir.program import Program
from mpkspec.ir.step_tables import COMMAND_SLOTS, COMMAND_STEPS, COMMANDS_AHEAD, NOTHING
from mpkspec.ir.values import Array


def _pieces(
    chunks: Array, decode_parts: int, by_row: bool = False
) -> tuple[list[tuple[int, ...]], int]:
    """Attention's Piece records, and how many are for prefill. Those come first; longest first."""
    fields = chunks[["slot", "first_row", "rows", "position"]].tolist()
    first_new = {slot: position for slot, _, _, position in fields}
    if by_row:
        fields = [(slot, row + i, 1, at + i) for slot, row, rows, at in fields for i in range(rows)]
    contexts = sum(position + 1 for _, _, rows, position in fields if rows == 1)
    part_tokens = max(records.LEAST_PART_TOKENS, contexts // max(1, decode_parts) + 1)
    prefill, decode, first_part = [], [], 0
    for slot, first_row, rows, position in fields:
        if rows == 1:
            parts = max(1, (position + 1) // part_tokens)
            for part in range(parts):
                piece = first_row, 1, position, slot, first_new[slot], part, parts, first_part
                decode.append(((position + 1) // parts, piece))
            first_part += parts if parts > 1 else 0  # only a split context has partial results
            continue
        for skipped in range(0, rows, PIECE_ROWS):
            own = min(rows - skipped, PIECE_ROWS)
            piece = first_row + skipped, own, position + skipped, slot, position, 0, 1, first_part
            prefill.append((position + skipped + own, piece))
    in_order = (sorted(kind, key=lambda entry: -entry[0]) for kind in (prefill, decode))
    return [piece for kind in in_order for _, piece in kind], len(prefill)


class Planner:
    """The state that a device keeps from step to step, but for the pages themselves."""

    def __init__(self, rings: Rings, page_groups: int) -> None:
        self.rings = rings
        self.sequences = np.zeros(MAX_SEQUENCES, records.SEQUENCE.dtype)
        self.page_tables = np.full((MAX_SEQUENCES * page_groups, 0), NOTHING, np.uint32)
        self.command, self.step, self.serial = int(rings.written[0]), 0, 0

    def _apply(self, command: Array) -> None:
        admissions = command["admission"][: command["head"]["admissions"]]
        self.sequences[admissions["slot"]] = admissions
        grants = command["grant"][: command["head"]["grants"]]
        self.page_tables[grants["table"], grants["index"]] = grants["page"]

    def _fill_rows(self, command: Array, tables: Array, chunk: Array) -> None:
        slot, first_row, count, position, first_token, first_output, outputs, options, result = (
            chunk.item()
        )
        sequence, rows = self.sequences[slot], tables["row"][first_row:][:count]
        is_given = first_token != NOTHING
        rows["token"] = command["token"][first_token:][:count] if is_given else sequence["token"]
        rows["position"], rows["slot"] = position + np.arange(count), slot
        rows["ends_prefill"][-1] = count > 1
        own, numbers = tables["output"][first_output:][:outputs], np.arange(outputs)
        own["sampling"], own["row"] = sequence["sampling"], first_row + count - outputs + numbers
        own["position"] = position + count - outputs + numbers + 1
        earlier_steps_outputs = self.step * int(tables["head"]["outputs"])
        first = self.command % COMMANDS_AHEAD * MAX_SEQUENCES + earlier_steps_outputs
        own["logits_row"] = first + first_output + numbers
        own["options"], own["slot"], own["result"] = options, slot, result
        if options & records.SCORES_PROMPT:
            own["next_token"] = command["token"][first_token + count + 1 - outputs :][:outputs]

    def _plan_step(self, command: Array, tables: Array, decode_parts: int, is_round: bool) -> None:
        if self.step == 0:
            self._apply(command)
        self.serial = (self.serial + 1) % COUNTER_WRAP
        first_result = (self.command % COMMAND_SLOTS * COMMAND_STEPS + self.step) * MAX_SEQUENCES
        rows = outputs = chunks = 0
        orders = command["order"][: command["head"]["orders"]].tolist()
        for result, (slot, count, first_token, own_outputs, options) in enumerate(
            orders, first_result
        ):
            sequence = self.sequences[slot]
            has_just_ended = (int(sequence["ended_serial"]) + 1) % COUNTER_WRAP == self.serial
            if sequence["has_ended"] and (is_round or not has_just_ended):
                self.rings.results.flat[result] = records.TOKEN_DROPPED
                continue
            takes_given = self.step == 0 or options & records.RETURNS_LOGITS
            given = first_token + self.step if takes_given and first_token != NOTHING else NOTHING
            where = slot, rows, count, sequence["position"], given
            tables["chunk"][chunks] = *where, outputs, own_outputs, options, result
            sequence["position"] += count
            sequence["planned_row"], sequence["planned_serial"] = rows, self.serial
            rows, outputs, chunks = rows + count, outputs + own_outputs, chunks + 1
        by_row = is_round and records.attends_by_row(rows, decode_parts)
        pieces, prefill = _pieces(tables["chunk"][:chunks], decode_parts, by_row)
        tables["head"] = rows, outputs, chunks, self.serial, prefill, len(pieces) - prefill
        if pieces:
            tables["piece"][: len(pieces)] = pieces
        for chunk in tables["chunk"][:chunks]:
            self._fill_rows(command, tables, chunk)

    def plan(self, program: Program) -> Array:
        """The next step's tables. They have no rows unless the next command is for this bucket."""
        bucket, decode_parts = program.bucket, program.plan.decode_parts
        tables = np.zeros((), records.step_record(bucket.rows, decode_parts).dtype)
        while not tables["head"]["rows"] and self.command != self.rings.written[0]:
            command = self.rings.commands[self.command % COMMAND_SLOTS]
            if BUCKET_NAMES[command["head"]["bucket"]] != bucket.name:
                break
            self._plan_step(command, tables, decode_parts, bucket.verifies)
            self.step = (self.step + 1) % int(command["head"]["steps"])
            self.command = (self.command + (not self.step)) % COUNTER_WRAP
        return tables

    def advance(self, tables: Array, following: Array, tokens: list[int | None]) -> None:
        for chunk in tables["chunk"][: tables["head"]["chunks"]]:
            sequence, result = self.sequences[chunk["slot"]], records.TOKEN_NONE
            if chunk["outputs"] and not chunk["options"] & records.CHOOSES_NOTHING:
                token = tokens[chunk["first_output"]]
                result = records.TOKEN_NAN if token is None else token
                sequence["token"] = token or 0
                if not sequence["has_ended"] and (token is None or token in sequence["stop_token"]):
                    sequence["has_ended"], sequence["ended_serial"] = 1, tables["head"]["serial"]
                if sequence["planned_serial"] != tables["head"]["serial"]:
                    following["row"]["token"][sequence["planned_row"]] = sequence["token"]
            self.rings.results.flat[chunk["result"]] = result
