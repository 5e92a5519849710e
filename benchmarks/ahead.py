"""Lowers and compiles side by side, before any timing, all that the measurements will need."""

import gc
import multiprocessing
import os
import pickle
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed

from benchmarks.subject import LOWERED
from mpkspec.emit import nvrtc
from mpkspec.emit.source import support_source


def lower_and_pickle(model, needs, gpu):
    """In a worker. A plan and its programs are pickled as one, since they share objects."""
    sources = {source for sources_of, subject in needs for source in sources_of(subject, gpu)}
    return sources, pickle.dumps(LOWERED.get(model))


def keep(model, pickled):
    """The collector would walk the objects again and again as they arrive, and ever after."""
    gc.disable()
    try:
        if lowered := pickle.loads(pickled):
            LOWERED[model] = lowered
        gc.freeze()
    finally:
        gc.enable()


def fill_cache(jobs, gpu, with_searches=False):
    """Gives what went wrong. No thread or worker outlives it."""
    began, needs, problems = time.perf_counter(), {}, []
    for table, subject in jobs:
        for sources_of in (table.sources, *[table.searched_sources] * with_searches):
            needs.setdefault(subject.model, []).append((sources_of, subject))
    nvrtc.compile_cubins([], gpu.arch)  # NVRTC must be loaded by one thread
    fresh = multiprocessing.get_context("spawn")  # a process that has a CUDA context cannot fork
    with (
        ProcessPoolExecutor(mp_context=fresh) as workers,
        ThreadPoolExecutor(os.cpu_count()) as threads,
    ):
        lowering = {workers.submit(lower_and_pickle, *need, gpu): need[0] for need in needs.items()}
        cubins = {support_source(): threads.submit(nvrtc.compile_cubin, support_source(), gpu.arch)}
        for done in as_completed(lowering):
            model = lowering.pop(done)
            try:
                sources, pickled = done.result()
                for source in sources - cubins.keys():
                    cubins[source] = threads.submit(nvrtc.compile_cubin, source, gpu.arch)
                keep(model, pickled)
            except Exception:
                traceback.print_exc()
                problems.append(f"{model[0]} could not be lowered ahead")
    for error in filter(None, (cubin.exception() for cubin in cubins.values())):
        traceback.print_exception(error)
        problems.append("a kernel could not be compiled")
    new = sum(not cubin.result().cached for cubin in cubins.values() if not cubin.exception())
    seconds = time.perf_counter() - began
    print(f"{len(cubins)} kernels, {new} of them new, in {seconds:.0f} s", flush=True)
    return problems
