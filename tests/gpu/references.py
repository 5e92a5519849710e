"""What a kernel's logits are held to: each reference gives its own in bfloat16, and exactly.

Near ties between experts flip, so a reference is made to choose those that the kernel chose.
"""

import copy
from collections import defaultdict
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np
import torch

from mpkspec.checkpoint.matching.names import renamed
from mpkspec.checkpoint.weights import Weights
from mpkspec.ir.formats import FP8
from mpkspec.ir.layout import round_up
from mpkspec.tools.verify.hf_model import settings_of
from tests import fp8, plain, reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_BATCH_TOKENS = 8192
_TOPK = torch.topk


class Question(NamedTuple):
    tokens: list[int]
    first: int  # the position from which logits are wanted
    experts: dict  # by route, [tokens, top]


class Answer(NamedTuple):
    logits: np.ndarray
    ranks: list[np.ndarray]  # for each route, what it ranked the experts by: [tokens, experts]
    # For each route among groups: what it ranked them by, and how far each group that the kernel
    # used lies below those that it would keep. Both are [tokens, groups].
    groups: tuple[tuple[np.ndarray, np.ndarray], ...] = ()


class LiveWeights(Weights):
    """Those of a bfloat16 model in memory, for sizes at which a file would take minutes."""

    def __init__(self, model, rules):
        self.tensors = {renamed(name, rules.rename): t for name, t in model.state_dict().items()}
        for name, stack in list(self.tensors.items()):
            if name.endswith("self_attn.conv1d.weight"):  # Kimi Linear stores three
                for letter, channels in zip("qkv", stack.chunk(3), strict=True):
                    self.tensors[name.replace("conv1d", f"{letter}_conv1d")] = channels
            for end, parts in ((e, p) for e, p in rules.unstack.items() if name.endswith(e)):
                members = stack.mT if end in rules.transposed_stacks else stack
                for expert, whole in enumerate(members[:, None] if stack.ndim == 1 else members):
                    for part, rows in zip(parts, whole.chunk(len(parts)), strict=True):
                        own = name.removesuffix(end) + part.replace("$expert", str(expert))
                        self.tensors[own] = rows

    def rows(self, tensor, first, last):
        bits = self.tensors[tensor.name][first:last].bfloat16().contiguous().view(torch.int16)
        return bits.cpu().numpy().view(ml_dtypes.bfloat16)


def _dequantised(weights, tensor):
    """FP8 by torch, which is fast enough for large models; other formats as the CPU has them."""
    if tensor.format is FP8:
        return fp8.dequantise(*fp8.quantise(weights.tensors[tensor.name]))
    return torch.tensor(weights.read(tensor, 0, tensor.shape[0]))


def _batches(questions):
    """Their numbers, in groups of like lengths."""
    by_length = defaultdict(list)
    for number, question in enumerate(questions):
        by_length[max(64, 1 << (len(question.tokens) - 1).bit_length())].append(number)
    for length, numbers in by_length.items():
        size = max(1, _BATCH_TOKENS // length)
        yield from (numbers[start : start + size] for start in range(0, len(numbers), size))


def _answer_batch(model, questions):
    """Padded to few lengths, since torch plans attention anew for each."""
    end = max(len(question.tokens) for question in questions)
    first, length = min(question.first for question in questions), round_up(end, 64)

    def padded(arrays):
        rows = [[(0, length - len(own)), *[(0, 0)] * (own.ndim - 1)] for own in arrays]
        together = np.stack([np.pad(*own, "edge") for own in zip(arrays, rows, strict=True)])
        return torch.tensor(together, dtype=torch.int64, device=model.device)

    routes = [padded([q.experts[route] for q in questions]) for route in questions[0].experts]
    config, ranks, groups = model.config.get_text_config(), [], []

    def by_question(scores):
        """With a finite number for the experts of the groups that are left out."""
        return scores.float().clamp(min=-1e30).reshape(len(questions), length, -1).cpu().numpy()

    def top_groups(scores, k):
        """Just those that hold the kernel's experts, some of them more than once."""
        experts = getattr(config, "n_routed_experts", None) or config.num_local_experts
        used = routes[len(ranks)].reshape(len(scores), -1) // (experts // config.n_group)
        is_used = torch.zeros_like(scores).scatter(1, used, 1)
        assert is_used.sum(1).max() <= k
        shortfall = (_TOPK(scores, k).values[:, -1:] - scores) * is_used
        groups.append((by_question(scores), by_question(shortfall)))
        return scores.gather(1, used), used

    def topk(scores, k, dim, sorted=True):
        if scores.shape[-1] == getattr(config, "n_group", None):
            return top_groups(scores, k)
        chosen = routes[len(ranks)].reshape(*scores.shape[:-1], k)
        ranks.append(by_question(scores))
        return scores.gather(dim, chosen), chosen

    ids, kept = padded([np.array(q.tokens) for q in questions]), torch.arange(first, end)
    owner = torch.Tensor if config.model_type == "granitemoehybrid" else torch
    with torch.no_grad(), mock.patch.object(owner, "topk", topk):
        logits = model(ids, logits_to_keep=kept.to(model.device), use_cache=False).logits
    assert len(ranks) == len(routes)
    for number, (tokens, own_first, _) in enumerate(questions):
        own = logits[number, own_first - first : len(tokens) - first].float().cpu().numpy()
        rows = number, slice(len(tokens))
        of_groups = tuple((scores[rows], shortfall[rows]) for scores, shortfall in groups)
        yield Answer(own, [of_route[rows] for of_route in ranks], of_groups)


class TransformersReference:
    def __init__(self, rounded, exact, weights=None, caching=nullcontext):
        self.models, self._weights, self._caching = (rounded, exact), weights, caching

    @staticmethod
    def with_random_weights(case, lowered):
        """Where the spec quantises at load, both models hold the dequantised weights."""
        family = lowered.spec.model_type
        settings = case.params if case.extends == family else settings_of(lowered.spec)
        model = reference.initialise(family, settings, DEVICE, torch.bfloat16)
        exact = reference.initialise(family, settings, DEVICE)  # whose constants are not rounded
        exact.load_state_dict(model.state_dict())
        models = copy.deepcopy(model) if lowered.spec.quantize else model, exact
        weights = LiveWeights(model, lowered.spec.weights)
        held = [LiveWeights(own, lowered.spec.weights).tensors for own in models]
        for name, tensor in lowered.graph.tensors.items():
            if tensor.is_quantised:
                numbers = _dequantised(weights, tensor)
                for own in held:
                    own[name].copy_(numbers)
        caching = reference.fp8_cache if lowered.spec.has_fp8_cache else nullcontext
        return TransformersReference(*models, weights, caching)

    @staticmethod
    def of_checkpoint(folder):
        types = torch.bfloat16, torch.float32
        return TransformersReference(*(reference.load(folder, own, DEVICE) for own in types))

    def weights(self):
        return self._weights

    def answer(self, questions, exactly):
        answers = {}
        for numbers in _batches(questions):
            own = _answer_batch(self.models[exactly], [questions[number] for number in numbers])
            with self._caching():
                answers.update(zip(numbers, own, strict=True))
        return [answers[number] for number in range(len(questions))]


class PlainReference:
    """For specs that transformers has no model of."""

    def __init__(self, lowered, weights):
        self._graph, self._weights = lowered.used, weights

    def weights(self):
        return self._weights

    def answer(self, questions, exactly):
        answers = []
        for tokens, first, experts in questions:
            done = plain.Evaluation(self._graph, self._weights, tokens, experts, not exactly)
            answers.append(Answer(done.logits[first:], [done.ranks[own] for own in done.forced]))
        return answers
