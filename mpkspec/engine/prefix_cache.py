"""Finds the pages that a prompt's beginning already has, and offers each sequence's to others.

A whole page's key is a hash of its tokens and of the key before it. It enters the cache once the
step that filled it is known to have run, and is never written again. So the last page of a turn
of a conversation, which is not whole, is not shared: only the next turn may take it, and write on.
A model with state of a fixed size can go on only from a snapshot of that.
"""

from bisect import bisect_left
from hashlib import sha256

import numpy as np

from mpkspec.engine.pages import PagePool
from mpkspec.engine.request import NanError, PartialPage, Sequence
from mpkspec.engine.snapshots import Snapshots
from mpkspec.ir.layout import PAGE_TOKENS
from mpkspec.ir.step_tables import ADMITTED_PAGES

_PAGE_BYTES = 4 * PAGE_TOKENS  # of its token ids


def _keys(sequence: Sequence) -> list[bytes]:
    """Of the whole pages of its tokens so far."""
    keys, end = sequence.page_keys, len(sequence.tokens) // PAGE_TOKENS * PAGE_TOKENS
    if (start := len(keys) * PAGE_TOKENS) < end:
        prompt = sequence.request.prompt  # which is an array already, and so quick to convert
        tokens = (prompt if end <= len(prompt) else sequence.tokens)[start:end]
        data, key = np.asarray(tokens, np.uint32).tobytes(), keys[-1] if keys else b""
        for at in range(0, len(data), _PAGE_BYTES):
            keys.append(key := sha256(key + data[at : at + _PAGE_BYTES]).digest())
    return keys


def _reusable_keys(sequence: Sequence) -> list[bytes]:
    return _keys(sequence)[: min(sequence.most_reused // PAGE_TOKENS, ADMITTED_PAGES - 1)]


def _common_pages(ours: list[bytes], theirs: list[bytes]) -> int:
    """Keys are chained, so once they differ they never agree again."""
    pages = range(min(len(ours), len(theirs)))
    return bisect_left(pages, True, key=lambda index: ours[index] != theirs[index])


class PrefixCache:
    """Only sequences whose requests say `shares_prefix` are given to it."""

    def __init__(self, pool: PagePool) -> None:
        self._pool, self.snapshots = pool, Snapshots(pool)
        self._published: dict[Sequence, int] = {}  # the whole pages of each that runs
        # Each of these takes no step until another has left, or has so many tokens cached.
        self.following: dict[Sequence, tuple[Sequence, float]] = {}

    def _longest(self, keys: list[bytes]) -> int:
        """The most pages after which a sequence could go on."""
        pool = self._pool
        return self.snapshots.longest(keys) if pool.fixed_pages else pool.longest_cached(keys)

    def pages_of(self, sequence: Sequence) -> list[int]:
        """The whole ones that it would get now."""
        keys = _reusable_keys(sequence)
        return self._pool.cached_pages(keys, self._longest(keys))

    def _leader(self, sequence: Sequence, found: int) -> tuple[Sequence, float] | None:
        """One that is about to cache more than the `found` pages of its prompt."""
        keys, conversation = _reusable_keys(sequence), sequence.request.conversation
        leader, most = None, found
        for other in self._published:
            if other.number >= sequence.number:  # none waits for a younger one, so none starves
                continue
            if other.has_ended:
                if conversation and other.request.conversation is conversation:
                    return other, float("inf")
            elif other.cached // PAGE_TOKENS < len(other.page_keys):
                common = _common_pages(keys, other.page_keys)
                if common > max(most, other.cached // PAGE_TOKENS):
                    leader, most = other, common
        if leader and self._pool.fixed_pages and not self.snapshots.want(leader, most):
            return None
        return (leader, most * PAGE_TOKENS) if leader else None

    def _take_partial_page(self, sequence: Sequence) -> int:
        """Gives the tokens that it holds, or 0 if the last turn left none that follows on."""
        conversation, keys = sequence.request.conversation, _reusable_keys(sequence)
        partial = conversation and conversation.partial_page
        if not partial or partial.index > len(keys):
            return 0
        keys, start = keys[: partial.index], partial.index * PAGE_TOKENS
        wanted = sequence.tokens[start : min(sequence.most_reused, start + len(partial.tokens))]
        shared = next(
            (at for at, own in enumerate(wanted) if own != partial.tokens[at]), len(wanted)
        )
        end = start + shared
        if (
            shared
            and keys[-1:] == partial.before
            and self._pool.attach(sequence, [*keys, partial], end)
        ):
            return end
        return 0

    def admit(self, sequence: Sequence) -> None:
        """It has no pages, and no step has been ordered for it since it got its slot."""
        keys = _reusable_keys(sequence)
        found = self._longest(keys)
        if leader := self._leader(sequence, found):
            self.following[sequence] = leader
        conversation = sequence.request.conversation
        partial = conversation and conversation.partial_page
        gains = partial and partial.index >= found and not leader
        if not (tokens := self._take_partial_page(sequence) if gains else 0):
            self._pool.attach(sequence, keys, tokens := found * PAGE_TOKENS)
        sequence.planned = sequence.cached = tokens
        self._published[sequence] = tokens // PAGE_TOKENS
        if self._pool.fixed_pages and not leader:
            self.snapshots.admit(sequence, keys)
        if not sequence.was_preempted:  # or it would count what it has computed itself
            sequence.reused_tokens = tokens

    def _publish(self, sequence: Sequence) -> None:
        if not isinstance(sequence.error, NanError):
            self._published[sequence] = pages = sequence.cached // PAGE_TOKENS
            self._pool.publish(sequence, _keys(sequence)[:pages])

    def update(self) -> None:
        """Before each command: caches the pages that have been filled, for any that awaits them."""
        for sequence, pages in self._published.items():
            if sequence.cached // PAGE_TOKENS > pages:
                self._publish(sequence)
        for sequence, (leader, tokens) in list(self.following.items()):
            if leader.cached >= tokens or leader not in self._published:
                del self.following[sequence]
                sequence.planned = sequence.cached = 0
                self._pool.release(sequence)
                self.snapshots.leave(sequence)
                self.admit(sequence)

    def leave(self, sequence: Sequence) -> None:
        """Before its pages are released."""
        self._publish(sequence)
        self._published.pop(sequence, None)
        self.following.pop(sequence, None)
        self.snapshots.leave(sequence)
        index, tokens = divmod(sequence.cached, PAGE_TOKENS)
        if isinstance(sequence.error, NanError):  # one in a later row can reach the earlier ones
            self._pool.forget(sequence.page_keys)
            self.snapshots.forget(sequence.page_keys)
        elif (
            tokens
            and not self._pool.fixed_pages
            and (conversation := sequence.request.conversation)
        ):
            if conversation.partial_page:
                self._pool.forget([conversation.partial_page])
            keys, own = _keys(sequence)[:index], sequence.tokens[index * PAGE_TOKENS :][:tokens]
            conversation.partial_page = PartialPage(index, keys[-1:], own)
            self._pool.publish(sequence, [*keys, conversation.partial_page])

    def start_over(self, running: list[Sequence]) -> None:
        """Each goes on from the pages that it has."""
        self._published = {s: 0 for s in running if s.request.shares_prefix}
        self.following, self.snapshots = {}, Snapshots(self._pool)
