"""Requests that put chosen rows into steps. A workload takes an engine, and gives its sequences."""

import numpy as np

from mpkspec.engine.request import Logits, Request
from mpkspec.ir.bucket import DECODE
from mpkspec.ir.sampling import Sampling

# On both sides of a bucket's end and of a matmul's tile of rows, and nearly the most.
MIXED_ROWS = (16, 17, 32, 33, 127, 128, 129, 255, 256, 257, 1100, 2041)
# Of the sequences that decode: none, at the end of a page, and long enough to be split between SMs.
_CONTEXTS = (0, 37, 63, 300, 1500)
_SAMPLINGS = (Sampling(), Sampling(0.8, 20, seed=1))
_DECODED, _MOST_RETURNED = 80, 240


def together(requests):
    def workload(engine):
        engine.finish(sequences := engine.submit(requests))
        return sequences

    return workload


def teacher_forced(tokens, bucket, first=0):
    """One sequence, in the largest chunks that the bucket returns logits for."""
    return together(
        [Request(np.array(tokens), 0, logits=Logits(first, bucket.chunks, bucket.name))]
    )


def decoding_together(vocabulary, bucket, count, longest=150, steps=6):
    """So many sequences of ragged lengths, each with one row in a step."""
    random = np.random.default_rng(count)
    return together(
        [
            Request(
                random.integers(vocabulary, size=first + steps), 0, logits=Logits(first, 1, bucket)
            )
            for first in random.integers(min(longest, 2000 // count), size=count).tolist()
        ]
    )


def _prompts(random, vocabulary, rows):
    """Their first step has so many rows. It returns the logits of all that it can, from two."""
    returned = min(rows, _MOST_RETURNED)
    firsts_and_lengths = [(rows - returned, rows - returned + 8)] * (rows > returned)
    firsts_and_lengths += [(0, returned // 3), (0, returned - returned // 3)]
    return [
        Request(random.integers(vocabulary, size=length), 0, logits=Logits(first, length, DECODE))
        for first, length in firsts_and_lengths
    ]


def mixed(vocabulary):
    """Prompts arrive while others decode, and bring a step to each of MIXED_ROWS in turn."""

    def workload(engine):
        random = np.random.default_rng(0)
        tokens = [random.integers(vocabulary, size=n + _DECODED) for n in _CONTEXTS]
        requests = [
            Request(own, 0, logits=Logits(len(own) - _DECODED, 1, DECODE)) for own in tokens
        ]
        requests += [
            Request(random.integers(vocabulary, size=21), _DECODED, sampling=sampling)
            for sampling in _SAMPLINGS
        ]
        decoding, prompts = engine.submit(requests), []
        engine.run_until(lambda: all(s.logits or s.times_s or s.has_ended for s in decoding))
        for rows in MIXED_ROWS:
            own = engine.submit(_prompts(random, vocabulary, rows - len(decoding)))
            engine.finish(own)
            prompts += own
        engine.finish(decoding)
        return decoding + prompts

    return workload


def ragged_requests(vocabulary, count, **more):
    random = np.random.default_rng(0)
    sizes = zip(random.integers(1, 150, count), random.integers(1, 40, count), strict=True)
    return [
        Request(random.integers(vocabulary, size=size), int(new), **more) for size, new in sizes
    ]
