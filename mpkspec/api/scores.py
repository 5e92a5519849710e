"""The log-probabilities of given tokens."""

from collections import deque

from mpkspec.api.prepared import Prepared
from mpkspec.engine.engine import Engine
from mpkspec.engine.request import Sequence


def score(engine: Engine, prompts: list[Prepared], batch: int) -> list[list[float]]:
    """The prompts were prepared with `scores_prompt`. Up to `batch` of them run together."""
    scores, running = list[list[float]](), deque[Sequence]()
    try:
        while len(scores) < len(prompts):
            following = prompts[len(scores) + len(running) : len(scores) + batch]
            running += engine.submit(prepared.request() for prepared in following)
            engine.finish([running[0]])
            while running and running[0].has_ended:
                if (sequence := running.popleft()).error:
                    raise sequence.error
                scores.append([own.logprob for own in sequence.scores])
    finally:
        for sequence in running:
            sequence.cancel()
    return scores
