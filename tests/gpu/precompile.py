"""Fills MPKSPEC_CACHE with the kernels that the GPU tests ask for on an H100. It needs no GPU."""

import argparse
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from unittest import mock

from mpkspec.emit.baseline import as_launches, emit_per_op
from mpkspec.emit.nvrtc import cache_folder, compile_cubin
from mpkspec.emit.source import emit_source, support_source
from mpkspec.ir.bucket import DECODE
from mpkspec.ir.formats import FORMATS
from mpkspec.ir.gpu import CARDS, H100
from tests.gpu.injector import source_with_a_delay
from tests.gpu.models import CASES, QUICK, USUAL, WITH_BASELINE, WITH_DELAYS
from tests.toy_format import TOY


def sources_of(name):
    """Each with a label."""
    case = CASES[name]
    gpu = H100.imitating(CARDS[case.card]) if case.card else H100
    with tempfile.TemporaryDirectory() as folder:
        lowered, _ = case.lower(case.write_spec(Path(folder)))
    sms = case.sms_on(gpu) // (lowered.plan.ranks if case.share_gpu else 1)
    sources = {}
    for bucket in (bucket for bucket in lowered.buckets(sms) if bucket.name in case.buckets):
        program, label = lowered.program(bucket), f"{name} {bucket.name}"
        sources[emit_source(program, gpu).listing.text] = label
        if name in WITH_DELAYS and bucket.name == DECODE:
            sources[source_with_a_delay(program, gpu).listing.text] = f"{label} with a delay"
        if name in WITH_BASELINE and bucket.rows == 1:
            # `bench` also tries attention in one part.
            for tuning in (bucket.tuning, bucket.tuning.but(attention_parts=1)):
                launched = lowered.program(as_launches(replace(bucket, tuning=tuning)))
                sources[emit_per_op(launched, gpu)[1].listing.text] = f"{label} as the baseline"
    return sources


def _compile(source):
    with mock.patch.dict(FORMATS, {TOY.name: TOY}):  # for its header
        cubin = compile_cubin(source, H100.arch)
    spilt = f", spills {cubin.spill_bytes} bytes" * bool(cubin.spill_bytes)
    return ("cached" if cubin.cached else "compiled") + spilt


def precompile(names, jobs):
    """Gives how many failed. One failure stops none of the others."""
    failures = 0
    with ProcessPoolExecutor(jobs) as pool:
        labels = {support_source(): "the support kernels"}
        for name, emitted in [(name, pool.submit(sources_of, name)) for name in names]:
            if error := emitted.exception():
                print(f"{name}: FAILED: {error!r}", flush=True)
                failures += 1
            else:
                labels |= emitted.result()
        slowest_first = sorted(labels, key=lambda source: " rows" not in labels[source])
        compiles = {pool.submit(_compile, source): labels[source] for source in slowest_first}
        for number, done in enumerate(as_completed(compiles), 1):
            failures += bool(error := done.exception())
            outcome = f"FAILED: {error}" if error else done.result()
            print(f"{number}/{len(compiles)} {compiles[done]}: {outcome}", flush=True)
    return failures


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.precompile", description=__doc__)
    tier = parser.add_mutually_exclusive_group()
    tier.add_argument("--quick", action="store_true", help="only for the quick tests")
    tier.add_argument("--extended", action="store_true", help="for the extended tests too")
    tier.add_argument("--models", nargs="+", choices=CASES, metavar="NAME", help="only for these")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), metavar="N", help="processes")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    names = options.models or (QUICK if options.quick else CASES if options.extended else USUAL)
    print(f"filling {cache_folder()}", flush=True)
    raise SystemExit(1 if precompile(names, options.jobs) else 0)


if __name__ == "__main__":
    main()
