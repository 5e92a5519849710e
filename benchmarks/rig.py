"""The card, its measured bandwidth, and the one model that is loaded on it."""

import gc
import statistics
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

from benchmarks.subject import NEW_TOKENS, PROMPT_TOKENS
from mpkspec.api.model import load_lowered
from mpkspec.device import open as devices
from mpkspec.tools.bench import timing as bench
from mpkspec.tools.bench.batch import time_batch


def _imitating(gpu):
    if gpu is None:
        return nullcontext()
    return mock.patch.object(devices, "Device", partial(devices.Device, gpu))


class Rig:
    """It opens the card only when asked for it, so tables that need none run anywhere."""

    def __init__(self, folder, runs_on="cuda"):
        self.folder = folder  # of the results
        self.runs_on = runs_on  # "cpu" tries a measurement out, with a small spec
        self._device = self._bandwidth = self._card = self._subject = self._model = None
        self._free_before_bytes = 0

    @property
    def device(self):
        """Held open, so that each load does not make the CUDA context again."""
        self._device = self._device or devices.open_device(self.runs_on)
        return self._device

    @property
    def bandwidth(self):
        self._bandwidth = self._bandwidth or bench.measure_bandwidth(self.runs_on)
        return self._bandwidth

    def card(self):
        """For the record. Asked before any load, it sees what an empty context takes."""
        if self._card is None:
            free_bytes, total_bytes = map(int, self.device.call("cuMemGetInfo"))
            self._card = {
                "name": self.device.gpu.name,
                "sms": self.device.gpu.sms,
                "driver": int(self.device.call("cuDriverGetVersion")),
                "context_mb": (total_bytes - free_bytes) / 1e6,
                "bandwidth_gb_s": self.bandwidth.bytes_a_second / 1e9,
                "void": self.bandwidth.is_suspect,
            }
        return self._card

    def model(self, subject):
        if subject != self._subject:
            self.unload()
            self._free_before_bytes = self.device.free_bytes() if self.device else 0
            with _imitating(subject.imitating):
                self._model = load_lowered(
                    subject.lowered(),
                    subject.weights,
                    self.runs_on,
                    sms=subject.sms,
                    share_gpu=True,
                    cache_gb=subject.cache_gb,
                )
            self._subject = subject
            gc.freeze()  # a collection that walked every lowered model would stall a timed run
        return self._model

    def used_bytes(self):
        """By the loaded model, and by all that it has run."""
        return self._free_before_bytes - self.device.free_bytes()

    def time(self, subject, prompt_tokens=PROMPT_TOKENS, new_tokens=NEW_TOKENS, rows=1):
        """As `mpkspec bench` does."""
        prompts = bench.random_prompts(subject.lowered(), prompt_tokens, rows)
        return self.beside_floor(subject, time_batch(self.model(subject), prompts, new_tokens))

    def time_alone(self, subject, prompt_tokens=PROMPT_TOKENS, runs=3, prefix_cache=False):
        """One sequence. With `prefix_cache`, only the short first run has to prefill."""
        model, prompt = self.model(subject), bench.random_prompt(subject.lowered(), prompt_tokens)
        cold, *timed = (
            model.generate(prompt, count, ignore_eos=True, prefix_cache=prefix_cache)
            for count in (2, *[NEW_TOKENS] * runs)  # the first loads the kernels
        )
        timing = bench.timing_of(timed)
        if prefix_cache:
            timing = replace(timing, first_token_ms=cold.first_token_ms)
        return self.beside_floor(subject, timing)

    def beside_floor(self, subject, timing):
        return bench.beside_floor(subject.lowered(), timing, self.bandwidth, share_gpu=True)

    def first_token_runs_ms(self, subject, prompt):
        return [run.first_token_ms for run in bench.time_runs(self.model(subject), prompt, 1)]

    def unload(self):
        model, self._model, self._subject = self._model, None, None
        if model:
            model.close()

    def close(self):
        """This releases the context, and with it any fault that a kernel left there."""
        device, self._device = self._device, None
        try:
            self.unload()
        finally:
            if device:
                device.close()


def first_token_row(rig, subject, prompt_tokens, most_ms=None):
    prompt = bench.random_prompt(subject.lowered(), prompt_tokens)
    runs_ms = rig.first_token_runs_ms(subject, prompt)
    row = {"ms": statistics.median(runs_ms), "runs_ms": runs_ms, "target": most_ms}
    return row | ({"met": row["ms"] <= most_ms} if most_ms else {})


def against_floor(timed, most_times_floor=None):
    """The row of a Benchmark."""
    row = {
        "rows": timed.batch,
        "prompt_tokens": timed.prompt_tokens,
        "new_tokens": timed.new_tokens,
        "context_tokens": timed.context_tokens,
        "distinct_experts": timed.distinct_experts,
        "ms": timed.ms_per_step,
        "runs_ms": timed.runs_ms,
        "floor_ms": timed.floor_ms,
        "ratio": timed.ratio_to_floor,
        "target": most_times_floor,
        "first_token_ms": timed.first_token_ms,
    }
    return row | ({"met": timed.ratio_to_floor <= most_times_floor} if most_times_floor else {})
