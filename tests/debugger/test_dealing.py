"""The host's twin of the dispatcher gives each worker the jobs that the real one does."""

import re
import shutil
import subprocess
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest

from mpkspec.device.numpy.tables import _pieces
from mpkspec.emit.prelude import layout_constants
from mpkspec.ir import records, step_tables
from mpkspec.ir.layout import THIN_ROWS
from mpkspec.trace.work import dealing

CUDA = Path(__file__).parents[2] / "cuda"


def header(name, only=".*"):
    text = re.search(only, (CUDA / name).read_text("utf-8"), re.DOTALL)[0]
    text = text.replace("constexpr u32 thin_", "u32 thin_")  # THIN_BLOCKS is a variable here
    return re.sub(r"(?m)^\s*#(include|pragma).*", "", text)


@pytest.fixture(scope="module")
def dispatch(tmp_path_factory):
    """Gives the jobs of each line of words, as a flat list of numbers."""
    if not (compiler := shutil.which("c++")):
        pytest.skip("needs a C++ compiler")
    numbers = {name: n for name, n in vars(records).items() if name.isupper() and type(n) is int}
    shared = records.MANY_ROWS_FETCH, step_tables.PIECE, step_tables.STEP_HEAD
    inserted = {
        "CONSTANTS": [
            *layout_constants(),
            *(f"constexpr u32 {k} = {numbers[k]};" for k in numbers),
        ],
        "RECORDS": [
            *(line for record in shared for line in record.cuda()),
            header("kernel/job.cuh"),
        ],
        "DISPATCHER": [
            header("attention/cache.cuh", r"struct Slabs .*?\n};"),
            *map(header, ("matmul/tiling.cuh", "kernel/dispatcher.cuh")),
        ],
    }
    source = Path(__file__).with_name("host_dispatcher.cpp").read_text("utf-8")
    for marker, lines in inserted.items():
        source = source.replace(f"// {marker}", "\n".join(lines))
    program = tmp_path_factory.mktemp("dispatcher") / "run"
    command = [compiler, "-std=c++20", "-w", "-x", "c++", "-", "-o", program]
    subprocess.run(command, input=source, text=True, check=True)

    def run(lines):
        text = "\n".join(" ".join(map(str, words)) for words in lines)
        done = subprocess.run([program], input=text, text=True, check=True, capture_output=True)
        return [list(map(int, line.split())) for line in done.stdout.splitlines()]

    return run


def assert_same_jobs(theirs, ours):
    for flat, columns in zip(theirs, ours, strict=True):
        real = np.reshape(flat, (-1, len(columns))).tolist()
        assert sorted(real) == sorted(np.transpose(columns).tolist())


def up_to(rng, most):
    """Small numbers are as likely as large ones."""
    return int(np.exp(rng.uniform(0, np.log(most + 1))))


def random_chunks(rng):
    count = up_to(rng, 40)
    rows = [up_to(rng, 600) if rng.random() < 0.3 else 1 for _ in range(count)]
    return np.array([up_to(rng, 30_000) - 1 for _ in range(count)]), np.array(rows)


def test_matmul_jobs(dispatch):
    rng, lines, ours = np.random.default_rng(0), [], []
    for of_pairs, thin_blocks, cluster in [
        (0, 0, 1),
        (1, 0, 1),
        (0, 2, 1),
        (0, 4, 1),
        (0, 0, 2),
        (1, 0, 2),
    ] * 80:
        blocks = up_to(rng, 800) if cluster == 1 else 16 * up_to(rng, 50) - int(rng.integers(8))
        slice_strips = int(rng.choice([1, 2, 4]))
        sizes = cluster * up_to(rng, 132 // cluster), blocks, up_to(rng, 200), slice_strips
        tile_rows, band_blocks = int(rng.choice([32, 128, 256])), int(rng.choice([0, 0, 8, 24]))
        shape = dealing.MatmulShape(*sizes, tile_rows, thin_blocks, cluster, band_blocks)
        most_rows = THIN_ROWS if thin_blocks else 8 * shape.tile_rows
        rows = [up_to(rng, most_rows) for _ in range(up_to(rng, 20) if of_pairs else 1)]
        lines.append(["me"[of_pairs], *astuple(shape), len(rows), *rows])
        ours.append(dealing.matmul_jobs(shape, np.array(rows), of_pairs)[:5])
    assert_same_jobs(dispatch(lines), ours)


def test_attention_jobs(dispatch):
    rng, lines, ours = np.random.default_rng(1), [], []
    for _ in range(200):
        group, bundles = [(1, 1), (4, 1), (7, 1), (16, 2)][rng.integers(4)]
        window, tile_slabs = int(rng.choice([0, 21, 4096])), rng.choice([1, 2, 4], 2).tolist()
        sizes, parts = (up_to(rng, 132), up_to(rng, 8), group, bundles), up_to(rng, 256)
        prefill = [(128, 1), (128, 2), (32, 1)][rng.integers(3)]
        shape = dealing.AttentionShape(*sizes, window or None, *tile_slabs, parts, *prefill)
        listed = dealing.pieces(*(chunks := random_chunks(rng)), parts)
        counts = np.sum(~listed.decodes), len(listed.rows)
        pieces = np.transpose(listed[:4]).flat
        lines.append(["a", *sizes, window, *tile_slabs, *prefill, *counts, *pieces])
        jobs = dealing.attention_jobs(shape, *chunks)
        ours.append((jobs.worker, jobs.slabs))
    assert_same_jobs(dispatch(lines), ours)


@pytest.mark.parametrize(("block", "slabs"), [(16, 3), (7, 3), (2, 2)])
def test_every_row_of_a_drafters_block_sees_to_its_end(dispatch, block, slabs):
    """The chunk has the positions 30 to 37, and the third slab begins at 32."""
    start = ["b", 1, 30, 38, 1, 4, 1, block, 1, 1, 128, 1]
    whole, by_row = dispatch(
        [[*start, 1, 1, 30, 8, 0, 1], [*start, 0, 2, 30, 1, 0, 1, 37, 1, 0, 1]]
    )
    assert whole == [0, slabs] and by_row == [0, slabs] * 2


def test_the_pieces_are_the_planner_s():
    rng = np.random.default_rng(2)
    for _ in range(100):
        (position, rows), parts = random_chunks(rng), up_to(rng, 256)
        chunks = np.zeros(len(rows), step_tables.CHUNK.dtype)
        chunks["position"], chunks["rows"] = position, rows
        planned, of_prompts = _pieces(chunks, parts)
        table, ours = (
            np.array(planned, step_tables.PIECE.dtype),
            dealing.pieces(position, rows, parts),
        )
        assert np.sum(~ours.decodes) == of_prompts
        for name in ("position", "rows", "part", "parts"):
            assert np.array_equal(getattr(ours, name), table[name])
