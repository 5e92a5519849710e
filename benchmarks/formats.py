"""A step's time with the weights in fewer bits, against a floor that counts those bits."""

from benchmarks.rig import against_floor
from benchmarks.subject import Subject
from benchmarks.table import Table

MOST_TIMES_FLOOR = {  # by the batch
    Subject("qwen3-8b", quantize="int4"): {1: 1.42, 8: 1.5, 32: 1.6},
    Subject("qwen3-8b", quantize="nvfp4"): {1: None},
    Subject("qwen3-8b", quantize="lossless", weights="random:heavy"): {1: 1.09},
    Subject("gpt-oss-20b"): {1: 1.4},
    Subject("gpt-oss-120b"): {1: 1.45},
}


def measure(rig, subject):
    format = subject.lowered().spec.quantize.plain()["format"]
    for rows, target in MOST_TIMES_FLOOR[subject].items():
        yield against_floor(rig.time(subject, rows=rows), target) | {"format": format}


FORMATS = Table("formats", tuple(MOST_TIMES_FLOOR), measure)
