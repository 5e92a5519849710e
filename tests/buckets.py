"""Programs and engines of a lowered spec, with no checkpoint in between."""

from dataclasses import replace

import numpy as np

from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.device.numpy.backend import NumpyBackend
from mpkspec.engine.engine import Engine


def program_of(lowered, name, sms, **changes):
    (bucket,) = (bucket for bucket in lowered.buckets(sms) if bucket.name == name)
    return lowered.program(replace(bucket, **changes))


def engine_of(lowered, sms, seed=0):
    (backend := NumpyBackend(lowered, sms)).load(RandomWeights(seed))
    return Engine(backend)


def in_every_bucket(engine, tokens, one_row_tokens=20):
    """Logits by bucket. Those of one row, which take a step each, are of the last tokens only."""
    tokens, found = np.array(tokens), {}
    for name, bucket in engine.backend.buckets.items():
        first = max(0, len(tokens) - one_row_tokens) * (bucket.rows == 1)
        found[name] = engine.teacher_force(tokens, name, first)[0]
    return found
