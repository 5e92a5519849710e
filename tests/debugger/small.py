"""A trace small enough to work out on paper.

Op `a` (tasks 0 and 1) feeds `b` (task 2), which feeds `end` (task 4).
Op `side` (task 3) feeds only `end`.

    SM 0   task 0: ready 10, ended 40                task 2: ready 110, ended 150, starved 15
    SM 1   task 1: ready 20, ended 100, starved 30   task 3: ready 105, ended 125
           task 4: ready 170, ended 200
"""

import numpy as np

from mpkspec.ir.program import Events, Tasks
from mpkspec.trace import format as parts

TIMES = [
    (0, 10, 0, 40),
    (0, 20, 30, 100),
    (40, 110, 15, 150),
    (100, 105, 0, 125),
    (125, 170, 0, 200),
]


def _op(name, line, units, wave, unit_bytes):
    place = parts.Place(source=0, line=line, column=1)
    member = parts.Member(name=name, op="linear", size=16, place=place, callers=())
    facts = {
        "core": "matmul",
        "unit": "block",
        "layer": None,
        "main": 0,
        "regions": (),
        "weights": (),
    }
    return parts.Op(
        name=name,
        units=units,
        wave=wave,
        members=(member,),
        unit_bytes=unit_bytes,
        unit_bytes_per_token=0,
        **facts,
    )


def small_trace(*steps):
    """Each step is like TIMES, and begins where the one before ended."""
    kind = parts.Kind(
        name="decode", rows=1, sms=2, ring_slots=1, tiles_in_flight=1, prefetch_tiles=0,
        cuda="", op_lines=((1, 1),) * 4, line_map={},
    )  # fmt: skip
    manifest = parts.Manifest(
        written_by="a test", measured_on="gpu", device="a card", tick_ns=1, bytes_a_second=1e9,
        spec="small", sources=(parts.SourceFile(name="small.yaml", text="a\nb\nside\nend"),),
        overrides=(), floor_bytes=100, floor_bytes_per_token=0, kinds=(kind,),
        ops=(_op("a", 1, 2, 0, 40), _op("b", 2, 1, 1, 20), _op("side", 3, 1, 1, 0),
             _op("end", 4, 1, 2, 0)),
    )  # fmt: skip
    tasks = Tasks(
        *map(
            np.array,
            ([0, 0, 1, 2, 3], [0, 1, 0, 0, 0], [1, 2, 1, 1, 1], [0, 2, 1, 3, 4], [0, 2, 5]),
        )
    )
    events = Events(*map(np.array, ([0, 0, 1, 0, 2], [1, 2, 2], [0, 1, 2, 3, 4], [1, 1, 2, 2, 0])))
    times = np.array(steps or [TIMES])
    times[1:, :, parts.STAMPS] += np.cumsum(times[:-1, -1, parts.ENDED])[:, None, None]
    recorded = parts.Steps(np.arange(len(times)), np.ones(len(times), int), times)
    return parts.Trace(manifest, (parts.Timeline(manifest, kind, tasks, events, recorded),))
