"""A model on the GPU, with its reference, and the ways in which tests reach into its backend."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np

import mpkspec
from mpkspec.api.model import Model
from mpkspec.checkpoint.open import open_checkpoint
from mpkspec.device.cuda.driver import Device
from mpkspec.device.cuda.kernel import memory_bytes
from mpkspec.device.open import open_backend
from mpkspec.ir.gpu import CARDS
from mpkspec.ir.step_tables import CURSOR
from tests.gpu.references import PlainReference, TransformersReference
from tests.shapes import some_tokens


class Loaded:
    def __init__(self, case, folder, gpu, cache_gb=None):
        self.case, self.folder, self.gpu = case, folder, gpu
        self.spec = case.write_spec(folder)
        lowered, context = case.lower(self.spec)
        self.lowered, self.vocabulary = lowered, lowered.graph.vocabulary
        source = "random" if case.extends else None
        checkpoint = open_checkpoint(source, lowered.spec, lowered.graph)
        if case.in_transformers:
            self.reference = TransformersReference.with_random_weights(case, lowered)
        else:
            self.reference = PlainReference(lowered, checkpoint.weights)
        with mock.patch("mpkspec.device.open.Device", partial(Device, CARDS.get(case.card))):
            placing = {"share_gpu": case.share_gpu, "cache_gb": cache_gb}
            self.backend = open_backend(lowered, "cuda", case.sms_on(gpu), **placing)
        self.model = Model(lowered, self.backend, checkpoint, context)
        self.engine = self.model._engine
        self.backend.prepare(*(b for b in case.buckets if b in self.backend.buckets), logits=True)
        self.backend.load(self.reference.weights())

    def close(self):
        self.model.close()

    def tokens(self, count):
        return some_tokens(count, self.vocabulary)

    def load_afresh(self, weights="random", **options):
        """As a user does. It needs no other kernels."""
        ranks = {"tensor_parallel": self.case.ranks, "share_gpu": self.case.share_gpu}
        return mpkspec.load(self.spec, weights, "cuda", sms=self.case.sms, **ranks, **options)


@contextmanager
def idle(engine):
    """Within this, no command is unfinished and no kernel runs."""
    with engine.exclusive() as backend:
        engine.drain()
        backend.launcher.finish()
        yield backend


def forget_prefixes(engine):
    with idle(engine):
        engine.scheduler.residents.retire_ended()
        engine.scheduler.pool.cache.pages.clear()
        engine.scheduler.start_over()


def _extents(backend):
    sizes = np.diff(backend.pages._starts) * backend.page_bytes
    return list(zip(backend.pages.extents, sizes.tolist(), strict=True))


@contextmanager
def memory_full_of(engine, byte):
    """Empties the engine, and fills its activations and its pages, and any that it adds later.

    0xFF is NaN in every type.
    """
    forget_prefixes(engine)
    with idle(engine) as backend:
        cuda, grow = backend.cuda, backend.pages.grow
        for kernel in backend.kernels.values():
            sizes = memory_bytes(kernel.program)
            for name, size_bytes in zip(("activations", "partial_sums"), sizes, strict=True):
                cuda.fill(kernel.arguments[name], size_bytes, byte)
        for extent in _extents(backend):
            cuda.fill(*extent, byte)

    def grow_and_fill(*arguments):
        grow(*arguments)
        cuda.fill(*_extents(backend)[-1], byte)

    with mock.patch.object(backend.pages, "grow", grow_and_fill):
        yield


def read_pages(engine):
    with idle(engine) as backend:
        extents = (backend.cuda.read(at, np.empty(n, np.uint8)) for at, n in _extents(backend))
        return np.concatenate(list(extents))


def read_cursors(engine):
    """Each rank's."""
    with idle(engine) as backend:
        return backend.cuda.read_all(backend.arguments["cursor"], [1], CURSOR.dtype)[:, 0]


def read_experts(backend, bucket):
    """[the bucket's rows, choices], of the step whose result is being read."""
    kernel = backend.kernels[bucket]
    return kernel.trace.experts(kernel.steps_read)


def short_launches(backend, steps):
    """As on a card that drives a display."""
    return mock.patch.object(backend, "_steps_a_launch", lambda _: steps)
