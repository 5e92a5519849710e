"""Which sequences have a slot and pages on the device, and which wait for them."""

import heapq
from collections import deque
from collections.abc import Callable, Collection

from mpkspec.engine.pages import PagePool
from mpkspec.engine.request import Sequence
from mpkspec.ir.layout import MAX_SEQUENCES, PAGE_TOKENS

_MOST_KEPT = 8  # sequences that have ended, and keep their pages for a next turn


def _shared_tokens(kept: Sequence, heir: Sequence) -> int:
    most = min(kept.cached, heir.most_reused)
    return next((at for at in range(most) if kept.tokens[at] != heir.tokens[at]), most)


class Residents:
    """First come, first served: the oldest may preempt any other, so none starves."""

    def __init__(self, pool: PagePool, note: Callable[[Sequence, str], None]) -> None:
        self.pool, self._note = pool, note
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.kept: list[Sequence] = []
        self._free_slots = list(reversed(range(MAX_SEQUENCES)))

    def wanted_pages(self) -> int:
        """For all that could run together to reach their full length."""
        unended = [s for s in (*self.running, *self.waiting) if not s.has_ended]
        longest = heapq.nlargest(MAX_SEQUENCES, [s.cached_tokens for s in unended])
        # With nothing else running, those that have ended leave before any other is admitted.
        has_company = not all(s.has_ended for s in self.running)
        ended = (s for s in self.running if s.has_ended and (has_company or s.request.keeps_pages))
        continued = {s.request.continues for s in unended}
        kept = sum(self.pool.held(s) for s in (*self.kept, *ended) if s not in continued)
        return kept + sum(map(self.pool.most_needed, longest))

    def _release(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.pool.release(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = None

    def evict_one_kept(self) -> bool:
        if has_any := bool(self.kept):
            self._release(self.kept.pop(0))
        return has_any

    def retire_ended(self) -> None:
        """Once no unfinished command names it, a sequence gives up its slot and pages."""
        for sequence in [s for s in self.running if s.has_ended and not s.commands]:
            self.running.remove(sequence)
            if sequence.request.keeps_pages and sequence.cached and not sequence.error:
                self.kept.append(sequence)
            else:
                self._release(sequence)
        while len(self.kept) > _MOST_KEPT:
            self.evict_one_kept()

    def _take_over(self, kept: Sequence, heir: Sequence) -> None:
        self.kept.remove(kept)
        shared = _shared_tokens(kept, heir)
        if not (shared and self.pool.can_resume_at(kept, shared)):
            return self._release(kept)
        self.pool.truncate(kept, shared)
        self.pool.hand_over(kept, heir)
        heir.slot, kept.slot = kept.slot, None
        heir.planned = heir.cached = heir.reused_tokens = shared
        return None

    def _pages_to_go_on(self, sequence: Sequence) -> int:
        """For its known tokens, and a page's worth of new ones where it may have so many."""
        tokens = min(len(sequence.tokens) + PAGE_TOKENS, sequence.cached_tokens)
        return max(0, self.pool.most_needed(tokens) - self.pool.held(sequence))

    def admit(self) -> None:
        """Only where the pages would last a while, since a preempted sequence is computed again."""
        if not self.waiting or len(self.running) == MAX_SEQUENCES:
            return
        spare = self.pool.free + sum(map(self.pool.held, self.kept))
        if self.running and spare < self._pages_to_go_on(self.waiting[0]):
            return  # as below, but without a look at each that runs
        spare -= sum(self._pages_to_go_on(s) for s in self.running if not s.has_ended)
        while self.waiting and len(self.running) < MAX_SEQUENCES:
            sequence, earlier = self.waiting[0], self.waiting[0].request.continues
            spare -= self._pages_to_go_on(sequence)
            is_early = earlier and earlier.has_ended and earlier in self.running
            if self.running and (spare < 0 or is_early):
                return
            if earlier and earlier in self.kept:
                self._take_over(earlier, sequence)
            if sequence.slot is None:
                if not self._free_slots:
                    self.evict_one_kept()
                sequence.slot = self._free_slots.pop()
            sequence.is_on_device = False
            self.running.append(self.waiting.popleft())
            self._note(sequence, "admitted")

    def preempt_youngest(self) -> None:
        """No command may be unfinished. The sequence keeps its tokens, and is next to go in."""
        self._release(sequence := self.running.pop())
        sequence.planned = sequence.cached = 0
        self.waiting.appendleft(sequence)
        self._note(sequence, "preempted")

    def start_over(self, unended: Collection[Sequence]) -> None:
        """With the unfinished commands abandoned, each goes on from the steps known to have run.

        An interruption may have left any of the lists half changed, so they are made anew.
        """
        ended = [sequence for sequence in self.running if sequence.has_ended]
        running = [s for s in (*ended, *unended) if s.slot is not None]
        kept = [s for s in self.kept if s.slot is not None]
        for sequence in (*running, *kept):
            cached = min(sequence.cached, sequence.most_reused)
            cached *= self.pool.can_resume_at(sequence, cached)
            if cached:  # the device may never have been told of later pages
                self.pool.truncate(sequence, cached)
            sequence.planned = sequence.cached = cached
            sequence.awaited, sequence.commands, sequence.is_on_device = 0, 0, False
        waiting = deque(s for s in unended if s.slot is None)
        for sequence in waiting:
            sequence.planned = sequence.cached = 0
        self.pool.keep_only([s for s in (*running, *kept) if s.cached])
        taken = {s.slot for s in (*running, *kept)}
        self._free_slots = [slot for slot in reversed(range(MAX_SEQUENCES)) if slot not in taken]
        self.waiting, self.running, self.kept = waiting, running, kept
