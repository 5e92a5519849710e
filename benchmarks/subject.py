"""A model that is measured, and the case that it is measured in."""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from mpkspec.api.drafter import with_draft
from mpkspec.ir.gpu import Gpu
from mpkspec.lower.pipeline import Lowered, lower, with_format_overrides
from mpkspec.schema.tuning import Tuning
from mpkspec.tools.tune.candidates import paced_like
from tests.shapes import REAL, write_spec

PROMPT_TOKENS, NEW_TOKENS = 192, 128
LOWERED = {}  # by `Subject.model`


@dataclass(frozen=True)
class _LoweredOnce(Lowered):
    """Keeps its programs, for compiling ahead and for every later load and schedule."""

    programs: dict = field(default_factory=dict)

    def program(self, bucket):
        unpaced = replace(bucket, tuning=paced_like(bucket.tuning, Tuning()))
        if unpaced not in self.programs:
            self.programs[unpaced] = super().program(bucket)
        program = self.programs[unpaced]
        return program if program.bucket == bucket else replace(program, bucket=bucket)


def _lower(spec, overrides, ranks, quantize, kv_cache, draft):
    with tempfile.TemporaryDirectory() as folder:
        reference = write_spec(Path(folder), *REAL[spec]) if spec in REAL else spec
        lowered = lower(
            reference, with_format_overrides(dict(overrides), quantize, kv_cache), ranks
        )
    return with_draft(_LoweredOnce(lowered.spec, lowered.graph, lowered.plan), draft)


@dataclass(frozen=True)
class Subject:
    """All that decides what is loaded. Tables that name equal subjects share one load."""

    spec: str  # a shipped one, or a published shape
    overrides: tuple[tuple[str, object], ...] = ()
    schedule: tuple[tuple[str, object], ...] = ()
    sms: int | None = None  # None for all
    imitating: Gpu | None = None
    ranks: int = 1  # that share the card
    cache_gb: float | None = None  # not in the label, as no table measures two sizes
    quantize: str | None = None
    kv_cache: str | None = None
    draft: str | None = None
    weights: str = "random"  # not in the label either

    @property
    def label(self):
        words = [self.spec, *(f"{name}={value}" for name, value in self.overrides + self.schedule)]
        if self.quantize:
            words.append(f"quantize={self.quantize}")
        if self.kv_cache:
            words.append(f"kv_cache={self.kv_cache}")
        if self.draft:
            words.append(f"draft={self.draft}")
        if self.sms:
            words.append(f"sms={self.sms}")
        if self.ranks > 1:
            words.append(f"ranks={self.ranks}")
        if self.imitating:
            words.append(f"as={self.imitating.arch}-{self.imitating.shared_bytes // 1024}KiB")
        return " ".join(words)

    @property
    def model(self):
        """What its plan depends on."""
        return self.spec, self.overrides, self.ranks, self.quantize, self.kv_cache, self.draft

    def lowered(self):
        if self.model not in LOWERED:
            LOWERED[self.model] = _lower(*self.model)
        lowered = LOWERED[self.model]
        if self.schedule:
            return lowered.tuned(lowered.tuning.but(**dict(self.schedule)))
        return lowered


QWEN_SMALL, LLAMA, QWEN = DENSE = tuple(map(Subject, ("qwen3-0.6b", "llama-3.2-1b", "qwen3-8b")))
QWEN_FP8, EXPERTS, SMOL = map(Subject, ("qwen3-8b-fp8", "qwen3-30b-a3b", "smollm2-135m"))
EXPERTS_9_GIB = replace(EXPERTS, cache_gb=9)
SMOL_CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
