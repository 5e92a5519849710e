"""Decides what each step holds. It is single-threaded Python, and no decision reads a clock.

There is no phase of prefill or of decoding: a step gives each sequence a number of rows. Commands
are written ahead of the device, each as an earlier one finishes, from the results up to then.
"""

from collections import deque

from mpkspec.device.backend import Backend
from mpkspec.device.commands import Admission, Command, Order, StepResult
from mpkspec.device.sampling_rings import LateMaskError
from mpkspec.engine.admission import Residents
from mpkspec.engine.costs import StepCosts
from mpkspec.engine.masks import Masks
from mpkspec.engine.pages import PagePool
from mpkspec.engine.request import Request, Sequence
from mpkspec.engine.results import Results
from mpkspec.engine.speculation import PLAIN_STEPS, Speculation
from mpkspec.errors import InputError, RunError, format_bytes
from mpkspec.ir.bucket import DECODE, LONG
from mpkspec.ir.layout import MAX_SEQUENCES, PAGE_TOKENS
from mpkspec.ir.penalties import penalties_table
from mpkspec.ir.step_tables import COMMANDS_AHEAD, HAS_MASK, SCORES_PROMPT

Shares = dict[Sequence, int]  # the rows that each has in a step


def _returns_logits(sequence: Sequence) -> bool:
    """Or scores them, in its next rows."""
    return sequence.is_forced and sequence.planned == sequence.next_logits


def _has_grammar(shares: Shares) -> bool:
    return any(sequence.request.grammar is not None for sequence in shares)


class Scheduler:
    def __init__(self, backend: Backend) -> None:
        self.backend, plan = backend, backend.lowered.plan
        self.costs = StepCosts.of(plan.graph.source, *backend.rates)
        self.pool = PagePool(plan.page_windows, backend.most_rows, plan.fixed_pages)
        self.residents = Residents(self.pool, self._note)
        self.masks = Masks(backend, self.end)
        self.speculation = Speculation(backend) if backend.lowered.drafter else None
        self._results = Results(self.end, self._note, self.speculation)
        self.unfinished: deque[list[Sequence]] = deque()  # those of each command's orders
        self.steps = 0  # whose results have been taken
        self.failures = 0  # of steps
        self._unended: dict[Sequence, None] = {}  # oldest first; no interruption loses one of these

    @property
    def has_work(self) -> bool:
        return bool(self._unended or self.unfinished)

    def _note(self, sequence: Sequence, event: str) -> None:
        if self.backend.recorder:
            self.backend.recorder.note(sequence.number, event)

    def end(self, sequence: Sequence, event: str, error: Exception | None = None) -> None:
        if not sequence.has_ended:
            sequence.error, sequence.has_ended = error, True
            self._note(sequence, event)
        self._unended.pop(sequence, None)

    # ---- Arrivals

    def _buckets_for(self, requests: list[Request]) -> list[str]:
        """Those that these are sure to need, or with company may need."""
        backend, others = self.backend, sum(not s.is_cancelled for s in self._unended)
        names = [request.logits.bucket for request in requests if request.logits]
        rows = [r.logits.first if r.logits else len(r.prompt) for r in requests]
        may_reuse = requests[0].shares_prefix and (self.residents.running or self.pool.cache.pages)
        if len(requests) > 1 or others or may_reuse:
            most = backend.bucket_for(sum(rows) + others).rows
            names += [b.name for b in backend.buckets.values() if 1 < b.rows <= most]
        else:
            pieces = min(rows[0], backend.most_rows), rows[0] % backend.most_rows
            names += [backend.bucket_for(piece).name for piece in pieces if piece]
        for request in (r for r in requests if not r.logits):
            ends = len(request.prompt) - 1, request.cached_tokens - 1
            names += [backend.bucket_for(1, position).name for position in ends]
        return names

    def prepare(self, requests: list[Request]) -> None:
        """Compiles what they need."""
        self.backend.prepare(*self._buckets_for(requests), logits=any(r.logits for r in requests))
        for request in requests:
            sampled, forced = request.options(self.backend.vocabulary)
            self.backend.prepare_options(sampled | forced)

    def _refusal(self, request: Request, most_pages: int) -> str | None:
        backend = self.backend
        if problem := request.problem(backend.vocabulary):
            return problem
        if request.logits and request.logits.bucket not in backend.buckets:
            return f"{backend.device_name} has no room for steps of `{request.logits.bucket}`"
        if (pages := self.pool.most_needed(request.cached_tokens)) <= most_pages:
            return None
        needed, free = (format_bytes(n * backend.page_bytes) for n in (pages, most_pages))
        what = f"a KV cache of {request.max_length:,} tokens"
        what += " and its recurrent state" * bool(self.pool.fixed_pages)
        return f"{what} would take {needed}, but {backend.describe_room(free)}"

    def add(self, sequences: list[Sequence]) -> None:
        """Allocates the pages that they need. One that could never fit fails alone."""
        backend, most_pages = self.backend, self.backend.most_pages()
        self._drop_cancelled()
        for sequence in sequences:
            self._note(sequence, "queued")
            if refusal := self._refusal(sequence.request, most_pages):
                self.end(sequence, "failed", InputError(refusal))
            elif sequence.is_complete:  # it asks for nothing
                self.end(sequence, "finished")
            else:
                sequence.options = sequence.request.options(backend.vocabulary)
                self._unended[sequence] = None
                self.residents.waiting.append(sequence)
        longest = max((s.request.max_length for s in sequences if not s.has_ended), default=0)
        pages, arriving = most_pages, [s for s in sequences if not s.has_ended]
        if self.pool.size < most_pages:
            pages = min(self.residents.wanted_pages(arriving), most_pages)
        table_tokens = max(longest, self.pool.fixed_pages * PAGE_TOKENS)  # all are of one length
        self.pool.grow_to(backend.reserve(pages, table_tokens))

    # ---- Commands

    def _prompt_rows(self, sequence: Sequence, most_rows: int, most_outputs: int) -> int:
        most_rows = min(most_rows, self.residents.prefixes.snapshots.most_rows(sequence))
        rows, logits = min(sequence.rows_left, most_rows), sequence.request.logits
        if not sequence.is_forced:
            return rows if most_outputs else min(rows, sequence.rows_left - 1)
        if _returns_logits(sequence):
            rows = min(rows, sequence.forced_end - sequence.planned, most_outputs)
            return min(rows, logits.rows) if logits else rows
        return min(rows, sequence.next_logits - sequence.planned)

    def _share_rows(self) -> Shares:
        """A row for each sequence that decodes, and then prompts in the order of their arrival."""
        shares: Shares = {}
        prompts = []
        for sequence in self.residents.ready():
            if (left := sequence.rows_left) == 1 and not sequence.is_forced:
                shares[sequence] = 1
            elif left:
                prompts.append(sequence)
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
        if sequence.is_forced:
            return rows * _returns_logits(sequence)
        return int(rows == sequence.rows_left)

    def _bucket(self, shares: Shares) -> str:
        backend, first = self.backend, next(iter(shares))
        bucket = backend.bucket_for(rows := sum(shares.values()), first.planned)
        for sequence in shares:
            if (logits := sequence.request.logits) and _returns_logits(sequence):
                asked = backend.buckets[logits.bucket]
                if asked.rows >= rows:
                    bucket, rows = asked, asked.rows
        return bucket.name

    def _steps(self, shares: Shares, bucket: str) -> int:
        """Several, where the next steps would be just like this one."""
        first, running = next(iter(shares)), self.residents.running
        steps = self.costs.command_steps(sum([sequence.planned for sequence in shares]))
        if steps == 1 or _has_grammar(shares):
            return 1
        if any(s.request.logits for s in running):
            # The device keeps few steps' logits, and only with one row are they few enough.
            repeats = bucket in (DECODE, LONG) and len(running) == 1 and _returns_logits(first)
            if not (repeats and first.request.logits and first.request.logits.rows == 1):
                return 1
        elif any(s.rows_left > 1 or s.is_forced for s in running):
            return 1
        if self.speculation:
            steps = min(steps, PLAIN_STEPS)
        if bucket == DECODE and first.planned < self.backend.long_from:
            steps = min(steps, self.backend.long_from - first.planned)
        return min(steps, *(s.cached_tokens - s.planned for s in shares))

    def _grant_pages(self, shares: Shares, command: Command) -> bool:
        """For all its steps, or else none."""
        pool, steps = self.pool, command.steps
        ends = {s: end for s, n in shares.items() if pool.lacking(s, end := s.planned + n * steps)}
        if sum(pool.lacking(*own) for own in ends.items()) > pool.free:
            return False
        # One that joins may have pages from the prefix cache, of which the device knows nothing.
        entries = [(s, pool.entries(s)) for s in shares if not s.is_on_device]
        for sequence, own in [*entries, *((s, pool.grant(s, end)) for s, end in ends.items())]:
            assert sequence.slot is not None
            command.grants += ((sequence.slot, *entry) for entry in own)
        return True

    def _slide_windows(self, shares: Shares) -> None:
        for sequence in shares:
            # A page can enter the prefix cache only once its step is known to have run.
            # And rejected drafts move a sequence back.
            may_go_back = sequence.request.shares_prefix or self.speculation
            self.pool.slide(sequence, sequence.cached if may_go_back else sequence.planned)

    def _admission(self, sequence: Sequence, slot: int) -> Admission:
        request, table = sequence.request, None
        if request.sampling.has_penalties:
            tokens, prompt = sequence.tokens, len(request.prompt)
            table = penalties_table(
                request.sampling, tokens[:prompt], tokens[prompt:], self.backend.vocabulary
            )
        return Admission(slot, sequence.planned, request.sampling, request.stop_tokens, table)

    def _order(self, sequence: Sequence, rows: int, command: Command) -> None:
        slot, start = sequence.slot, sequence.planned
        assert slot is not None
        if not sequence.is_on_device:
            command.admissions.append(self._admission(sequence, slot))
        end = start + rows * command.steps
        outputs, is_forced = self._outputs(sequence, rows), sequence.is_forced
        options = sequence.options[is_forced] if outputs else 0
        given = sequence.tokens[start : end + bool(options & SCORES_PROMPT)]
        if command.is_round:  # until its results come, all its drafts count as accepted
            outputs, options, given = rows, sequence.options[False], given * rows
        if self.speculation:
            self.speculation.note_order(sequence, rows, command.is_round)
        command.orders.append(Order(slot, rows, given, outputs, options, sequence.number, start))
        if options & HAS_MASK:
            self.masks.add(command, sequence, end)
        sequence.awaited += 0 if is_forced else outputs * command.steps
        sequence.is_on_device, sequence.planned = True, end
        sequence.commands += 1

    def _awaits_logits(self) -> bool:
        return any(s.request.logits for sequences in self.unfinished for s in sequences)

    def _copy_snapshots(self) -> bool:
        """Takes and restores those that are due, unless that must wait for unfinished commands."""
        snapshots = self.residents.prefixes.snapshots
        if snapshots.are_due and not self.unfinished:
            snapshots.copy(self.backend.copy_pages)
        return not snapshots.are_due

    def _round_rows(self, shares: Shares) -> Shares:
        """Where every sequence decodes, and drafts would pay."""
        decodes = (s.rows_left == 1 and not s.is_forced for s in shares)
        return self.speculation.rows(list(shares)) if self.speculation and all(decodes) else {}

    def _next_command(self) -> tuple[Command, Shares] | None:
        residents = self.residents
        residents.retire_ended()
        if self.unfinished and all(sequence.has_ended for sequence in residents.running):
            return None  # so that what an earlier call left has no bearing on the next
        if not self._copy_snapshots():  # first those that a waiting sequence could go on from
            return None
        residents.admit()
        if not self._copy_snapshots():
            return None
        while shares := self._share_rows():
            if self.unfinished and _has_grammar(shares) and self._awaits_logits():
                return None  # reading them waits for the kernel, which would wait for a mask
            if self.pool.has_windows:
                self._slide_windows(shares)
            if self.speculation and (rows := self._round_rows(shares)):
                if self.speculation.lacks_history(rows):
                    if self.unfinished:
                        return None
                    self.speculation.send_histories(list(rows))
                command = Command(self.backend.round_bucket(sum(rows.values())).name, 1)
                if self._grant_pages(rows, command):
                    return command, rows
            bucket = self._bucket(shares)
            self.backend.prepare(bucket)  # as when a long sequence is computed again
            if bucket not in self.backend.buckets:  # there was no room for it
                continue
            for steps in dict.fromkeys((self._steps(shares, bucket), 1)):
                if self._grant_pages(shares, command := Command(bucket, steps)):
                    return command, shares
            if self.unfinished:  # which may end some sequence, and must end before one is preempted
                return None
            residents.preempt_youngest()
        return None

    def _drop_cancelled(self) -> None:
        if cancelled := [sequence for sequence in self._unended if sequence.is_cancelled]:
            for sequence in cancelled:
                self.end(sequence, "cancelled")
            self.residents.waiting = deque(s for s in self.residents.waiting if not s.has_ended)

    def send_commands(self) -> None:
        if len(self.unfinished) < COMMANDS_AHEAD:
            self._drop_cancelled()
        while len(self.unfinished) < COMMANDS_AHEAD and (planned := self._next_command()):
            command, shares = planned
            for sequence, rows in shares.items():
                self._order(sequence, rows, command)
            self.unfinished.append(list(shares))
            self.backend.submit(command)
        if self._unended and not self.unfinished:  # in place of waiting for ever
            raise RunError("the scheduler can find no step for its requests")

    def take(self, result: StepResult) -> None:
        self._results.take(self.unfinished[0], result)
        if result.is_last:
            self.unfinished.popleft()
        self.masks.send()
        self.steps += 1

    # ---- Failures

    def start_over(self) -> None:
        """After an interruption. Every request goes on from the results that were taken."""
        for sequence in list(self._unended):
            sequence.mend()
            if sequence.has_ended or sequence.is_complete:
                self.end(sequence, "finished")
        self.unfinished.clear()
        self.masks.owed.clear()
        self.residents.start_over(self._unended)
        self.backend.reset()

    def fail(self, error: Exception) -> None:
        """After a step has failed. The running requests get its error, and no page is trusted."""
        if isinstance(error, LateMaskError):  # which harmed nothing
            return self.start_over()
        residents = self.residents
        self.failures += 1
        for sequence in list(residents.running or residents.waiting):
            self.end(sequence, "failed", error)
        for sequence in residents.running:
            sequence.cached = 0
        self.pool.cache.pages.clear()  # `start_over` frees them
        return self.start_over()

    def abandon(self, error: Exception) -> None:
        """Ends every request, for good."""
        for sequence in list(self._unended):
            self.end(sequence, "failed", error)
        self.unfinished.clear()
