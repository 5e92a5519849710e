"""The GPU accuracy gate: at most 1.5 times the error of transformers' own bfloat16."""

from contextlib import closing
from unittest import mock

import ml_dtypes
import numpy as np
import torch

import mpkspec
from mpkspec.checkpoint.matching.names import renamed
from mpkspec.checkpoint.weights import Weights
from mpkspec.device.open import open_executor
from mpkspec.engine.request import Request
from mpkspec.lower.pipeline import lower
from tests import plain, reference

GATE = 1.5
STEPS = ("decode", "prefill")
NEAR_TIE = 0.02  # between logits of about 1, which another kernel may round the other way


class LiveWeights(Weights):
    """Those of a bfloat16 model in memory, for sizes at which a file would take minutes."""

    def __init__(self, model, rules):
        self.tensors = {renamed(name, rules.rename): t for name, t in model.state_dict().items()}
        for name, stack in list(self.tensors.items()):
            for end, parts in ((e, p) for e, p in rules.unstack.items() if name.endswith(e)):
                for expert, whole in enumerate(stack):
                    for part, rows in zip(parts, whole.chunk(len(parts)), strict=True):
                        own = name.removesuffix(end) + part.replace("$expert", str(expert))
                        self.tensors[own] = rows

    def rows(self, tensor, first, last):
        bits = self.tensors[tensor.name][first:last].view(torch.int16)
        return bits.cpu().numpy().view(ml_dtypes.bfloat16)


def run_steps(executor, tokens, steps=None):
    """The logits and each route's experts, by default for each kind of step that `bench` takes.

    Wide steps give no logits. Theirs are those of the last tokens, over the cache that they fill.
    """
    found, tokens = {}, np.array(tokens)
    for step in steps or executor.kinds_for(Request(np.zeros(192), 128)):
        after = len(tokens) - min(64, len(tokens) // 8)
        how = {"wide": ("decode", after), "wide, then long": ("long", after)}.get(step, (step,))
        (logits, experts), again = (executor.teacher_force(tokens, *how) for _ in "12")
        assert np.array_equal(logits, again[0]) and np.array_equal(experts, again[1])
        found[step] = logits, plain.experts_by_route(executor.lowered.plan, experts)
    return found


def ratio(logits, rounded, exact):
    """Over the last positions, as many as `logits` has."""
    rounded, exact = rounded[-len(logits) :], exact[-len(logits) :]
    allowed = reference.error(rounded, exact)
    found = reference.error(logits, exact) / allowed
    print(f"bfloat16's error {allowed:.4f}; ours over it {found:.2f}")
    return found


def _forced(model, tokens, ours, experts):
    """The logits with each router made to choose `experts`, and what the routers ranked."""
    ranks, routes = [], list(experts.values())

    def topk(scores, k, dim):
        chosen = torch.tensor(routes[len(ranks)], device=scores.device)
        ranks.append(scores.float().cpu().numpy())
        return scores.gather(dim, chosen), chosen

    with mock.patch("torch.topk", topk):
        logits = reference.logits(model, tokens, len(ours))
    assert len(ranks) == len(routes)
    return logits, ranks


def assert_near_the_top(chosen, rounded_ranks, exact_ranks):
    """Two experts may trade places only if bfloat16's error in each could bring them level."""
    assert all(len(set(row)) == len(row) for row in chosen.tolist())
    cut = np.sort(exact_ranks, axis=1)[:, [-chosen.shape[1]]]
    shortfall = cut - np.take_along_axis(exact_ranks, chosen, axis=1)
    assert shortfall.max() <= 2 * np.abs(rounded_ranks - exact_ranks).max()


def ratios(ours, bf16_model, make_float32, tokens):
    """Printed too, for `pytest -rP`."""
    rounded = {step: _forced(bf16_model, tokens, *ours[step]) for step in ours}
    float32_model, found = make_float32(), {}
    for step, (logits, experts) in ours.items():
        exact, exact_ranks = _forced(float32_model, tokens, logits, experts)
        for route in zip(experts.values(), rounded[step][1], exact_ranks, strict=True):
            assert_near_the_top(*route)
        print(step, end=": ")
        found[step] = ratio(logits, rounded[step][0], exact)
    return found.values()


def ratios_from_files(spec, folder, tokens, steps=None, **options):
    with mpkspec.load(spec, folder, "cuda", **options) as model:
        ours = run_steps(model._executor, tokens, steps)
    bf16_model = reference.load(folder, torch.bfloat16, "cuda")
    return ratios(ours, bf16_model, lambda: reference.load(folder, torch.float32, "cuda"), tokens)


def ratios_in_memory(spec, tokens, settings=None, steps=None, sms=None, **ranks):
    """`settings` are for transformers, where the spec's params would not do."""
    lowered = lower(spec, ranks=ranks.get("tensor_parallel"))
    family, settings = lowered.spec.model_type, settings or lowered.spec.values
    model = reference.initialise(family, settings, "cuda", torch.bfloat16)
    with closing(open_executor(lowered, "cuda", sms, 10, ranks.get("share_gpu"))) as executor:
        executor.load(LiveWeights(model, lowered.spec.weights))
        ours = run_steps(executor, tokens, steps)
    return ratios(ours, model, model.float, tokens)


def shortfall(model, prompt, new):
    """How far below the best, at worst, the new tokens are in the decode kernel's own logits."""
    logits = model.logits(prompt + new, kind="decode")[len(prompt) - 1 : -1]
    return (logits.max(axis=1) - logits[np.arange(len(new)), new]).max()
