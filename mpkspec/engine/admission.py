"""Which sequences have a slot and pages on the device, and which wait for them."""

import heapq
from collections import deque
from collections.abc import Callable, Collection, Iterator

from mpkspec.engine.pages import PagePool
from mpkspec.engine.prefix_cache import PrefixCache
from mpkspec.engine.request import Sequence
from mpkspec.ir.layout import MAX_SEQUENCES, PAGE_TOKENS, ceil_div
from mpkspec.ir.step_tables import ADMITTED_PAGES

_CACHED_SEQUENCES = 8  # the pool grows for the idle pages of so many of the longest, and no further


class Residents:
    """First come, first served: the oldest may preempt any other, so none starves."""

    def __init__(self, pool: PagePool, note: Callable[[Sequence, str], None]) -> None:
        self.pool, self.prefixes, self._note = pool, PrefixCache(pool), note
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.most_running = MAX_SEQUENCES
        self._free_slots = list(reversed(range(MAX_SEQUENCES)))
        self._longest_shared = 0  # in pages

    def _pages_to_keep(self, arriving: list[Sequence]) -> int:
        """Those of the prefix cache that no sequence needs."""
        pool, sharing = self.pool, [s for s in arriving if s.request.shares_prefix]
        needs = [pool.most_needed(sequence.cached_tokens) for sequence in sharing]
        self._longest_shared = max([self._longest_shared, *needs])
        ended = [s for s in self.running if s.has_ended and s.request.shares_prefix]
        unused = len(pool.cache.idle) + sum(map(pool.held, ended))
        found = {page for sequence in sharing for page in self.prefixes.pages_of(sequence)}
        unused += 2 * pool.fixed_pages * len(sharing)  # for the snapshots that they will leave
        return min(max(0, unused - len(found)), _CACHED_SEQUENCES * self._longest_shared)

    def wanted_pages(self, arriving: list[Sequence]) -> int:
        """For all that could run together to reach their full length, and for the prefix cache."""
        unended = [s for s in (*self.running, *self.waiting) if not s.has_ended]
        longest = heapq.nlargest(MAX_SEQUENCES, [s.cached_tokens for s in unended])
        # With nothing else running, those that have ended leave before any other is admitted.
        has_company = not all(s.has_ended for s in self.running)
        ended = (s for s in self.running if s.has_ended and not s.request.shares_prefix)
        leaving = sum(map(self.pool.held, ended)) if has_company else 0
        return leaving + self._pages_to_keep(arriving) + sum(map(self.pool.most_needed, longest))

    def _release(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        if sequence.request.shares_prefix:
            self.prefixes.leave(sequence)
        self.pool.release(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = None

    def retire_ended(self) -> None:
        """Once no unfinished command names it, a sequence gives up its slot and pages."""
        for sequence in [s for s in self.running if s.has_ended and not s.commands]:
            self.running.remove(sequence)
            self._release(sequence)

    def _pages_to_go_on(self, sequence: Sequence) -> int:
        """For its known tokens, and a page's worth of new ones where it may have so many."""
        tokens = min(len(sequence.tokens) + PAGE_TOKENS, sequence.cached_tokens)
        return max(0, self.pool.most_needed(tokens) - self.pool.held(sequence))

    def _pages_to_begin(self, sequence: Sequence) -> int:
        """Those that it would share with a running sequence cost nothing."""
        needed, used = self._pages_to_go_on(sequence), self.pool.cache.users
        if not (used and sequence.request.shares_prefix):
            return needed
        return needed - len(used.keys() & self.prefixes.pages_of(sequence))

    def admit(self) -> None:
        self.prefixes.update()
        self._admit_in_turn()
        if self.waiting:
            is_full = len(self.running) >= self.most_running
            self._note(self.waiting[0], "no_slot" if is_full else "no_pages")

    def _admit_in_turn(self) -> None:
        """Only where the pages would last a while, since a preempted sequence is computed again."""
        if not self.waiting or len(self.running) >= self.most_running:
            return
        spare = self.pool.free
        if self.running and spare < self._pages_to_begin(self.waiting[0]):
            return  # as below, but without a look at each that runs
        spare -= sum(self._pages_to_go_on(s) for s in self.running if not s.has_ended)
        while self.waiting and len(self.running) < self.most_running:
            spare -= self._pages_to_begin(sequence := self.waiting[0])
            if self.running and spare < 0:
                return
            sequence.slot, sequence.is_on_device = self._free_slots.pop(), False
            self.running.append(self.waiting.popleft())
            if sequence.request.shares_prefix:
                self.prefixes.admit(sequence)
            self._note(sequence, "admitted")

    def ready(self) -> Iterator[Sequence]:
        """The running that may be in the next command, which has limited room for page tables."""
        room = ADMITTED_PAGES
        for sequence in self.running:
            if sequence.is_on_device:
                yield sequence
            elif sequence not in self.prefixes.following:
                room -= max(ceil_div(sequence.cached, PAGE_TOKENS), self.pool.fixed_pages)
                if room >= 0:
                    yield sequence

    def preempt_youngest(self) -> None:
        """No command may be unfinished. The sequence keeps its tokens, and is next to go in."""
        self._release(sequence := self.running.pop())
        sequence.planned = sequence.cached = 0
        sequence.was_preempted = True
        self.waiting.appendleft(sequence)
        self._note(sequence, "preempted")

    def start_over(self, unended: Collection[Sequence]) -> None:
        """With the unfinished commands abandoned, each goes on from the steps known to have run.

        An interruption may have left any of the lists half changed, so they are made anew.
        """
        ended = [sequence for sequence in self.running if sequence.has_ended]
        running = [s for s in (*ended, *unended) if s.slot is not None]
        for sequence in running:
            cached = min(sequence.cached, sequence.most_reused)
            can_resume = self.pool.can_resume_at(sequence, cached)
            cached *= can_resume and cached <= ADMITTED_PAGES * PAGE_TOKENS
            sequence.planned = sequence.cached = cached
            sequence.awaited, sequence.commands, sequence.is_on_device = 0, 0, False
        waiting = deque(s for s in unended if s.slot is None)
        for sequence in waiting:
            sequence.planned = sequence.cached = 0
        self.pool.keep_only({s: s.cached for s in running if s.cached})
        self.prefixes.start_over(running)
        taken = {s.slot for s in running}
        self._free_slots = [slot for slot in reversed(range(MAX_SEQUENCES)) if slot not in taken]
        self.waiting, self.running = waiting, running
