"""The tables that the device builds are those of its NumPy twin."""

import copy
import itertools
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np

from mpkspec.device.numpy.tables import Planner
from mpkspec.ir.layout import MAX_SEQUENCES
from mpkspec.ir.step_tables import CURSOR, SEQUENCE, TOKEN_NAN, step_record
from tests.engine import scripts
from tests.gpu import workloads
from tests.gpu.models import on


def _read_state(backend):
    """Each rank's sequences, page tables and cursor, which last from step to step."""
    cuda, pages, at = backend.cuda, backend.pages, backend.arguments
    shape = MAX_SEQUENCES * len(backend.lowered.plan.page_windows), pages.table_pages
    return (
        cuda.read_all(at["sequences"], [MAX_SEQUENCES], SEQUENCE.dtype),
        cuda.read_all(pages.tables_address, shape, np.uint32),
        cuda.read_all(at["cursor"], [1], CURSOR.dtype)[:, 0],
    )


def _twin_of(backend):
    rings = copy.copy(backend.rings)
    rings.results = rings.results.copy()
    twin = Planner(rings, len(backend.lowered.plan.page_windows))
    twin.sequences, twin.page_tables, cursor = (of_ranks[0] for of_ranks in _read_state(backend))
    twin.command, twin.step, twin.serial = cursor.item()
    return twin


def _follow(twin, program, results, most_steps):
    """Takes a launch's steps, with the tokens that the device chose. Gives each step's tables."""
    steps, tables = [], twin.plan(program)
    while tables["head"]["rows"]:
        steps.append(tables)
        following = twin.plan(program) if len(steps) < most_steps else np.zeros_like(tables)
        tokens = [None] * MAX_SEQUENCES
        for chunk in tables["chunk"][: tables["head"]["chunks"]]:
            if chunk["outputs"] and (token := int(results.flat[chunk["result"]])) != TOKEN_NAN:
                tokens[chunk["first_output"]] = token
        twin.advance(tables, following, tokens)
        tables = following
    return steps


def _assert_same_tables(found, expected, has_pieces):
    head = expected["head"]
    counts = {"row": head["rows"], "chunk": head["chunks"], "output": head["outputs"]}
    counts["piece"] = (head["prefill_pieces"] + head["decode_pieces"]) * has_pieces
    for name in (name for name in head.dtype.names if has_pieces or "pieces" not in name):
        assert found["head"][name] == head[name], name
    for name, count in counts.items():
        assert found[name][:count].tolist() == expected[name][:count].tolist(), name


@contextmanager
def compared_with_the_twin(backend):
    """Launches are cut short, and the last step of each is compared. Gives counts of those."""
    launcher, lengths, seen = backend.launcher, itertools.cycle([2, 1, 3, 2, 5]), Counter()
    launch, submit = launcher.launch, backend.submit

    def launch_and_compare(kernel, values):
        twin, program, most_steps = _twin_of(backend), kernel.program, next(lengths)
        launch(kernel, values | {"max_steps": most_steps})
        launcher.finish()
        steps = _follow(twin, program, backend.rings.results, most_steps)
        record = step_record(program.bucket.rows, program.plan.decode_parts)
        for tables in backend.cuda.read_all(kernel.arguments["steps"], [2], record.dtype):
            if steps:
                found = tables[(len(steps) - 1) % 2]
                _assert_same_tables(found, steps[-1], program.bucket.rows > 1)
        for sequences, page_tables, cursor in zip(*_read_state(backend), strict=True):
            assert cursor.item() == (twin.command, twin.step, twin.serial)
            assert np.array_equal(sequences, twin.sequences)
            assert np.array_equal(page_tables, twin.page_tables)
        assert np.array_equal(backend.rings.results, twin.rings.results)
        seen[program.bucket.name, "first" if len(steps) == 1 else "later"] += bool(steps)
        seen["split"] += bool(steps) and bool((steps[-1]["piece"]["parts"] > 1).any())

    def submit_without_launching(command):
        """So that a launch finds two commands, and plans the second's step within the first's."""
        with mock.patch.object(launcher, "is_busy", lambda: True):
            submit(command)

    with (
        mock.patch.object(launcher, "launch", launch_and_compare),
        mock.patch.object(backend, "submit", submit_without_launching),
    ):
        yield seen


@on("dense", "gemma2", "two-ranks")
def test_the_tables_are_the_twins(loaded):
    engine, vocabulary = loaded.engine, loaded.vocabulary
    stopping = workloads.ragged_requests(vocabulary, 300, stop_tokens=frozenset(range(0, 320, 40)))
    with compared_with_the_twin(loaded.backend) as seen:
        workloads.mixed(vocabulary)(engine)
        workloads.together(stopping)(engine)
        for seed in range(2):
            buckets = engine.backend.buckets.values()
            scripts.run_script(engine, scripts.make_script(seed, vocabulary, buckets, 30))
        loaded.model.generate([1], 40)
    for bucket in ("decode", "rows32", "rows128", "rows2048"):
        assert seen[bucket, "first"] and seen[bucket, "later"], seen
    assert seen["split"]
