"""Requests with every option of sampling, and what each should get from given logits."""

import itertools
from dataclasses import replace

import numpy as np

from mpkspec.engine.request import Request
from mpkspec.ir.sampling import MOST_BIASES, Sampling


class Lottery:
    """A grammar that allows some tokens by lot, from all that it has accepted."""

    def __init__(self, vocabulary, seed=0):
        self.vocabulary, self.seed, self.accepted = vocabulary, seed, []

    def tokens(self, accepted):
        """A boolean for each, or None."""
        random = np.random.default_rng([self.seed, len(accepted), *accepted])
        if random.random() < 0.2:
            return None
        allowed = random.random(self.vocabulary) < random.choice([0, 0.01, 0.5])
        allowed[random.integers(2, self.vocabulary)] = True
        return allowed

    def allowed(self):
        """As short as it can be, as when a tokenizer has fewer tokens than its model."""
        if (tokens := self.tokens(self.accepted)) is None:
            return None
        bits = np.packbits(np.pad(tokens, (0, -len(tokens) % 32)), bitorder="little")
        return np.trim_zeros(bits.view(np.int32), "b")

    def accept(self, token):
        self.accepted.append(token)


def samplings(vocabulary):
    random = np.random.default_rng(vocabulary)
    biased = random.permutation(vocabulary)[:MOST_BIASES].tolist()
    many = tuple(zip(biased, random.normal(0, 4, len(biased)).tolist(), strict=True))
    few = ((0, 100.0), (vocabulary - 1, 99.5), (2, -100.0))
    return [
        Sampling(),
        Sampling(frequency_penalty=0.7),
        Sampling(1.0, min_p=0.05),
        Sampling(repetition_penalty=1.3),
        Sampling(1.5, 0, 0.6, min_p=0.01, presence_penalty=-2),
        Sampling(logit_bias=few, frequency_penalty=0.4),
        Sampling(2.0, 0, 0.3),
        Sampling(0.8, 40, 0.9, min_p=0.1, repetition_penalty=0.8, logit_bias=many),
        Sampling(presence_penalty=1.5),
        Sampling(3.0, min_p=1),
        Sampling(5.0, 2000, 0.5),
    ]


def requests_with_options(vocabulary, count, new_tokens=6, prompt_tokens=5):
    """The periods of the options differ, so that they meet in many ways."""
    random, requests = np.random.default_rng(count), []
    for n, how in zip(range(count), itertools.cycle(samplings(vocabulary))):
        prompt = random.integers(vocabulary, size=random.integers(prompt_tokens) + 1)
        scores_from = int(random.integers(len(prompt))) + 1 if n % 4 == 1 else None
        requests.append(
            Request(
                prompt,
                0 if n % 16 == 13 else new_tokens + n % 3,
                sampling=replace(how, seed=n),
                grammar=Lottery(vocabulary, n) if n % 3 == 0 else None,
                logprobs=(20, None, 0, 3, None)[n % 5],
                scores_from=scores_from,
            )
        )
    return requests


def adjusted(request, new, logits):
    """Written apart from the product's tables, and in float64."""
    how, logits = request.sampling, logits.astype(np.float64)
    for token, bias in how.logit_bias:
        logits[token] += bias
    for token in {*request.prompt.tolist(), *new}:
        logits[token] *= how.repetition_penalty ** (-1 if logits[token] > 0 else 1)
    for token in set(new):
        logits[token] -= how.presence_penalty + how.frequency_penalty * new.count(token)
    if request.grammar and (allowed := request.grammar.tokens(new)) is not None:
        logits[~allowed] = -np.inf
    return logits.astype(np.float32)


def assert_logprobs(found, token, top, logits, error):
    """With no `error` in the logits, tokens that tie come in the order of their ids."""
    logprobs = logits - np.logaddexp.reduce(logits.astype(np.float64))
    best = np.argsort(-logits, kind="stable")[:top].tolist()
    tokens, values = [t for t, _ in found.top], [value for _, value in found.top]
    assert found.token == token and (tokens == best or (error and len(set(tokens)) == len(best)))
    expected = logprobs[[token, *best, *tokens]]
    np.testing.assert_allclose([found.logprob, *values, *values], expected, 2e-6, 1e-5 + error)


def assert_follows(sequence, logits_after, error=0):
    """`logits_after` gives the model's logits at a position of this sequence."""
    request, tokens, prompt = sequence.request, sequence.tokens, len(sequence.request.prompt)
    assert sequence.has_ended and not sequence.error
    assert len(tokens) == request.max_length or tokens[-1] in request.stop_tokens
    for at in range(prompt, len(tokens)):
        own = adjusted(request, tokens[prompt:at], logits_after(at - 1))
        assert tokens[at] == request.sampling.draw(own, at), (at, request)
    if request.grammar:
        assert request.grammar.accepted == tokens[prompt:-1]
    scored = range(request.scores_from or prompt, prompt)
    generated = range(prompt, prompt if request.logprobs is None else len(tokens))
    for found, positions in (sequence.scores, scored), (sequence.logprobs, generated):
        for own, at in zip(found, positions, strict=True):
            assert_logprobs(own, tokens[at], request.logprobs or 0, logits_after(at - 1), error)
