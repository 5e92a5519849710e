"""What `/metrics` reports, in Prometheus's text format."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from mpkspec.api.results import Delta
from mpkspec.engine.request import Sequence
from mpkspec.engine.scheduler import Scheduler

_FIRST_TOKEN_S = (0.005, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
_TOKEN_S = (0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 1, 5)


class _Histogram:
    def __init__(self, name: str, meaning: str, bounds: tuple[float, ...]) -> None:
        self._name, self._meaning, self._bounds = f"mpkspec_{name}", meaning, bounds
        self.counts, self._sum = [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def family(self) -> Metric:
        names = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        buckets = list(zip(names, accumulate(self.counts), strict=True))
        return HistogramMetricFamily(self._name, self._meaning, buckets, self._sum)


class Metrics(Collector):
    """Only the event loop touches it, so what each token adds is counted without locks."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        pool, residents = scheduler.pool, scheduler.residents

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(f"mpkspec_{name}", meaning, registry=registry).set_function(read)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"mpkspec_{name}", meaning, labels, registry=registry)

        gauge("sequences_waiting", "Sequences in the queue.", lambda: len(residents.waiting))
        gauge("sequences_running", "Sequences on the device.", lambda: len(residents.running))
        gauge("kv_pages", "Pages of the KV cache.", lambda: pool.size)
        gauge("kv_pages_used", "Pages that sequences hold.", lambda: pool.size - pool.free)
        gauge("kv_pages_cached", "Idle pages of the prefix cache.", lambda: len(pool.cache.idle))
        gauge(
            "kv_cache_usage_ratio",
            "The share of the pages that sequences hold.",
            lambda: 1 - pool.free / pool.size if pool.size else 0,
        )
        self._prompt = counter("prompt_tokens", "Prompt tokens.")
        self._cached = counter("prefix_cache_hit_tokens", "Prompt tokens found in the cache.")
        self.ended = counter("sequences_ended", "Sequences that have ended.", "reason")
        self.refused = counter("requests_refused", "Requests that got an error status.", "status")
        self._first_token = _Histogram(
            "time_to_first_token_seconds", "From a request's arrival.", _FIRST_TOKEN_S
        )
        self._token = _Histogram(
            "time_per_output_token_seconds", "From one token of a sequence to its next.", _TOKEN_S
        )
        self._drafts = drafts = scheduler.speculation and scheduler.speculation.totals
        if drafts:
            meaning = "The mean of the tokens that a sequence got from a round in which it drafted."
            gauge("accepted_length", meaning, lambda: 1 + drafts.accepted / max(1, drafts.rounds))
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        tokens = sum(self._first_token.counts + self._token.counts)
        yield CounterMetricFamily("mpkspec_generated_tokens", "New tokens.", tokens)
        yield self._first_token.family()
        yield self._token.family()
        if drafts := self._drafts:
            for name, meaning, count in (
                ("draft_rounds", "Rounds, counted for each sequence that drafted.", drafts.rounds),
                ("drafted_tokens", "Tokens that were drafted.", drafts.drafted),
                ("accepted_draft_tokens", "Drafted tokens that were accepted.", drafts.accepted),
            ):
                yield CounterMetricFamily(f"mpkspec_{name}", meaning, count)

    def sample(self, name: str) -> float:
        """The value of a metric without labels. `name` lacks the prefix `mpkspec_`."""
        return self.registry.get_sample_value(f"mpkspec_{name}") or 0

    def count(self, sequence: Sequence, delta: Delta, earlier: int, arrived_s: float) -> None:
        """`earlier` is the number of the sequence's new tokens before this delta."""
        times_s = sequence.times_s
        if not earlier:
            self._prompt.inc(len(sequence.request.prompt))
            self._cached.inc(sequence.reused_tokens)
        for at in range(earlier, earlier + len(delta.token_ids)):
            if at:
                self._token.observe(times_s[at] - times_s[at - 1])
            else:
                self._first_token.observe(times_s[0] - arrived_s)
        if delta.finish_reason:
            self.ended.labels(delta.finish_reason).inc()
