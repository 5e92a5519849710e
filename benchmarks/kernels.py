"""The sources of the kernels that a measurement will need."""

from dataclasses import replace
from functools import cache

from benchmarks.subject import NEW_TOKENS, PROMPT_TOKENS
from mpkspec.device.cuda.backend import WIDE_FROM
from mpkspec.emit.baseline import as_launches, emit_per_op
from mpkspec.emit.source import emit_source
from mpkspec.ir.program import LONG, WIDE


@cache
def _source(subject, gpu, kind):
    gpu = gpu.imitating(subject.imitating) if subject.imitating else gpu
    return emit_source(subject.lowered().program(kind), gpu).listing.text


def _kinds(subject, gpu, prompt_tokens, new_tokens, tuning=None, more=()):
    """As `GpuExecutor` chooses them. It compiles decode and prefill steps for any request."""
    lowered = subject.lowered().tuned(tuning) if tuning else subject.lowered()
    names = {"decode", "prefill", *more, *[WIDE] * (prompt_tokens > WIDE_FROM)}
    return [
        kind
        for kind in lowered.kinds((subject.sms or gpu.sms) // subject.ranks)
        if kind.name in names
        or (kind.name == LONG and prompt_tokens + new_tokens - 2 >= kind.long_from)
    ]


def for_request(subject, gpu, prompt_tokens=PROMPT_TOKENS, new_tokens=NEW_TOKENS, more=()):
    """`more` names kinds of batch step."""
    for kind in _kinds(subject, gpu, prompt_tokens, new_tokens, more=more):
        yield _source(subject, gpu, kind)


def for_schedule(subject, gpu, tuning):
    """`reschedule` changes only the steps of one row."""
    for kind in _kinds(subject, gpu, PROMPT_TOKENS, NEW_TOKENS, tuning):
        if kind.rows == 1:
            yield _source(subject, gpu, kind)


def for_baseline(subject, gpu):
    """It is tried with its attention whole, too."""
    yield from for_request(subject, gpu)
    for kind in _kinds(subject, gpu, PROMPT_TOKENS, NEW_TOKENS):
        for tuning in (kind.tuning, kind.tuning.but(attention_parts=1)) * (kind.rows == 1):
            program = subject.lowered().program(as_launches(replace(kind, tuning=tuning)))
            yield emit_per_op(program, gpu)[1].listing.text
