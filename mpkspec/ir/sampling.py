"""Gumbel-max sampling. cuda/sample/gumbel.cuh is the device's twin, with the same noise."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpkspec.ir.values import Array

MOST_BIASES = 1024  # tokens in a request's logit_bias
TOP_LOGPROBS = 20  # the most that are given for a position


class Logprob(NamedTuple):
    """By the model's own logits, before any bias, penalty, mask or temperature."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens in its place, in falling order


def scramble(x: Array) -> Array:
    """A hash of uint32s. The twin of scramble() in cuda/base/ptx.cuh."""
    x = (x ^ x >> 16) * np.uint32(0x9E3779B1)
    x = (x ^ x >> 15) * np.uint32(0x85EBCA77)
    return np.asarray(x ^ x >> 16)


@dataclass(frozen=True)
class Sampling:
    """In vLLM's order: bias, penalties, temperature, min-p, top-k, and top-p of what is left.

    Tokens that tie with the last one kept are kept too. `kept` and `draw` take logits to which
    ir/penalties.py has applied the bias and the penalties.
    """

    temperature: float = 0  # 0 is greedy; else at least 1e-6
    top_k: int = 0  # 0 keeps all
    top_p: float = 1  # above 0
    seed: int = 0  # below 2 ** 64
    min_p: float = 0  # up to 1: the least probability that is kept, as a share of the best token's
    presence_penalty: float = 0  # taken off the logit of each token that has been generated,
    frequency_penalty: float = 0  # and this for each time that it has
    repetition_penalty: float = 1  # above 0; as in transformers, the prompt's tokens count too
    logit_bias: tuple[tuple[int, float], ...] = ()  # tokens, and what is added to their logits

    @staticmethod
    def of(record: Array) -> "Sampling":
        """From the record in ir/step_tables.py."""
        seed, temperature, top_p, top_k, min_p = record.item()
        return Sampling(temperature, top_k, top_p, seed, min_p)

    @property
    def has_penalties(self) -> bool:
        """Or a bias."""
        penalties = self.presence_penalty, self.frequency_penalty, self.repetition_penalty
        return penalties != (0, 0, 1) or bool(self.logit_bias)

    def kept(self, logits: Array) -> Array:
        falling = np.sort(logits)[::-1].astype(np.float64)
        if self.min_p:
            falling = falling[falling >= falling[0] + self.temperature * np.log(self.min_p)]
        if 0 < self.top_k < len(falling):
            falling = falling[falling >= falling[self.top_k - 1]]
        if self.top_p < 1:
            mass = np.exp((falling - falling[0]) / self.temperature)
            count = np.count_nonzero(np.cumsum(mass) - mass < self.top_p * mass.sum())
            falling = falling[: max(1, count)]  # a tiny top-p reaches the device as 0
        return np.flatnonzero(logits >= falling[-1])

    def _noise(self, tokens: Array, position: int) -> Array:
        """Exponentially distributed, and fixed by the seed, the position and the token."""
        low, high = np.array([[self.seed & 0xFFFFFFFF], [self.seed >> 32]], np.uint32)
        inner = scramble(scramble(low + np.uint32(0x9E3779B9)) + np.uint32(position))
        outer = scramble(inner ^ scramble(high + np.uint32(0x7F4A7C15)))
        bits = scramble(scramble(tokens.astype(np.uint32) + inner) ^ outer)
        return np.asarray(-np.log1p(-(bits + 0.5) / 2**32))

    def draw(self, logits: Array, position: int) -> int:
        """The kept token with the least noise over its probability wins."""
        if not self.temperature or not np.isfinite(logits.max()):
            return int(logits.argmax())
        tokens = self.kept(logits)
        scaled = (logits[tokens].astype(np.float64) - logits.max()) / self.temperature
        return int(tokens[(scaled - np.log(self._noise(tokens, position))).argmax()])
