"""Which sequences have a slot and pages on the device, and which wait for them."""

from collections import deque
from collections.abc import Callable

from mpkspec.engine.pages import PagePool
from mpkspec.engine.request import Sequence
from mpkspec.ir.layout import MAX_SEQUENCES

_MOST_KEPT = 8  # sequences that have ended, and keep their pages for a next turn


def _shared_tokens(kept: Sequence, heir: Sequence) -> int:
    """The heir's last token always takes a step, for its logits."""
    most = min(kept.cached, len(heir.tokens) - 1)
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
        soon = [*self.running, *self.waiting][:MAX_SEQUENCES]
        continued = {s.request.continues for s in soon}
        kept = sum(self.pool.held(s) for s in self.kept if s not in continued)
        return kept + sum(self.pool.most_needed(s.request.cached_tokens) for s in soon)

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
        self.pool.hand_over(kept, heir)
        heir.slot, kept.slot = kept.slot, None
        heir.planned = heir.cached = heir.reused_tokens = shared
        return None

    def _pages_to_go_on(self, sequence: Sequence) -> int:
        """For its known tokens, and a page's worth of new ones where it may have so many."""
        tokens = min(len(sequence.tokens) + 64, sequence.request.cached_tokens)
        return max(0, self.pool.most_needed(tokens) - self.pool.held(sequence))

    def admit(self) -> None:
        """Only where the pages would last a while, since a preempted sequence is computed again."""
        if not self.waiting or len(self.running) == MAX_SEQUENCES:
            return
        spare = self.pool.free + sum(map(self.pool.held, self.kept))
        spare -= sum(self._pages_to_go_on(s) for s in self.running if not s.has_ended)
        while self.waiting and len(self.running) < MAX_SEQUENCES:
            sequence, earlier = self.waiting[0], self.waiting[0].request.continues
            spare -= self._pages_to_go_on(sequence)
            is_early = earlier in self.running and earlier and earlier.has_ended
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
        """No command may be unfinished. The sequence keeps its tokens, and goes first when it can."""
        self._release(sequence := self.running.pop())
        sequence.planned = sequence.cached = 0
        self.waiting.appendleft(sequence)
        self._note(sequence, "preempted")

    def start_over(self) -> None:
        """Forgets all that the device holds, whatever state an interruption has left this in."""
        unended = [s for s in dict.fromkeys([*self.running, *self.waiting]) if not s.has_ended]
        for sequence in (*unended, *self.kept):
            sequence.slot = None
            sequence.planned = sequence.cached = sequence.awaited = sequence.commands = 0
        self.waiting, self.running, self.kept = deque(unended), [], []
        self._free_slots = list(reversed(range(MAX_SEQUENCES)))
        self.pool.release_all()
