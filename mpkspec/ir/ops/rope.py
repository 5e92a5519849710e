import math
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from mpkspec.ir.expr import Expr, Position, Swap, Unary, Vector
from mpkspec.ir.ops.base import Builder, HeadDim, Op, Operand, OpError, count_groups
from mpkspec.ir.values import Array
from mpkspec.schema.document import Section

_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class Frequencies(Section):
    """Hugging Face's `rope_parameters`."""

    rope_type: Literal["default", "llama3"] = Field("default", description="How to scale them.")
    rope_theta: float = Field(ge=1, le=1e30, description="The base of the geometric series.")
    factor: float = Field(1, gt=0, description="llama3: divides the slow frequencies.")
    low_freq_factor: float = Field(1, gt=0, description="llama3: fewer turns than this are slow.")
    high_freq_factor: float = Field(4, gt=0, description="llama3: more turns than this are fast.")
    original_max_position_embeddings: float = Field(
        1, gt=0, description="llama3: the context over which turns are counted."
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        """Mappings merge under `extends`, so null is the only way to take scaling back."""
        if not isinstance(given, dict):
            return given
        return {k: v for k, v in given.items() if v is not None or k not in _LLAMA3_KEYS}

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        given = [key for key in _LLAMA3_KEYS if key in self.model_fields_set]
        if self.rope_type == "llama3":
            if missing := [key for key in _LLAMA3_KEYS if key not in given]:
                raise ValueError(f"llama3 scaling also needs {', '.join(missing)}")
            if self.high_freq_factor <= self.low_freq_factor:
                raise ValueError("high_freq_factor must be above low_freq_factor")
        elif given:
            raise ValueError(
                f"only `rope_type: llama3` reads {', '.join(given)}; set that, or make each null"
            )
        return self

    def radians_per_token(self, head_dim: int) -> Array:
        # Rounded to float32 where transformers rounds: at long positions one ulp shows.
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        plain: Array = 1 / (self.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        if self.rope_type == "default":
            return plain
        turns = plain * (self.original_max_position_embeddings / (2 * math.pi))
        span = self.high_freq_factor - self.low_freq_factor
        fast = np.clip((turns - self.low_freq_factor) / span, 0, 1)
        return np.asarray(plain * fast + plain / self.factor * (1 - fast), np.float32)


class Rope(Op):
    """Rotary position embedding. In each head, column i turns with column i + head_dim / 2."""

    x: Operand = Field(alias="in", description="Queries or keys, head after head.")
    head_dim: HeadDim = Field(description="The columns of one head.")
    frequencies: Frequencies = Field(description="A mapping like `rope_parameters`.")

    def build(self, builder: Builder) -> Expr:
        x, head_dim = self.x, self.head_dim
        if head_dim % 2:
            message = f"rope turns pairs of columns, but `head_dim` is {head_dim}"
            raise OpError(("head_dim",), message, "make the head size even")
        count_groups(x, "in", head_dim, "head_dim")
        rates = self.frequencies.radians_per_token(head_dim)
        # The first of each pair turns backwards, which gives its sine the minus sign.
        signed = builder.constant("frequencies", np.concatenate([-rates, rates]))
        angle = Vector(signed, x.size) * Position()
        return x * Unary("cos", angle) + Swap(x, head_dim, head_dim // 2) * Unary("sin", angle)
