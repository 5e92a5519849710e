"""A request, and why its first token took as long as it did, in words."""

import numpy as np

from mpkspec.trace.log import ROWS
from mpkspec.trace.run.requests import Histories, History
from mpkspec.trace.run.steps import STEP, RunSteps


def milliseconds(ns: float) -> str:
    return f"{ns / 1e6:,.{1 if ns >= 1e6 else 2}f} ms"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def request_text(history: History) -> str:
    facts = []
    if (first_token_ns := history.first_token_ns) is not None:
        facts.append(f"first token after {milliseconds(first_token_ns)}")
    elif history.queued_ns is None:
        facts.append("came before these steps")
    else:
        start_ns, end_ns = history.wait_ns
        facts.append(f"no token in {milliseconds(end_ns - start_ns)}")
    if times := sum(name == "preempted" for name, _ in history.events):
        facts.append("preempted" + f" {times} times" * (times > 1))
    if history.ending in ("cancelled", "failed"):
        facts.append(str(history.ending))
    ends_ns = history.run.end_ns[history.chunks[history.decodes, STEP]]
    if len(ends_ns):
        facts.append(f"{len(ends_ns):,} decoded")
    if len(ends_ns) > 1:
        facts.append(f"longest gap {milliseconds(np.diff(ends_ns).max())}")
    return f"Request {history.number}: {', '.join(facts)}"


def _own_prompt(history: History) -> str:
    run, chunks = history.run, history.chunks[history.is_before_first_token]
    steps, rows = chunks[:, STEP], int(chunks[:, ROWS].sum())
    words = f"its prompt: {_count(rows, 'row')} in {_count(len(steps), 'step')}"
    if cached := next((tokens for step, tokens in history.cache_hits if step in steps), 0):
        words += f", after {cached:,} cached"
    others = int((run.prompt_rows + run.decoding)[steps].sum()) - rows
    return words + f", beside {_count(others, 'row')} of others" * bool(others)


def delay_parts(histories: Histories, history: History) -> list[tuple[int, str]]:
    """The ns and the cause of each part of its wait, the longest first."""
    if history.queued_ns is None:
        return []
    delay = histories.delay(history)
    parts = [
        (delay.no_slot, "queued, with every slot taken (`--max-sequences`)"),
        (delay.no_pages, "queued, for want of KV pages (`--cache-gb`)"),
        (delay.queued, "queued"),
        (delay.other_prompts, "admitted, while steps ran other requests' prompts"),
        (delay.other_decoding, "admitted, behind decoding steps that were already ordered"),
        (delay.no_step, "admitted, while the host worked between steps"),
        (delay.own_prompt, _own_prompt(history)),
        (delay.preempted, "preempted, for want of KV pages (`--cache-gb`)"),
    ]
    return sorted((part for part in parts if part[0] > 0), key=lambda part: -part[0])


def step_text(run: RunSteps, step: int) -> str:
    length = milliseconds(run.end_ns[step] - run.start_ns[step])
    is_estimated = run.timed[step] < 0 and not run.has_host_clock
    where = f"Step {run.number[step] + 1:,}, {run.timeline(step).kind.name}"
    return f"{where}: {run.contents(step)}; {'about ' * bool(is_estimated)}{length}"


def run_text(histories: Histories) -> str:
    run, slowest = histories.run, histories.slowest_first
    steps = f"{'the last ' * bool(run.number[0])}{_count(len(run), 'step')}"
    words = f"{_count(len(histories.all), 'request')}, {steps}, {milliseconds(run.length_ns)}"
    if len(slowest) > 1:
        median_ns = np.median([histories.all[at].first_token_ns or 0 for at in slowest])
        words += f"; median TTFT {milliseconds(median_ns)}"
    return words
