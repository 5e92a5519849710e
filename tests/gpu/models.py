"""The models that the GPU tests run. Each costs up to five compiles, so each serves many tests."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import save_file

from mpkspec.api.drafter import with_draft
from mpkspec.api.model import settle_context
from mpkspec.checkpoint.as_spec import resolve_spec
from mpkspec.ir.bucket import DECODE, LONG, MANY_ROWS, ROUNDS
from mpkspec.ir.formats import FORMATS
from mpkspec.ir.gpu import CARDS
from mpkspec.lower.pipeline import lower
from tests.families import DIVISIBLE, FAMILIES
from tests.gpu.full_width import FULL_WIDTH
from tests.random_specs import SEEDS, write_random_spec
from tests.shapes import AWKWARD, REAL, RECURRENT, UNUSUAL, WIDE, WIDE_HEADS
from tests.test_experts import UNUSUAL_EXPERTS, equal_logits_spec, unusual_experts_spec
from tests.toy_format import TOY

CONTEXT = 4096
NAN_TOKEN = 7  # of the model "last-id-wins"
_FP8 = "quantize: {format: fp8}\n"
_FP8_CACHE = "kv_cache: fp8\n"
_AT_LOAD = ("decode", "rows32", "rows128")  # the buckets that every model compiles


@dataclass(frozen=True)
class Case:
    """A spec, and where it runs."""

    extends: str = ""  # a family or a shipped spec, with these params and sections:
    params: dict | None = None
    sections: str = ""
    write: Callable[[Path], Path] | None = None  # or else what puts a spec into a folder
    in_transformers: bool = True  # which then gives the weights and the reference
    buckets: tuple[str, ...] = (DECODE, LONG, *MANY_ROWS)
    sms: int | None = None
    ranks: int | None = None
    share_gpu: bool = True
    card: str | None = None  # whose code it runs
    is_large: bool = False  # so that its tests need the GPU to themselves

    def write_spec(self, folder):
        if self.write:
            return self.write(folder)
        text = f"extends: {self.extends}\nparams: {json.dumps(self.params or {})}\n{self.sections}"
        return _write_text(text, folder)

    def lower(self, spec):
        """With its context limit."""
        with mock.patch.dict(FORMATS, {TOY.name: TOY}):
            lowered = with_draft(lower(resolve_spec(spec), ranks=self.ranks))
            return settle_context(lowered, None)

    def sms_on(self, gpu):
        """Those of the card, which ranks that share it divide between them."""
        return min(self.sms or gpu.sms, gpu.sms, CARDS[self.card].sms if self.card else gpu.sms)


def _write_text(text, folder):
    (folder / "model.yaml").write_text(text)
    return folder / "model.yaml"


def _own(write, **fields):
    return Case(write=write, in_transformers=False, **fields)


def _tiny(entry, **changes):
    """An entry of tests/families/, with room for a long context."""
    family, params = entry
    hugging_face = {"n_embd": "hidden_size", "n_head": "num_attention_heads"}
    hugging_face |= {"n_layer": "num_hidden_layers", "n_positions": "max_position_embeddings"}
    params = {hugging_face.get(name, name): value for name, value in params.items()}
    return Case(family, params | {"max_position_embeddings": CONTEXT} | changes)


def _write_config(case, folder):
    from transformers import AutoConfig

    AutoConfig.for_model(case.extends, **copy.deepcopy(case.params)).save_pretrained(folder)
    return folder


def _imported(entry):
    """Through config.json, since some of its settings have other names in a spec."""
    case = _tiny(entry)
    return replace(case, write=partial(_write_config, case))


def _wide(entry, layers, **changes):
    """A published model's widths, with few layers."""
    family, params = entry
    params = params | {"num_hidden_layers": min(layers, params["num_hidden_layers"])}
    return Case(family, params | {"max_position_embeddings": CONTEXT} | changes, is_large=True)


def fixed_logits(size):
    logits = np.random.default_rng(size).normal(-20, 3, size).astype(np.float32)
    logits[::3] = np.round(logits[::3])  # ties
    logits[1] = -np.inf
    return logits


def _write_fixed_logits(size, folder):
    """They are the same after every token, and exact in float32."""
    tensors = {"table.weight": np.zeros((size, 1), np.float32), "logits": fixed_logits(size)}
    save_file(tensors, folder / "model.safetensors")
    return _write_text(
        "checkpoint: .\nweights: {ignore: [table.weight]}\nmodel:\n"
        f"  - x: {{op: embed, in: tokens, weight: table, rows: {size}, size: 1}}\n"
        f"  - logits: {{op: weight, name: logits, size: {size}}}\n",
        folder,
    )


def _write_last_id_wins(folder):
    """Of 50,257 logits that are all negative. After NAN_TOKEN they are NaN."""
    table, head = np.ones((50257, 3), np.float32), np.full((50257, 3), -2, np.float32)
    table[NAN_TOKEN], head[-1] = -1, -1
    save_file({"table.weight": table, "head.weight": head}, folder / "model.safetensors")
    return _write_text(
        "checkpoint: .\nmodel:\n"
        "  - x: {op: embed, in: tokens, weight: table, rows: 50257, size: 3}\n"
        "  - logits: {op: linear, in: sqrt(x), weight: head, size: 50257}\n",
        folder,
    )


_ONLY_A_HEAD = """\
model:
  - x: {op: embed, in: tokens, weight: table, rows: 1000, size: 600}
  - logits: {op: linear, in: x, weight: head, size: 1000}
"""


def _only_a_head(format):
    text = f"quantize: {{format: {format}, head: true}}\n{_ONLY_A_HEAD}"
    return _own(partial(_write_text, text), buckets=_AT_LOAD)


def _sampler(size):
    return _own(partial(_write_fixed_logits, size), buckets=_AT_LOAD)


def _in_the_toy_format(family, params):
    sections = "quantize: {format: toy}\n"
    return Case(family, params, sections, in_transformers=False, buckets=_AT_LOAD)


_ONLY_EXTENDED = {
    "olmo3", "qwen2_moe", "qwen3_vl_text", "ministral3", "glm4_moe", "muse_glimmer_text",
    "qwen3_5_moe_text", "qwen3_next", "mamba2", "nemotron_h", "granitemoehybrid", "lfm2",
    "gemma4_unified_text",
    "deepseek_v2", "deepseek_v3", "kimi_linear",
}  # fmt: skip


def _first_of_each_family():
    firsts = {}
    for name, (family, _) in FAMILIES.items():
        if family not in _ONLY_EXTENDED:
            firsts.setdefault(family, name)
    return firsts


_FIRSTS = _first_of_each_family()
_FEW_LAYERS = {"num_hidden_layers": 4, "vocab_size": 4099}
_MIXED_LAYERS = {"mlp_only_layers": [0]}  # one dense, and one with experts
_SMALLER = {"vocab_size": 4099, "intermediate_size": 2113}  # which fills neither a tile nor a job
# K of 1.5, 6 and 9.5 slices, padded: under one tile, and over one with a half slice.
_FP8_SIZES = {"hidden_size": 180, "head_dim": 128, "intermediate_size": 1163}
# For 4 bits, K of 1.2, 3 and 9.3 slices, with partial groups.
_NIBBLE_SIZES = {"hidden_size": 300, "head_dim": 128, "intermediate_size": 2381}


def _quantised(section, case, **fields):
    return replace(case, sections=f"quantize: {{format: {section}}}\n", **fields)


_WITH_EXPERTS = _tiny(
    FAMILIES["qwen3_moe"], moe_intermediate_size=139, **_NIBBLE_SIZES, **_MIXED_LAYERS
)
# Its experts are stored transposed, and a rank's share of their K is a slice and a quarter.
_DIVIDED = replace(_tiny(DIVISIBLE["divisible-gpt_oss"], intermediate_size=640), ranks=2)

# Those that go through the whole gate.
_GATED = {
    "dense": Case(*AWKWARD["head-128"]),
    **{family: _tiny(FAMILIES[name]) for family, name in _FIRSTS.items()},
    "gpt_oss-7-sms": replace(_tiny(FAMILIES["gpt_oss"], head_dim=64), sms=7),
    "fp8": replace(
        _tiny(FAMILIES["qwen3_moe"], moe_intermediate_size=139, **_FP8_SIZES, **_MIXED_LAYERS),
        sections=_FP8,
    ),
    "half-rope": _tiny(FAMILIES["glm4_moe"], head_dim=128),  # its matmuls rotate half of a head
    "fp8-cache": Case(*AWKWARD["head-128"], _FP8_CACHE),
    "int4": _quantised("int4, head: true", _WITH_EXPERTS),
    "mxfp4-two-ranks": _quantised("mxfp4", _DIVIDED),
    "two-ranks": replace(
        _tiny(DIVISIBLE["divisible-qwen3"], max_position_embeddings=32768), ranks=2
    ),
    "four-ranks": replace(_tiny(DIVISIBLE["divisible-gpt_oss"]), ranks=4),
    "rtx3090": replace(
        _wide(REAL["Qwen3-30B-A3B"], 2, num_experts=24, **_SMALLER, **_MIXED_LAYERS),
        card="rtx3090",
        is_large=False,
    ),
    "rtx5090": replace(_wide(REAL["Qwen3-4B"], 3, **_SMALLER), card="rtx5090", is_large=False),
    "qwen3-8b-4-layers": Case("qwen3-8b", _FEW_LAYERS),
    "qwen3-8b-fp8-4-layers": Case("qwen3-8b-fp8", _FEW_LAYERS),
    "qwen3-30b-a3b-2-layers": Case("qwen3-30b-a3b", _FEW_LAYERS | {"num_hidden_layers": 2}),
    "qwen3.5-9b-4-layers": Case("qwen3.5-9b", _FEW_LAYERS),
    "gemma-4-26b-a4b-2-layers": Case("gemma-4-26b-a4b", _FEW_LAYERS | {"num_hidden_layers": 2}),
    "glm-4.7-flash-2-layers": Case("glm-4.7-flash", _FEW_LAYERS | {"num_hidden_layers": 2}),
    "llama-3.2-1b": Case("llama-3.2-1b"),
}
_SPECIAL = {
    "unusual": _own(lambda _: UNUSUAL, buckets=_AT_LOAD),
    "toy-qwen3": _in_the_toy_format("qwen3", AWKWARD["head-128"][1] | {"intermediate_size": 1163}),
    **{f"{name}-head": _only_a_head(name) for name in ("lossless", "nvfp4")},
    # On so few SMs, a thin matmul's jobs have several sets of blocks.
    **{
        f"{name}-on-7-sms": _quantised(name, _WITH_EXPERTS, sms=7, buckets=_AT_LOAD)
        for name in ("int4", "nvfp4")
    },
    "sample-1025": _sampler(1025),
    "sample-151936": _sampler(151936),
    "last-id-wins": _own(_write_last_id_wins, buckets=_AT_LOAD),
}


def _drafted(case, section):
    """Its plain kernels are those of the case."""
    buckets = (*case.buckets, *ROUNDS)
    return replace(case, sections=f"draft: {section}\n", in_transformers=False, buckets=buckets)


def _write_pair(name, folder):
    from tests.speculation.references import GPU_PAIRS

    return GPU_PAIRS[name](folder).write_spec()


# On so few SMs, one sequence's rows attend one by one, and those of several in runs.
WITH_DRAFTERS = ["dflash", "dspark", "mtp", "glm-mtp", "smaller"]
_DRAFTED = {
    **{
        name: _own(partial(_write_pair, name), buckets=("rows32", "round32"), sms=16)
        for name in WITH_DRAFTERS
    },
    "dense-ngram": _drafted(_GATED["dense"], "{model: ngram}"),
    "hybrid-ngram": _drafted(_GATED["qwen3_5_text"], "{model: ngram, tokens: 6}"),
}

# From here on, only for `--extended`.
_WINDOWS = [(64, 1), (64, 150), (256, 65), (96, 600)]
_LONG_CONTEXTS = {
    "gemma2-long-window": _tiny(FAMILIES["gemma2"], head_dim=256, sliding_window=500),
    "group-of-12-on-7-sms": replace(
        _tiny(FAMILIES["llama-llama3-rope"], num_attention_heads=12, hidden_size=72), sms=7
    ),
    "no-groups": _tiny(FAMILIES["gpt_neox"], hidden_size=240),
}
_SCHEDULES = {
    "qwen3_moe": "schedule: {handoff: counters, attention_parts: 3}\n",
    "gemma2": "schedule: {register_tiles: 8, ring_tiles: 3, tiles_in_flight: 13}\n",
    "gpt_oss": "schedule: {register_tiles: 8, attention_parts: 64}\n" + _FP8,
}
_ON_FOUR_RANKS = ["qwen3", "qwen3_moe", "gpt2", "gpt_neox", "gemma2", "olmo2"]
_WIDE_RANKS = [("Qwen3-4B", 2), ("Qwen3-4B", 4), ("Qwen3-30B-A3B", 2), ("Qwen3-30B-A3B", 4)]
_TWO_LAYERS = _FEW_LAYERS | {"num_hidden_layers": 2, "first_k_dense_replace": 1}
_DEEPSEEK_V3 = Case("deepseek_v3", _TWO_LAYERS | {"n_routed_experts": 32}, is_large=True)
# Its params have other names in transformers, so it goes through a config.
_KIMI_LINEAR = _TWO_LAYERS | {"num_hidden_layers": 3, "num_experts": 32}
_KIMI_LINEAR |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_LATENT = {
    "deepseek-v2-lite-2-layers": Case("deepseek-v2-lite", _TWO_LAYERS),
    "deepseek-v3-2-layers": _DEEPSEEK_V3,
    "deepseek-v3-fp8-2-ranks": _quantised("fp8", _DEEPSEEK_V3, ranks=2),
    "kimi-linear-3-layers": _imported(("kimi_linear", _KIMI_LINEAR)),
    "kimi-linear-dense": _imported(("kimi_linear", _KIMI_LINEAR | {"first_k_dense_replace": 3})),
    "glm4_moe_lite-4-ranks": replace(_tiny(DIVISIBLE["divisible-glm4_moe_lite"]), ranks=4),
}
_MORE_GATED = {
    **_LATENT,
    **{name: _imported(own) for name, own in FAMILIES.items() if name not in _FIRSTS.values()},
    **{name: _tiny(entry) for name, entry in AWKWARD.items() if name != "head-128"},
    **{name: _wide(entry, 4) for name, entry in (REAL | WIDE).items()},
    **{f"full-width-{family}": Case(*entry) for family, entry in FULL_WIDTH.items()},
    **{name: Case(name, is_large=True) for name in ("smollm2-135m", "qwen3-0.6b", "qwen3-8b")},
    **{
        f"{name}-on-{sms}-sms": replace(_tiny((AWKWARD | FAMILIES)[name]), sms=sms)
        for name, counts in [
            ("hidden-576-vocabulary-50257", (1, 7, 108)),
            *((name, (1,)) for name in ("gpt_oss", "qwen3_moe")),
            ("gpt_neox", (7,)),
        ]
        for sms in counts
    },
    **{
        f"head-{dim}-window-{size}": _tiny(FAMILIES["mistral"], head_dim=dim, sliding_window=size)
        for dim, size in _WINDOWS
    },
    **_LONG_CONTEXTS,
    **{
        f"{family}-{name}": case
        for family in ("gemma4_text", "llama4_text")
        for name, case in [
            ("2-ranks", replace(_tiny(DIVISIBLE[f"divisible-{family}"]), ranks=2)),
            ("fp8", _quantised("fp8", _tiny(FAMILIES[family]))),
        ]
    },
    "fp8-row": _quantised("fp8-row", _WITH_EXPERTS),
    "int4-g32-on-rtx3090": _quantised("int4-g32", _WITH_EXPERTS, card="rtx3090", sms=7),
    "nvfp4": _quantised("nvfp4", _WITH_EXPERTS, sms=7),
    "lossless": _quantised("lossless", _WITH_EXPERTS),
    "int4-g64-two-ranks": _quantised("int4-g64", _DIVIDED, sms=14),
    **{
        f"{f}-4-ranks": replace(_tiny(DIVISIBLE[f"divisible-{f}"]), ranks=4) for f in _ON_FOUR_RANKS
    },
    "qwen3_5_text-2-ranks": replace(_tiny(DIVISIBLE["divisible-qwen3_5_text"]), ranks=2),
    "qwen3_moe-2-ranks": replace(_tiny(DIVISIBLE["divisible-qwen3_moe"]), ranks=2),
    **{
        f"{name}-{ranks}-ranks": replace(_wide((REAL | WIDE)[name], 4), ranks=ranks)
        for name, ranks in [*_WIDE_RANKS, ("70b", 8)]
    },
    "two-cards": replace(_GATED["two-ranks"], share_gpu=False),
    "four-cards": replace(_GATED["four-ranks"], share_gpu=False),
}
# transformers has no such models, so a plain evaluation is their reference.
_PLAIN = {
    "recurrent": _own(lambda _: RECURRENT, sms=100),
    "wide-heads": _own(lambda _: WIDE_HEADS),
    "wide-heads-fp8-cache": _own(
        partial(_write_text, f"extends: {WIDE_HEADS}\n{_FP8_CACHE}"), sms=7
    ),
    "state-by-counters": _own(
        partial(_write_text, f"extends: {RECURRENT}\nschedule: {{handoff: counters}}\n"), sms=100
    ),
    **{
        f"random-{seed}": _own(partial(write_random_spec, seed=seed), sms=(None, 1, 7)[seed % 3])
        for seed in SEEDS
    },
    **{
        f"experts-{name}": _own(partial(_write_text, unusual_experts_spec(name)))
        for name in UNUSUAL_EXPERTS
    },
    **{
        f"{name}-rescheduled": replace(_tiny(FAMILIES[name]), sections=own, in_transformers=False)
        for name, own in _SCHEDULES.items()
    },
}
_MORE_SPECIAL = {
    "toy-gpt2": _in_the_toy_format("gpt2", _tiny(FAMILIES["gpt2"], hidden_size=192).params),
    **{f"{name}-head": _only_a_head(name) for name in ("fp8-row", "int4-g64")},
    "sample-5": _sampler(5),
    "sample-50257": _sampler(50257),
    "equal-router-logits": _own(equal_logits_spec, buckets=_AT_LOAD),
}

CASES = _GATED | _SPECIAL | _DRAFTED | _MORE_GATED | _PLAIN | _MORE_SPECIAL
GATED, PLAIN = [*_GATED, *_MORE_GATED], list(_PLAIN)
USUAL, DRAFTED = [*_GATED, *_SPECIAL, *_DRAFTED, "wide-heads"], list(_DRAFTED)
# Between them they include the usual headers, and that of `fp8`.
QUICK = ["dense", "gpt_oss", "fp8", "two-ranks", "rtx3090", "sample-1025", "last-id-wins"]
WITH_STATE = ["qwen3_5_text", "qwen3.5-9b-4-layers", "nemotron_h", "lfm2_moe", "recurrent"]
WITH_STATE += [
    f"full-width-{family}" for family in ("qwen3_5_moe_text", "nemotron_h", "granitemoehybrid")
]
WITH_STATE += ["kimi_linear", "kimi-linear-3-layers"]
WITH_BASELINE, WITH_DELAYS = ["dense", "qwen3_moe"], ["llama-3.2-1b"]


def on(*names, quick=True):
    """Runs a test on each of these, as its `loaded` fixture. A slow test is not `quick`."""

    def marks(name):
        has = {"quick": quick and name in QUICK, "alone": CASES[name].is_large}
        has["extended"] = name not in USUAL
        return [getattr(pytest.mark, mark) for mark in has if has[mark]]

    cases = [pytest.param(name, marks=marks(name)) for name in names]
    return pytest.mark.parametrize("loaded", cases, indirect=True)
