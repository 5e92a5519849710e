"""Seeded scripts of requests, and a runner that plays one to any engine, on any device."""

from dataclasses import dataclass, replace

import numpy as np

import mpkspec
from mpkspec.engine.request import Logits, Request, Turns
from mpkspec.ir.layout import MAX_SEQUENCES, PAGE_TOKENS
from mpkspec.ir.sampling import Sampling
from mpkspec.ir.step_tables import STOP_TOKENS

LONGEST = 4 * PAGE_TOKENS
_MOST_STEPS = 20_000

# Entries of tests.families.DIVISIBLE, so that each also runs on two ranks.
MODELS = {
    "dense": "divisible-llama",
    "windowed": "divisible-gemma2",  # some layers have a window, and some have none
    "experts": "divisible-mixtral",
    "hybrid": "divisible-qwen3_5_text",  # with recurrent state, which the cache keeps snapshots of
}


@dataclass(frozen=True)
class Entry:
    request: Request
    arrives: int  # once so many steps have run, or sooner if the engine falls idle
    cancelled_after: int | None = None  # steps from its arrival
    # An earlier entry. This one then waits for its end, and its prompt comes after that one's
    # tokens, less the last `rewrites` of them.
    continues: int | None = None
    rewrites: int = 0


def _length(random, most):
    """Short ones, any ones, and those at the edge of a page or a bucket."""
    edge = random.choice([16, PAGE_TOKENS, 2 * PAGE_TOKENS]) + random.integers(-2, 2)
    return int(min(most, random.choice([random.integers(1, 6), random.integers(most) + 1, edge])))


def _sampling(random):
    if random.random() < 0.3:
        return Sampling()
    top_k, top_p = int(random.choice([0, 1, 40])), float(random.choice([1, 0.8]))
    return Sampling(float(random.choice([0.7, 1.5])), top_k, top_p, int(random.integers(1 << 63)))


def _request(random, vocabulary, buckets, longest, most_new):
    prompt = random.integers(vocabulary, size=_length(random, longest - most_new))
    if buckets and random.random() < 0.15:
        bucket = buckets[random.integers(len(buckets))]
        first = max(0, len(prompt) - int(random.integers(1, 20)))
        rows = int(random.integers(bucket.chunks)) + 1
        return Request(prompt, 0, logits=Logits(first, rows, bucket.name))
    # The last is more than the device knows of.
    stops = random.integers(vocabulary, size=random.choice([0, STOP_TOKENS, vocabulary // 10]))
    new_tokens = int(random.integers(most_new)) + 1
    return Request(prompt, new_tokens, frozenset(stops.tolist()), _sampling(random))


def _rival(random, vocabulary, longest):
    """Two such are admitted to pages for `longest` tokens, and then outgrow them."""
    prompt = random.integers(vocabulary, size=max(1, longest // 2 - PAGE_TOKENS))
    return Request(prompt, min(longest // 2, PAGE_TOKENS) + 3, sampling=_sampling(random))


def _with_common_beginnings(script, seed, vocabulary, longest):
    """Half use the prefix cache. Most of those begin with a stem, or one token away from it."""
    random = np.random.default_rng([seed, 1])
    stem, changed = random.integers(vocabulary, size=longest), []
    for entry in script:
        request, prompt = entry.request, entry.request.prompt.copy()
        if random.random() < 0.5:
            common = int(random.choice([0, PAGE_TOKENS + 5, longest, longest]))
            prompt[:common] = stem[: min(common, len(prompt))]
            if random.random() < 0.2:
                prompt[random.integers(len(prompt))] = random.integers(vocabulary)
            request = replace(request, prompt=prompt, shares_prefix=True)
        changed.append(replace(entry, request=request))
    return changed


def make_script(seed, vocabulary, buckets=(), count=12, longest=LONGEST, most_new=24):
    """No sequence passes `longest` tokens. Some requests ask for logits from one of `buckets`."""
    random, buckets = np.random.default_rng(seed), list(buckets)
    script, step, open_ended = [], 0, []
    rivals_from = random.integers(count // 3 + 1)
    for number in range(count):
        if number - rivals_from in (0, 1):
            script.append(Entry(_rival(random, vocabulary, longest), step))
            continue
        step += int(random.choice([0, 0, 1, random.integers(most_new)]))
        request = _request(random, vocabulary, buckets, longest, most_new)
        cancelled_after = int(random.integers(most_new)) if random.random() < 0.2 else None
        entry = Entry(request, step, cancelled_after)
        if not request.logits:
            if open_ended and random.random() < 0.5:
                earlier = open_ended.pop(random.integers(len(open_ended)))
                rewrites = int(random.choice([0, 0, 3, PAGE_TOKENS + 9]))
                request = replace(request, prompt=request.prompt[:20])
                entry = replace(entry, continues=earlier, rewrites=rewrites)
            if random.random() < 0.4:
                open_ended.append(number)
                request = replace(request, shares_prefix=True, conversation=Turns())
        script.append(replace(entry, request=request))
    return _with_common_beginnings(script, seed, vocabulary, longest)


def make_sharing_script(seed, vocabulary, bucket, count=16, longest=LONGEST, most_new=8):
    """Each prompt begins with some of an earlier one's. Some ask for logits from the `bucket`."""
    random, script, step = np.random.default_rng(seed), [], 0
    prompts = [random.integers(vocabulary, size=longest - most_new)]
    for _ in range(count):
        step += int(random.choice([0, 0, 2, most_new]))
        prompt = random.integers(vocabulary, size=random.integers(PAGE_TOKENS, longest - most_new))
        common = prompts[random.integers(len(prompts))][: len(prompt) - random.choice([0, 1, 30])]
        prompt[: len(common)] = common
        prompts.append(prompt)
        request = Request(prompt, int(random.integers(most_new)) + 1, sampling=_sampling(random))
        if random.random() < 0.4:
            request = Request(prompt, 0, logits=Logits(len(prompt) - 5, 4, bucket))
        request = replace(request, shares_prefix=random.random() < 0.9)
        script.append(
            Entry(request, step, int(random.integers(3)) if random.random() < 0.15 else None)
        )
    return script


def _next_turn(entry, earlier, longest):
    request = entry.request
    room = longest - request.max_length
    history = earlier.tokens[: max(0, min(room, len(earlier.tokens) - entry.rewrites))]
    prompt, turns = np.array([*history, *request.prompt]), earlier.request.conversation
    return replace(request, prompt=prompt, shares_prefix=True, conversation=turns)


def take_step(engine, sequences):
    """One, unless they have all ended."""
    before = engine.scheduler.steps
    engine.run_until(lambda: engine.scheduler.steps > before or all(s.has_ended for s in sequences))


def run_script(engine, script, longest=LONGEST, step=take_step):
    """Gives each entry's Sequence, which has ended. Its `request` has the whole prompt."""
    sequences, cancellations = {}, {}
    for now in range(_MOST_STEPS):
        is_idle = all(sequence.has_ended for sequence in sequences.values())
        if is_idle and len(sequences) == len(script):
            return [sequences[number] for number in range(len(script))]
        to_come = {n: entry for n, entry in enumerate(script) if n not in sequences}
        due = max(now, min(entry.arrives for entry in to_come.values())) if is_idle else now
        arriving = {}
        for number, entry in to_come.items():
            earlier = sequences.get(entry.continues)
            if entry.arrives <= due and entry.continues is None:
                arriving[number] = entry.request
            elif entry.arrives <= due and earlier and earlier.has_ended:
                arriving[number] = _next_turn(entry, earlier, longest)
        if arriving:
            sequences.update(zip(arriving, engine.submit(arriving.values()), strict=True))
        for number in arriving:
            if (after := script[number].cancelled_after) is not None:
                cancellations.setdefault(now + after, []).append(sequences[number])
        for sequence in cancellations.pop(now, ()):
            sequence.cancel()
        step(engine, list(sequences.values()))
    raise AssertionError("the script has not ended: some request starves")


def run_alone(engine, request):
    """On an idle engine, and without the prefix cache."""
    (sequence,) = engine.submit([replace(request, shares_prefix=False)])
    engine.run_until(lambda: sequence.has_ended)
    return sequence


def new_tokens(sequence):
    return sequence.tokens[len(sequence.request.prompt) :]


def assert_nothing_leaks(engine):
    """Once every request has ended, each page and slot is free, or idle in the prefix cache."""
    scheduler = engine.scheduler
    with engine.exclusive():
        engine.drain()
        scheduler.residents.retire_ended()
    residents, pool = scheduler.residents, scheduler.pool
    assert not (residents.running or residents.waiting or engine.backend.rings.unfinished)
    assert sorted([*pool._free, *pool.cache.idle]) == list(range(pool.size))
    assert not (pool.cache.users or residents.prefixes._published or residents.prefixes.following)
    assert sorted(residents._free_slots) == list(range(MAX_SEQUENCES))


def scarce_cache_gb(engine, longest=LONGEST):
    """A `cache_gb` under which this model holds one sequence of `longest` tokens, and no more.

    With state of a fixed size, it holds two more copies of that, or no two could ever share it.
    """
    pool = engine.scheduler.pool
    return (pool.most_needed(longest) + 2 * pool.fixed_pages) * engine.backend.page_bytes / 2**30


def load_scarce(*arguments, longest=LONGEST, **options):
    """As `mpkspec.load`, with so few pages that requests wait and are preempted."""
    with mpkspec.load(*arguments, **options) as model:
        cache_gb = scarce_cache_gb(model._engine, longest)
    return mpkspec.load(*arguments, **options, cache_gb=cache_gb)
