"""Fits a profile to traced steps: first the tasks' costs, and then memory and hand-offs."""

from collections import defaultdict
from functools import partial

import numpy as np

from mpkspec.ir.gpu import H100
from mpkspec.ir.program import Events, Tasks
from mpkspec.trace.profile import CoreCost, ManyRows, Profile
from mpkspec.trace.simulation import one_row
from mpkspec.trace.simulation.events import Demands, Simulation
from mpkspec.trace.simulation.many_rows import StepCounter
from mpkspec.trace.simulator import Changes, demands, rates
from mpkspec.trace.step import State

SAME_CODE = {"split_attention": "attention"}  # and so fitted together
ONE_ROW_GUESS = {
    "latency_ns": 770,
    "handoff_ns": 850,
    "counter_ns": 880,
    "knee": 2.4,
    "handoff_queues": 0.3,
    "prefetch_worth": 0.2,
}
MANY_ROWS_GUESS = {
    "bandwidth_share": 0.95,
    "handoff_ns": 1500,
    "handoff_queues": 0.3,
    "prefetch_worth": 0.5,
}
FOLD_WEIGHT = 0.3  # of an error in one op's time, against one in the step's
WINDOW_TASKS = 6000  # of a step, that are simulated while fitting
MOST_MEMORY_SHARE = 0.5  # of a wave's time, for its starving to be put down to its inputs
TRIED_STRETCH, LEAST_STRETCH = 0.05, 0.5
# Costs that a matmul takes from prefill's, which has the same code, if none of its runs show them.
BORROWED = ("decoding µs", "combined outputs")
LEAST_SLOPE = 1e-4  # from which a count is given a cost
ROUNDS, NUDGE, LONGEST_STRIDE, PULL = 4, 0.03, 0.5, 0.03  # of Gauss-Newton, in logarithms


def non_negative_fit(counts, times, weights):
    """Least squares, by Lawson and Hanson's active sets."""
    counts, times = counts * weights[:, None], times * weights
    norms = np.maximum(np.linalg.norm(counts, axis=0), 1e-12)
    counts, costs, is_free = counts / norms, np.zeros(len(norms)), np.zeros(len(norms), bool)
    for _ in range(3 * len(norms)):
        slopes = counts.T @ (times - counts @ costs) * ~is_free
        if slopes.max() <= LEAST_SLOPE * np.linalg.norm(times):
            break
        is_free[slopes.argmax()] = True
        while True:
            best = np.zeros(len(norms))
            best[is_free] = np.linalg.lstsq(counts[:, is_free], times)[0]
            if not (is_below := best < 0).any():
                break
            costs += (best - costs) * np.min(costs[is_below] / (costs - best)[is_below])
            is_free &= costs > 1e-12
        costs = best
    return costs / norms


class Samples:
    """Of a class of task. An error counts relative to its op's time, and by that op's share."""

    def __init__(self):
        self.counts, self.times, self.weights = [], [], []

    def add(self, step, tasks, counts, times):
        """The same task of every layer makes one sample."""
        timeline = step.timeline
        keys = timeline.fold[tasks] * 1_000_000 + timeline.tasks.first[tasks]
        _, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)

        def mean(values):
            return np.bincount(group, values) / sizes

        folds, op_ns = timeline.fold[tasks], np.full(len(timeline.manifest.folds), 200.0)
        np.maximum.at(op_ns, folds, mean((step.ended - step.ready)[tasks])[group])
        run_ns, workers = (
            mean(op_ns[folds]),
            np.bincount(timeline.tasks.op)[timeline.tasks.op[tasks]],
        )
        self.weights.append(np.sqrt(run_ns * sizes / mean(workers) / step.length_ns) / run_ns)
        self.counts.append({name: mean(own) for name, own in counts.items()})
        self.times.append(mean(times))

    def fit(self):
        names = list(dict.fromkeys(name for counts in self.counts for name in counts))
        rows = [
            np.column_stack([counts.get(name, np.zeros(len(times))) for name in names])
            for counts, times in zip(self.counts, self.times, strict=True)
        ]
        costs = non_negative_fit(*map(np.concatenate, (rows, self.times, self.weights)))
        return dict(zip(names, costs.tolist(), strict=True))


def _core_cost(samples):
    return CoreCost(**{name: round(ns, 1) for name, ns in samples.fit().items()})


def _one_row_samples(steps, key_of, known):
    """By `key_of` an op, of the working time that the costs `known` of its core leave over."""
    samples = defaultdict(Samples)
    for step in steps:
        timeline, ops = step.timeline, step.timeline.manifest.ops
        counts, keys = one_row.counts(timeline, step.position), [key_of(op) for op in ops]
        costs = np.array([known[op.core].figures if known else (0, 0, 0) for op in ops])
        left = step.spent[:, State.WORKING] - (counts * costs[timeline.tasks.op]).sum(axis=1)
        for key in set(keys) - {None}:
            own = np.flatnonzero(np.array([each == key for each in keys])[timeline.tasks.op])
            named = dict(zip(CoreCost.model_fields, counts[own].T, strict=True))
            if key in (one_row.FP8_CACHE, one_row.WIDE_HEADS):  # one context cannot tell them apart
                named["task_ns"] = 0 * named["task_ns"]
            samples[key].add(step, own, named, left[own])
    return samples


def fit_one_row_costs(steps):
    def plain_core(op):
        return None if one_row.extra_of(op) else SAME_CODE.get(op.core, op.core)

    cores = {k: _core_cost(own) for k, own in _one_row_samples(steps, plain_core, None).items()}
    cores |= {alias: cores[core] for alias, core in SAME_CODE.items() if core in cores}
    extras = {k: _core_cost(s) for k, s in _one_row_samples(steps, one_row.extra_of, cores).items()}
    return dict(sorted(cores.items())), dict(sorted(extras.items()))


def _spares_memory(step):
    """For each task, whether its wave leaves most of the bandwidth unused."""
    timeline = step.timeline
    wave = np.array([op.wave for op in timeline.manifest.ops])[timeline.tasks.op]
    longest_ns = np.zeros(wave.max() + 1)
    np.maximum.at(longest_ns, wave, (step.ended - step.ready).astype(float))
    memory_ns = np.bincount(wave, timeline.task_bytes(step.index)) * timeline.manifest.read_ns(1)
    return (memory_ns < MOST_MEMORY_SHARE * longest_ns)[wave]


def fit_many_rows_costs(steps, profile):
    """A task's cost is its working time, and what it starves for when memory is not the limit."""
    working, starved = defaultdict(Samples), defaultdict(Samples)
    for step in steps:
        counts, members = defaultdict(partial(np.zeros, len(step.ended))), defaultdict(list)
        for op in StepCounter(step.timeline, step.index, profile).ops():
            members[op.cost_class].append(np.arange(op.tasks.start, op.tasks.stop))
            for name, count in op.counts.items():
                counts[op.cost_class, name][op.tasks] = count
        is_spare = _spares_memory(step)
        for cost_class, own in ((key, np.concatenate(own)) for key, own in members.items()):
            parts = (working, own, State.WORKING), (starved, own[is_spare[own]], State.STARVED)
            for samples, tasks, state in (part for part in parts if len(part[1])):
                named = {n: each[tasks] for (key, n), each in counts.items() if key == cost_class}
                samples[cost_class].add(step, tasks, named, step.spent[tasks, state])
    classes = {}
    for cost_class in sorted(working):
        more = starved[cost_class].fit() if cost_class in starved else {}
        costs = {n: round(ns + more.get(n, 0), 2) for n, ns in working[cost_class].fit().items()}
        classes[cost_class] = {name: ns for name, ns in costs.items() if ns}
    for cost_class in classes.keys() & {"matmul", "narrow matmul"}:
        of_prefill = classes.get("prefill matmul", {}).items()
        classes[cost_class] = {n: ns for n, ns in of_prefill if n in BORROWED} | classes[cost_class]
    return classes


class Window:
    """The last ops of a step. Its figures are scaled up to the whole, as layers repeat."""

    def __init__(self, step, profile):
        self.timeline, tasks, events = step.timeline, step.timeline.tasks, step.timeline.events
        start = tasks.of_op(tasks.op[max(0, len(tasks) - WINDOW_TASKS)]).start
        is_kept, sent = tasks.queue >= start, events.signal_task >= start
        starts = np.concatenate([[0], np.cumsum(is_kept)])[tasks.queue_start]
        columns = (own[start:] for own in (tasks.op, tasks.first, tasks.last))
        self.tasks = Tasks(*columns, tasks.queue[is_kept] - start, starts)
        count = np.bincount(events.signal_event[sent], minlength=len(events.count))
        signals = events.signal_task[sent] - start, events.signal_event[sent]
        self.events = Events(events.wait[start:], count, *signals)
        at = step.position if self.timeline.kind.rows == 1 else step.index
        self.demands = Demands(*(d[start:] for d in demands(self.timeline, profile, at, Changes())))

        # Its first ops start cold, and do not count.
        first, ops = int(tasks.op[start]), len(self.timeline.manifest.ops)
        self.counted = np.arange(first + max(1, (ops - first) // 8), ops)
        folds = self.timeline.fold[[tasks.of_op(op).start for op in range(ops)]]
        self.folds = folds[self.counted]
        self.scale = np.bincount(folds)[self.folds] / np.bincount(self.folds)[self.folds]
        self.measured = self._fold_ns(step.ended[start:])

    def _fold_ns(self, ended):
        """By how much each fold's ops move the latest end on."""
        ends = np.zeros(len(self.timeline.manifest.ops))
        np.maximum.at(ends, self.tasks.op, ended.astype(float))
        ends = np.maximum.accumulate(ends)
        return np.bincount(self.folds, (ends[self.counted] - ends[self.counted - 1]) * self.scale)

    def errors(self, profile):
        """Of each fold, and of the whole."""
        own = rates(self.timeline, profile, Changes())
        ((_, ended),) = Simulation(self.tasks, self.events, self.demands, own).run(1)
        errors = (self._fold_ns(ended) - self.measured) / self.measured.sum()
        return np.append(errors * FOLD_WEIGHT, errors.sum())


def _gauss_newton(guess, profile_with, windows):
    """A figure that the steps say little about is pulled towards its guess."""
    start = np.log(list(guess.values()))

    def profile(logs):
        return profile_with(dict(zip(guess, np.exp(logs).round(3).tolist(), strict=True)))

    def misfit(logs):
        own = profile(logs)
        return np.concatenate([*(w.errors(own) for w in windows), PULL * (logs - start)])

    logs, errors = start, misfit(start)
    for _ in range(ROUNDS):
        slopes = [(misfit(logs + NUDGE * axis) - errors) / NUDGE for axis in np.eye(len(logs))]
        move = np.linalg.lstsq(np.transpose(slopes), -errors)[0]
        move /= max(1, np.abs(move).max() / LONGEST_STRIDE)
        tries = ((moved, misfit(moved)) for moved in (logs + move, logs + move / 3))
        if not (better := next((own for own in tries if own[1] @ own[1] < errors @ errors), None)):
            break
        logs, errors = better
    return profile(logs)


def _with_matmuls_stretched(profile, steps, untraced_ns):
    """Costs are those of the mean SM while tracing, but a wave ends with its slowest SM.

    So each class of wide matmul gets the factor that best predicts the steps' untraced times.
    """
    tasks = profile.many_rows.tasks
    classes = [name for name in tasks if name.endswith("matmul") and name != "thin matmul"]
    slowdowns = np.maximum(1, [step.length_ns / untraced_ns[step] for step in steps])

    def stretched(factors):
        own = {
            name: {counted: round(ns * factor, 2) for counted, ns in tasks[name].items()}
            for name, factor in zip(classes, factors, strict=True)
        }
        many_rows = profile.many_rows.model_copy(update={"tasks": tasks | own})
        return profile.model_copy(update={"many_rows": many_rows})

    def errors(own):
        return (1 + np.array([Window(s, own).errors(own)[-1] for s in steps])) * slowdowns - 1

    if not classes:
        return profile
    before = errors(profile)
    tried = (errors(stretched(1 + TRIED_STRETCH * axis)) for axis in np.eye(len(classes)))
    slopes = np.transpose([(own - before) / TRIED_STRETCH for own in tried])
    return stretched(np.maximum(1 - np.linalg.lstsq(slopes, before)[0], LEAST_STRETCH))


def calibrate(steps, untraced_ns):
    """Of Steps that were measured on one GPU, and the time of each without tracing."""
    manifest = steps[0].timeline.manifest
    single, many = (
        [s for s in steps if (s.timeline.kind.rows > 1) == own] for own in (False, True)
    )
    cores, extras = fit_one_row_costs(single)
    profile = Profile(
        device=manifest.device,
        sms=max(step.timeline.kind.sms for step in steps),
        shared_bytes=H100.shared_bytes,
        bytes_a_second=round(np.median([s.timeline.manifest.bytes_a_second for s in steps]), -9),
        cores=cores,
        extras=extras,
        **ONE_ROW_GUESS,
    )
    windows = [Window(step, profile) for step in single]
    profile = _gauss_newton(ONE_ROW_GUESS, lambda own: profile.model_copy(update=own), windows)
    if not many:
        return profile
    classes = fit_many_rows_costs(many, profile)

    def with_many_rows(figures):
        return profile.model_copy(update={"many_rows": ManyRows(tasks=classes, **figures)})

    windows = [Window(step, with_many_rows(MANY_ROWS_GUESS)) for step in many]
    fitted = _gauss_newton(MANY_ROWS_GUESS, with_many_rows, windows)
    return _with_matmuls_stretched(fitted, many, dict(zip(steps, untraced_ns, strict=True)))
