"""The whole search: for a loaded model, for a spec on a card, or by the simulator alone."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

from mpkspec.api.model import Model, load_lowered
from mpkspec.arguments import check_count
from mpkspec.device.cuda.driver import Device, NoGpuError
from mpkspec.device.open import open_device
from mpkspec.emit.kernel import Kernel, build_kernels
from mpkspec.emit.nvrtc import compile_cubins, compile_pool
from mpkspec.errors import InputError
from mpkspec.ir.bucket import DECODE
from mpkspec.lower.pipeline import Lowered
from mpkspec.schema import limits
from mpkspec.tools.bench.timing import backend_of
from mpkspec.tools.tune.candidates import Case, Space, Stretch
from mpkspec.tools.tune.card import CardTimer, compile_all
from mpkspec.tools.tune.search import Search, Trial, Tuned
from mpkspec.tools.tune.shortlist import Shortlist, shortlist
from mpkspec.trace.profile import DEFAULT, load_profile

log = logging.getLogger("mpkspec")


class _Ready(NamedTuple):
    space: Space
    short: Shortlist
    kernels: dict[Stretch, Kernel]


def _check(case: Case, context: int) -> None:
    if case.prompt_tokens < 1 or case.new_tokens < 2:
        raise InputError("timing a step takes at least one prompt token and two new ones")
    if case.length > context:
        raise InputError(f"{case} are beyond the context of {context:,}; ask for fewer")


def _get_ready(space: Space) -> _Ready:
    short = shortlist(space, load_profile(DEFAULT))
    return _Ready(space, short, compile_all(space, short.candidates))


def _cache_the_largest_kernel(space: Space) -> None:
    """A model compiles the other buckets of many rows as it loads."""
    *_, smaller, largest = sorted(space.lowered.buckets(space.sms), key=lambda bucket: bucket.rows)
    if space.case.length > smaller.rows:
        build_kernels([space.lowered.program(largest)], space.gpu)


def _start(pool: ThreadPoolExecutor, space: Space) -> Future[_Ready]:
    compile_cubins([], space.gpu.arch)  # NVRTC must be loaded by one thread
    pool.submit(
        _cache_the_largest_kernel, space
    )  # the first long prompt would meet any error again
    return pool.submit(_get_ready, space)


def _measure(model: Model, ready: _Ready) -> Tuned:
    space, short, kernels = ready
    timer = CardTimer(model, space, kernels, short.predicted_ms[short.defaults])
    with timer.leaving_no_mark():
        search = Search(timer, short.defaults)
        best = search.fastest(short.candidates)
        own = [space.present] * (space.present in short.candidates)
        winner, winner_ms, defaults_ms = search.confirm([best, *own])
    measured = {tuning: ms for tuning, ms in search.measured_ms.items() if math.isfinite(ms)}
    tried = [
        Trial(tuning, short.predicted_ms.get(tuning), measured.get(tuning))
        for tuning in short.predicted_ms | measured
    ]
    where = space.gpu.name, space.sms, space.case
    return Tuned(*where, False, winner, winner_ms, short.defaults, defaults_ms, tried)


def tune_model(model: Model, prompt_tokens: int = 192, new_tokens: int = 128) -> Tuned:
    """Searches on the GPU that holds `model`, which keeps the schedule that it was loaded with."""
    backend, case = backend_of(model), Case(prompt_tokens, new_tokens)
    _check(case, model.max_context)
    space = Space(backend.lowered, backend.cuda.gpu, backend.buckets[DECODE].sms, case)
    with compile_pool(2) as pool:
        ready = _start(pool, space)
    return _measure(model, ready.result())


def tune_by_simulator(lowered: Lowered, case: Case, sms: int | None) -> Tuned:
    profile = load_profile(DEFAULT)
    space = Space(lowered, profile.gpu, sms or profile.sms, case)
    short = shortlist(space, profile, for_a_card=False)
    ms, where = short.predicted_ms, (profile.device, space.sms, case)
    tried = [Trial(tuning, predicted, None) for tuning, predicted in ms.items()]
    return Tuned(
        *where, True, short.best, ms[short.best], short.defaults, ms[short.defaults], tried
    )


def _find_card(choice: str) -> Device | None:
    if choice != "auto":
        return open_device(choice)
    try:
        return Device()
    except NoGpuError as error:
        log.warning("no usable GPU (%s): tuning by the simulator alone", error)
        return None


def tune_spec(
    lowered: Lowered,
    case: Case,
    weights: str,
    device: str,
    sms: int | None,
    if_no_card: Callable[[], None],
    share_gpu: bool = False,
) -> Tuned:
    """Simulates and compiles while the model loads. `if_no_card` may refuse the search."""
    _check(case, lowered.graph.most_positions or limits.SIZE)
    sized = lowered.for_context(case.length)
    if (card := _find_card(device)) is None:
        if_no_card()
        return tune_by_simulator(sized, case, sms)
    with closing(card), compile_pool(2) as pool:
        sms = card.gpu.sms if sms is None else check_count("the SMs", sms, card.gpu.sms)
        log.info("loading %s on %s", lowered.spec.name, card.gpu.name)
        on_a_card = lowered.plan.ranks if share_gpu else 1
        ready = _start(pool, Space(sized, card.gpu, max(1, sms // on_a_card), case))
        with load_lowered(lowered, weights, "cuda", case.length, sms, share_gpu=share_gpu) as model:
            pool.shutdown()  # no thread may compete with the timing
            if backend_of(model).lowered.graph.ties != sized.graph.ties:  # so other kernels
                return tune_model(model, case.prompt_tokens, case.new_tokens)
            return _measure(model, ready.result())
