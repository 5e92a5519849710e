"""How much of each exchange between ranks went on behind work. docs/debugger.md defines it."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpkspec.ir.values import Array
from mpkspec.trace.format import Timeline
from mpkspec.trace.step import Step


@dataclass(frozen=True, eq=False)
class Exchange:
    """An op's puts, on all ranks."""

    senders: Array  # [ranks, tasks]
    receivers: Array  # the tasks that read them


class Overlap(NamedTuple):
    """Of one exchange, or the sum of several."""

    bytes: float  # that one rank puts to all its peers
    window_ns: float  # from the first put until the last receiver is ready
    hidden_ns: float
    skew_ns: float  # from the quickest rank's last put to the slowest's
    tail_ns: float  # from there to the window's end
    # Means over the bytes, each from its own put, so that one early put cannot stand for all.
    byte_window_ns: float
    byte_hidden_ns: float

    @property
    def exposed_ns(self) -> float:
        return self.window_ns - self.hidden_ns

    @property
    def hidden_share(self) -> float:
        return self.hidden_ns / (self.window_ns or 1)

    @property
    def byte_hidden_share(self) -> float:
        return self.byte_hidden_ns / (self.byte_window_ns or 1)


def exchanges(timeline: Timeline) -> list[Exchange]:
    numbers, of_op = np.arange(len(timeline.tasks)), timeline.tasks.of_op
    readers: dict[int, dict[int, None]] = defaultdict(dict)
    for number, op in enumerate(timeline.manifest.ops):
        for region in op.regions:
            if region.exchanged and region.producer is not None:
                readers[region.producer][number] = None
    return [
        Exchange(
            numbers[of_op(sender)].reshape(timeline.tasks.ranks, -1),
            np.concatenate([numbers[of_op(reader)] for reader in own]),
        )
        for sender, own in readers.items()
    ]


class _Running:
    """How long some tasks have run in all, up to any instant."""

    def __init__(self, ready: Array, ended: Array) -> None:
        self._instants = np.sort([ready, ended])
        self._sums = np.pad(self._instants.cumsum(axis=1), ((0, 0), (1, 0)))

    def until(self, at_ns: Array) -> Array:
        started, stopped = (np.searchsorted(own, at_ns) for own in self._instants)
        since_ns = (started - stopped) * at_ns
        return np.asarray(since_ns - self._sums[0, started] + self._sums[1, stopped])


def _overlap(step: Step, exchange: Exchange, running: _Running) -> Overlap:
    """A put is timed at its task's end, as the stamps prove no earlier one. An instant after it is
    hidden only by the share of all SMs that run something other than its receivers."""
    timeline, senders, receivers = step.timeline, exchange.senders, exchange.receivers
    sent, put_bytes = step.ended[senders], timeline.put_bytes[senders]
    first, last = int(sent.min()), int(sent.max())
    closed = max(int(step.ready[receivers].max()), last)
    instants = np.append(sent, closed)
    receiving = _Running(step.ready[receivers], step.ended[receivers])
    work_ns = (running.until(instants) - receiving.until(instants)) / timeline.kind.sms
    hidden_ns, weights = work_ns[-1] - work_ns[:-1], put_bytes.ravel() / (put_bytes.sum() or 1)
    return Overlap(
        bytes=float(
            put_bytes[0].sum() * timeline.live_rows(step.index, timeline.op_of(senders[0, 0]))
        ),
        window_ns=closed - first,
        hidden_ns=float(hidden_ns.max()),
        skew_ns=last - int(sent.max(axis=1).min()),
        tail_ns=closed - last,
        byte_window_ns=float((closed - sent.ravel()) @ weights),
        byte_hidden_ns=float(hidden_ns @ weights),
    )


def overlaps(step: Step, among: list[Exchange]) -> list[Overlap]:
    if not among:
        return []
    running = _Running(step.ready, step.ended)
    return [_overlap(step, exchange, running) for exchange in among]
