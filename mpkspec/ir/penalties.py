"""The table from which a device applies a sequence's bias and penalties to its logits.

The host writes it whenever the sequence is admitted, and the device then counts each token that
it chooses. cuda/sample/adjust.cuh is the twin.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from mpkspec.ir.layout import round_up
from mpkspec.ir.records import Field, Record
from mpkspec.ir.sampling import MOST_BIASES, Sampling
from mpkspec.ir.values import Array

# A token's word holds, from its lowest bit: how often it has been chosen, whether the prompt has
# it, and the index of its bias.
IN_PROMPT, BIAS_SHIFT = 1 << 20, 21


@cache
def penalties_record(vocabulary: int) -> Record:
    fields = (
        Field("u32", "word", "for each token", round_up(vocabulary, 4)),
        Field("float", "bias", "the first is 0", round_up(MOST_BIASES + 1, 4)),
        Field("float", "presence"),
        Field("float", "frequency"),
        Field("float", "repetition"),
        Field("float", "inverse_repetition"),
    )
    return Record("Penalties", "What changes one sequence's logits.", fields)


def penalties_table(
    how: Sampling, prompt: Sequence[int], new_tokens: Sequence[int], vocabulary: int
) -> Array:
    table = np.zeros((), penalties_record(vocabulary).dtype)
    words = table["word"]
    words[np.array(prompt, np.int64)] = IN_PROMPT
    np.add.at(words, np.array(new_tokens, np.int64), 1)
    for index, (token, bias) in enumerate(dict(how.logit_bias).items(), 1):
        words[token] |= index << BIAS_SHIFT
        table["bias"][index] = bias
    table["presence"], table["frequency"] = how.presence_penalty, how.frequency_penalty
    table["repetition"] = how.repetition_penalty
    table["inverse_repetition"] = 1 / how.repetition_penalty
    return table


def penalised(logits: Array, table: Array) -> Array:
    """In float32, rounded as on a GPU."""
    words = table["word"][: len(logits)]
    counts = (words % IN_PROMPT).astype(np.float32)
    logits = logits + table["bias"][words >> BIAS_SHIFT]
    factors = np.where(logits > 0, table["inverse_repetition"], table["repetition"])
    logits = np.where(words % (1 << BIAS_SHIFT) > 0, logits * factors, logits)
    repeated = logits - (counts * table["frequency"] + table["presence"])
    return np.asarray(np.where(counts > 0, repeated, logits))
