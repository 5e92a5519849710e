"""On a GPU: the first token after a long prompt, beside transformers in the same run."""

import statistics
import sys
import time

import torch
import transformers

from mpkspec.lower.pipeline import lower
from mpkspec.runtime.model import load_lowered
from mpkspec.tools import bench

PROMPT_TOKENS = 2048
MOST_TIMES_TRANSFORMERS = {"llama-3.2-1b": None, "qwen3-8b": 1.3}


def transformers_ms(lowered, prompt):
    """With its fused attention, and logits for the last token only."""
    config = transformers.AutoConfig.for_model(lowered.spec.model_type, **lowered.spec.values)
    with torch.device("cuda"), torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        tokens, runs = torch.tensor([prompt]), []
        for _ in range(bench.RUNS + 2):
            began = time.perf_counter()
            model(tokens, logits_to_keep=1).logits.argmax().item()
            runs.append((time.perf_counter() - began) * 1e3)
    return statistics.median(runs[2:])


def measure(name):
    lowered = lower(name)
    prompt = bench.random_prompt(lowered, PROMPT_TOKENS)
    with load_lowered(lowered, "random", "cuda") as model:
        ours = statistics.median(run.first_token_ms for run in bench.time_runs(model, prompt, 1))
    theirs = transformers_ms(lowered, prompt)
    print(f"{name}: {ours:.1f} ms; transformers {theirs:.1f} ms; {ours / theirs:.2f} x")
    return ours / theirs <= (MOST_TIMES_TRANSFORMERS[name] or float("inf"))


if __name__ == "__main__":
    met = [measure(name) for name in MOST_TIMES_TRANSFORMERS]
    sys.exit(0 if all(met) else "a target was missed")
