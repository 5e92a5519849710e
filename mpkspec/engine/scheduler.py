"""Decides what each step holds. It is plain single-threaded Python, and never reads a clock to decide.

There is no phase of prefill or of decoding: a step gives each sequence a number of rows. Commands
are written ahead of the device, each as an earlier one finishes, from the results up to then.
"""

import time
from collections import deque
from collections.abc import Iterable

from mpkspec.device.backend import Backend
from mpkspec.device.commands import Admission, Command, Order, StepResult
from mpkspec.engine.admission import Residents
from mpkspec.engine.costs import StepCosts
from mpkspec.engine.pages import PagePool
from mpkspec.engine.request import NanError, Request, Sequence
from mpkspec.errors import InputError, format_bytes
from mpkspec.ir.bucket import DECODE, LONG
from mpkspec.ir.layout import MAX_SEQUENCES
from mpkspec.ir.step_tables import COMMANDS_AHEAD, TOKEN_DROPPED, TOKEN_NAN, TOKEN_NONE

Shares = dict[Sequence, int]  # the rows that each has in a step


def _returns_logits(sequence: Sequence) -> bool:
    return bool(sequence.request.logits) and sequence.planned == sequence.next_logits


class Scheduler:
    def __init__(self, backend: Backend) -> None:
        self.backend, plan = backend, backend.lowered.plan
        self.costs = StepCosts.of(plan.graph.source, *backend.rates)
        self.pool = PagePool(plan.page_windows, backend.most_rows)
        self.residents = Residents(self.pool, self._note)
        self.unfinished: deque[list[Sequence]] = deque()  # those of each command's orders
        self.steps = 0  # whose results have been taken

    def _note(self, sequence: Sequence, event: str) -> None:
        if self.backend.recorder:
            self.backend.recorder.note(sequence.number, event)

    def end(self, sequence: Sequence, event: str, error: Exception | None = None) -> None:
        if not sequence.has_ended:
            sequence.error, sequence.has_ended = error, True
            self._note(sequence, event)

    # ---- Arrivals

    def _buckets_for(self, requests: list[Request]) -> list[str]:
        """Those that these are sure to need, or with company may need."""
        backend, residents = self.backend, self.residents
        names = [request.logits.bucket for request in requests if request.logits]
        rows = [r.logits.first if r.logits else len(r.prompt) for r in requests]
        if len(requests) > 1 or residents.running or residents.waiting or requests[0].continues:
            most = backend.bucket_for(sum(rows) + len(residents.running)).rows
            names += [b.name for b in backend.buckets.values() if 1 < b.rows <= most]
        else:
            pieces = min(rows[0], backend.most_rows), rows[0] % backend.most_rows
            names += [backend.bucket_for(piece).name for piece in pieces if piece]
        for request in (r for r in requests if not r.logits):
            ends = len(request.prompt) - 1, request.cached_tokens - 1
            names += [backend.bucket_for(1, position).name for position in ends]
        return names

    def add(self, sequences: list[Sequence]) -> None:
        """Compiles and allocates what they need. One that could never fit fails alone."""
        backend, requests = self.backend, [sequence.request for sequence in sequences]
        backend.prepare(*self._buckets_for(requests), logits=any(r.logits for r in requests))
        most_pages = backend.most_pages()
        for sequence in sequences:
            self._note(sequence, "queued")
            if (pages := self.pool.most_needed(sequence.request.cached_tokens)) <= most_pages:
                self.residents.waiting.append(sequence)
                continue
            needed, free = (format_bytes(n * backend.page_bytes) for n in (pages, most_pages))
            what = f"a KV cache of {sequence.request.max_length:,} tokens would take {needed}"
            self.end(sequence, "failed", InputError(f"{what}, but {backend.describe_room(free)}"))
        longest = max((s.request.max_length for s in self.residents.waiting), default=0)
        self.pool.grow_to(backend.reserve(min(self.residents.wanted_pages(), most_pages), longest))

    # ---- Commands

    def _prompt_rows(self, sequence: Sequence, most_rows: int, most_outputs: int) -> int:
        rows, logits = min(sequence.rows_left, most_rows), sequence.request.logits
        if not logits:
            return rows if most_outputs else min(rows, sequence.rows_left - 1)
        if _returns_logits(sequence):
            return min(rows, logits.rows, most_outputs)
        return min(rows, sequence.next_logits - sequence.planned)

    def _share_rows(self) -> Shares:
        """A row for each sequence that decodes, and then prompts in the order of their arrival."""
        running = self.residents.running
        shares = {s: 1 for s in running if s.rows_left == 1 and not s.request.logits}
        prompts = [s for s in running if s not in shares and s.rows_left]
        most_rows = self.backend.most_rows
        if shares and prompts:
            context = sum(sequence.planned for sequence in shares)
            capped = self.costs.mixed_step_rows(len(shares), context, prompts[0].planned)
            most_rows = min(most_rows, capped)
        rows, outputs = len(shares), len(shares)
        for sequence in prompts:
            if (own := self._prompt_rows(sequence, most_rows - rows, MAX_SEQUENCES - outputs)) > 0:
                shares[sequence], rows = own, rows + own
                outputs += self._outputs(sequence, own)
        return shares

    @staticmethod
    def _outputs(sequence: Sequence, rows: int) -> int:
        if sequence.request.logits:
            return rows * _returns_logits(sequence)
        return int(rows == sequence.rows_left)

    def _bucket(self, shares: Shares) -> str:
        backend, first = self.backend, next(iter(shares))
        bucket = backend.bucket_for(sum(shares.values()), first.planned)
        for sequence in shares:
            if (logits := sequence.request.logits) and _returns_logits(sequence):
                asked = backend.buckets[logits.bucket]
                bucket = asked if asked.rows >= bucket.rows else bucket
        return bucket.name

    def _steps(self, shares: Shares, bucket: str) -> int:
        """Several, where the next steps would be just like this one."""
        first, running = next(iter(shares)), self.residents.running
        if any(s.request.logits for s in running):
            # The device keeps few steps' logits, and only with one row are they few enough.
            repeats = bucket in (DECODE, LONG) and len(running) == 1 and _returns_logits(first)
            if not (repeats and first.request.logits and first.request.logits.rows == 1):
                return 1
        elif any(s.rows_left > 1 for s in running):
            return 1
        steps = self.costs.command_steps(sum(sequence.planned for sequence in shares))
        if bucket == DECODE and first.planned < self.backend.long_from:
            steps = min(steps, self.backend.long_from - first.planned)
        return min(steps, *(s.request.cached_tokens - s.planned for s in shares))

    def _has_pages(self, shares: Shares, steps: int) -> bool:
        lacking = sum(self.pool.lacking(s, s.planned + rows * steps) for s, rows in shares.items())
        while lacking > self.pool.free and self.residents.evict_one_kept():
            pass
        return lacking <= self.pool.free

    def _order(self, sequence: Sequence, rows: int, command: Command) -> None:
        request, slot, start = sequence.request, sequence.slot, sequence.planned
        assert slot is not None
        if not sequence.is_on_device:
            command.admissions.append(Admission(slot, start, request.sampling, request.stop_tokens))
        end = start + rows * command.steps
        if self.pool.lacking(sequence, end):
            command.grants += ((slot, *entry) for entry in self.pool.grant(sequence, end))
        outputs, given = self._outputs(sequence, rows), sequence.tokens[start:end]
        returns_logits = bool(request.logits and outputs)
        command.orders.append(
            Order(slot, rows, given, outputs, returns_logits, sequence.number, start)
        )
        sequence.awaited += 0 if request.logits else outputs * command.steps
        sequence.is_on_device, sequence.planned = True, end
        sequence.commands += 1

    def _next_command(self) -> tuple[Command, Shares] | None:
        residents = self.residents
        residents.retire_ended()
        if self.unfinished and all(sequence.has_ended for sequence in residents.running):
            return None  # so that what an earlier call left has no bearing on the next
        residents.admit()
        while shares := self._share_rows():
            for sequence in shares:
                self.pool.slide(sequence, sequence.planned)
            bucket = self._bucket(shares)
            for steps in dict.fromkeys((self._steps(shares, bucket), 1)):
                if self._has_pages(shares, steps):
                    return Command(bucket, steps), shares
            if self.unfinished:  # which may end some sequence, and must end before one is preempted
                return None
            residents.preempt_youngest()
        return None

    def _drop_cancelled(self) -> None:
        residents = self.residents
        for sequence in [s for s in (*residents.running, *residents.waiting) if s.is_cancelled]:
            self.end(sequence, "cancelled")
        if any(sequence.has_ended for sequence in residents.waiting):
            residents.waiting = deque(s for s in residents.waiting if not s.has_ended)

    def send_commands(self) -> None:
        if len(self.unfinished) < COMMANDS_AHEAD:
            self._drop_cancelled()
        while len(self.unfinished) < COMMANDS_AHEAD and (planned := self._next_command()):
            command, shares = planned
            for sequence, rows in shares.items():
                self._order(sequence, rows, command)
            self.unfinished.append(list(shares))
            self.backend.submit(command)

    # ---- Results

    def take(self, result: StepResult) -> None:
        sequences, now_s, first_output = self.unfinished[0], time.perf_counter(), 0
        for sequence, order, token in zip(sequences, result.orders, result.tokens, strict=True):
            sequence.commands -= result.is_last
            if token == TOKEN_DROPPED:
                continue
            if order.returns_logits:
                sequence.logits.append(result.logits[first_output:][: order.outputs])
                sequence.experts.append(result.experts[order.slot])
            first_output += order.outputs
            if sequence.has_ended:
                continue
            sequence.cached += order.rows
            if token == TOKEN_NAN:
                self.end(sequence, "failed", NanError(len(sequence.tokens)))
            elif token != TOKEN_NONE:
                sequence.awaited -= 1
                sequence.times_s.append(now_s)
                sequence.tokens.append(token)
                if len(sequence.times_s) == 1:
                    self._note(sequence, "first_token")
            if sequence.is_complete:
                self.end(sequence, "finished")
        if result.is_last:
            self.unfinished.popleft()
        self.steps += 1

    def start_over(self, failed: Iterable[Sequence] = (), error: Exception | None = None) -> None:
        """After a step has failed or been interrupted. The others are computed again."""
        for sequence in self.residents.running:
            if sequence.is_complete:
                self.end(sequence, "finished")
        for sequence in failed:
            self.end(sequence, "failed", error)
        self.unfinished.clear()
        self.residents.start_over()
        self.backend.reset()
