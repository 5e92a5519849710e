"""What tensor parallelism costs where the ranks share one card, and so gain nothing.

Each run of several ranks also leaves a short trace, which `docs` holds the simulator to.
"""

import statistics
import traceback
from dataclasses import replace
from unittest import mock

from benchmarks import kernels
from benchmarks.first_token import PROMPT_TOKENS
from benchmarks.subject import EXPERTS, QWEN, Subject
from benchmarks.table import Table
from mpkspec.ir.bucket import DECODE
from mpkspec.tools.bench import timing as bench
from mpkspec.trace.analysis.selection import counterpart
from mpkspec.trace.file import save_trace
from mpkspec.trace.format import Trace

BATCH, MOST_TIMES_ONE_RANK = 8, 1.2
LARGE = Subject("qwen3-32b")
RANKS_OF = {QWEN: (2, 4), LARGE: (2,), EXPERTS: (2,)}
TRACED_TOKENS = 252, 5  # of the prompt, and new: a few steps at the usual mean context


def _times(rig, subject):
    row = {"ranks": subject.ranks, "ms": rig.time_alone(subject).ms_per_step}
    if subject.spec != QWEN.spec:
        return row
    prompt = bench.random_prompt(subject.lowered(), PROMPT_TOKENS)
    row["first_token_ms"] = statistics.median(rig.first_token_runs_ms(subject, prompt))
    return row | {"batch_ms": rig.time(subject, 32, 64, rows=BATCH).ms_per_step}


def record(model, prompt, new_tokens, path):
    """Saves only the decode steps, so that the simulator finds them first."""
    with mock.patch("mpkspec.api.model.save_trace") as unsaved:
        model.generate(prompt, new_tokens, ignore_eos=True, trace=path)
    trace, _ = unsaved.call_args.args
    decode = counterpart(trace, DECODE)
    save_trace(Trace(trace.manifest.model_copy(update={"kinds": (decode.kind,)}), (decode,)), path)


def _trace(rig, subject):
    """A failure here keeps the times, and `docs` says that the trace is missing."""
    if subject.ranks == 1:
        return {}
    path = rig.folder / f"{subject.spec}-{subject.ranks}-ranks.mpktrace"
    prompt_tokens, new_tokens = TRACED_TOKENS
    prompt = bench.random_prompt(subject.lowered(), prompt_tokens)
    try:
        record(rig.model(subject), prompt, new_tokens, path)
    except Exception:
        traceback.print_exc()
        return {}
    return {"trace": path.name}


def measure(rig, subject):
    """One rank is timed here too, so that each ratio is of one card."""
    divided = [replace(subject, ranks=ranks) for ranks in (1, *RANKS_OF[subject])]
    rows = [_times(rig, each) | _trace(rig, each) for each in divided]
    for row in rows:
        row["ratio"] = row["ms"] / rows[0]["ms"]
        has_target = (subject, row["ranks"]) == (QWEN, 2)
        yield row | ({"met": row["ratio"] <= MOST_TIMES_ONE_RANK} if has_target else {})


def sources(subject, gpu):
    for ranks in (1, *RANKS_OF[subject]):
        yield from kernels.for_request(replace(subject, ranks=ranks), gpu)


RANKS = Table("ranks", tuple(RANKS_OF), measure, sources)
