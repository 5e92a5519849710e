"""A kernel for each op, as far as that can be checked without a GPU."""

import re
import sys
from dataclasses import replace

import numpy as np
import pytest

from mpkspec import InputError
from mpkspec.emit.baseline import as_launches, build_per_op, emit_per_op
from mpkspec.emit.tables import fetch_table, task_table
from mpkspec.ir.gpu import H100
from mpkspec.lower.pipeline import lower

SM_SHARED_BYTES, RESERVED_BYTES = 233_472, 1024


def program_of(spec, bucket="decode", layers=2):
    lowered = lower(spec, {"num_hidden_layers": layers})
    (named,) = (own for own in lowered.buckets(H100.sms) if own.name == bucket)
    return lowered.program(as_launches(named))


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no NVRTC")
def test_two_blocks_fit_on_an_sm_without_spilling():
    kernels = build_per_op(program_of("qwen3-30b-a3b", layers=1), H100)
    cubin, shared_bytes = kernels.cubin, kernels.source.resources.shared_bytes
    assert cubin.spill_bytes == 0 and "warning" not in cubin.log
    assert cubin.registers <= 96  # five warps in a quarter of an SM
    static_bytes = max(map(int, re.findall(r"(\d+) bytes smem", cubin.log)))
    assert SM_SHARED_BYTES // (static_bytes + shared_bytes + RESERVED_BYTES) == 2
    entry_points = set(re.findall(r"entry function '(\w+)'", cubin.log))
    assert entry_points == {*kernels.launches, "plan_first_step"}


def test_a_layer_is_five_launches_and_adds_no_entry_point():
    few, more = (emit_per_op(program_of("llama-3.2-1b", layers=n), H100)[2] for n in (2, 4))
    assert len(more) - len(few) == 2 * 5 and set(few) == set(more)


@pytest.mark.parametrize(("spec", "bucket"), [("qwen3-30b-a3b", "long"), ("gemma2", "decode")])
def test_each_launch_holds_its_tasks_and_comes_after_what_they_need(spec, bucket):
    usual = program_of(spec, bucket)
    program, source, launches = emit_per_op(usual, H100)
    launch, sm = np.divmod(program.tasks.sm, H100.sms)
    assert np.array_equal(sm, usual.tasks.sm)
    assert len(program.tasks.queue_start) == len(launches) * H100.sms + 1
    waits = usual.events.wait > 0
    assert (launch[usual.events.latest_producers(launch)[usual.events.wait]] < launch)[waits].all()
    assert not fetch_table(program, source)["event"].any()  # nothing would signal one
    table = task_table(program, source)
    assert not table["wait_count"].any() and np.flatnonzero(table["signal_count"]) == len(table) - 1
    assert (launch == len(launches) - 1).sum() == 1  # no block reads the count of steps as it grows

    text, ops, follows = source.listing.text, program.plan.ops, "FOLLOWS_STEP"
    kinds = re.findall(r"^namespace (\w+)", text, re.MULTILINE)
    for number, name in enumerate(launches):
        body = text.partition(f"\n{name}(")[2].partition("\n}")[0]
        own = set(program.tasks.op[launch == number].tolist())
        assert set(re.findall(r"(\w+)::run", body)) == {kinds[source.kind_of_op[op]] for op in own}
        assert all(kinds[int(k)] == n for k, n in re.findall(r"== (\d+)\) return (\w+)", body))
        assert f"run_wave<{follows}>" in body
        follows = "FOLLOWS_ROUTE" if any(ops[op].core.choices for op in own) else "FOLLOWS_OP"


@pytest.mark.parametrize(
    ("card", "reason"),
    [({"arch": "sm_89"}, "came with sm_90"), ({"shared_bytes": 65_536}, "too little shared")],
)
def test_a_card_that_cannot_overlap_launches_is_refused(card, reason):
    with pytest.raises(InputError, match=reason):
        emit_per_op(program_of("qwen3-0.6b"), replace(H100, **card))


@pytest.mark.parametrize(
    ("options", "reason"), [(("--device", "cpu"), "needs a GPU"), (("--batch", 2), "one sequence")]
)
def test_bench_refuses(cli, tiny_spec, options, reason):
    status, output, errors = cli("bench", tiny_spec, "--baseline", *options)
    assert status == 2 and not output and reason in errors
