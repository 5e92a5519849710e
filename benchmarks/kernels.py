"""The sources of the kernels that a measurement will need."""

from dataclasses import replace
from functools import cache

from benchmarks.subject import NEW_TOKENS, PROMPT_TOKENS
from mpkspec.emit.baseline import as_launches, emit_per_op
from mpkspec.emit.source import emit_source
from mpkspec.ir.bucket import LONG, MANY_ROWS, MOST_ROWS

_LOADED_ROWS = max(rows for rows in MANY_ROWS.values() if rows < MOST_ROWS)


@cache
def _source(subject, gpu, bucket):
    gpu = gpu.imitating(subject.imitating) if subject.imitating else gpu
    return emit_source(subject.lowered().program(bucket), gpu).listing.text


def _buckets(subject, gpu, prompt_tokens, new_tokens, sequences=1, tuning=None):
    """A model compiles all but `long` and the largest as it loads, whatever it will run."""
    lowered = subject.lowered().tuned(tuning) if tuning else subject.lowered()

    def is_needed(bucket):
        if bucket.rows == 1 and lowered.has_draft_model:
            return False
        if bucket.name == LONG:
            return prompt_tokens + new_tokens - 2 >= bucket.long_from
        return bucket.rows <= _LOADED_ROWS or sequences * prompt_tokens > _LOADED_ROWS

    return filter(is_needed, lowered.buckets((subject.sms or gpu.sms) // subject.ranks))


def for_request(subject, gpu, prompt_tokens=PROMPT_TOKENS, new_tokens=NEW_TOKENS, sequences=1):
    for bucket in _buckets(subject, gpu, prompt_tokens, new_tokens, sequences):
        yield _source(subject, gpu, bucket)


def for_schedule(subject, gpu, tuning):
    """`reschedule` changes only the steps of one row."""
    for bucket in _buckets(subject, gpu, PROMPT_TOKENS, NEW_TOKENS, tuning=tuning):
        if bucket.rows == 1:
            yield _source(subject, gpu, bucket)


def for_baseline(subject, gpu):
    """It is tried with its attention whole, too."""
    yield from for_request(subject, gpu)
    for bucket in _buckets(subject, gpu, PROMPT_TOKENS, NEW_TOKENS):
        for tuning in (bucket.tuning, bucket.tuning.but(attention_parts=1)) * (bucket.rows == 1):
            program = subject.lowered().program(as_launches(replace(bucket, tuning=tuning)))
            yield emit_per_op(program, gpu)[1].listing.text
