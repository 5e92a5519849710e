"""A token's time in PyTorch and in transformers, by the method of `mpkspec bench`."""

import gc
import statistics
import time
from dataclasses import dataclass

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.subject import NEW_TOKENS, PROMPT_TOKENS
from benchmarks.torch_decoder import Decoder
from mpkspec.tools.bench import timing as bench
from mpkspec.tools.verify.hf_model import config_from_params

# cuDNN's attention plans anew for each length of the cache, which would dominate a few runs.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Timing:
    ms_per_step: float  # the median of `runs_ms`
    runs_ms: list[float]  # fewer than five where they were slow


def _timed(runs_of, lowered, prompt_tokens, *settings):
    """Gives the GPU's memory back afterwards, for whatever is timed next."""
    prompt = bench.random_prompt(lowered, prompt_tokens)
    try:
        with torch.no_grad():
            runs_ms = runs_of(config_from_params(lowered.spec), prompt, *settings)
    finally:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    return Timing(statistics.median(runs_ms), runs_ms)


def _captured(decoder):
    """The first step compiles and tunes, which a capture does not allow."""
    for _ in range(2):
        decoder.step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        decoder.step()
    return graph.replay


def decode_ms(decoder, step, prompt, new_tokens):
    """A token's time in each run. The prompt is taken in once, and stays in the cache."""
    decoder.position.zero_()
    for token in prompt[:-1]:
        decoder.token.fill_(token)
        step()
    runs_ms = []
    for _ in range(bench.RUNS):
        decoder.token.fill_(prompt[-1])
        decoder.position.fill_(len(prompt) - 1)
        step()
        decoder.token.item()  # waits for the first new token
        began = time.perf_counter()
        for _ in range(new_tokens - 1):
            step()
        decoder.chosen.tolist()
        runs_ms.append((time.perf_counter() - began) * 1e3 / (new_tokens - 1))
    return runs_ms


def _compiled_runs(config, prompt, new_tokens, tuned):
    def weight(name, *shape):
        values = torch.empty(shape, dtype=torch.bfloat16, device="cuda")
        return values.normal_(float(len(shape) == 1), 0.02)  # a norm's lie around one

    decoder = Decoder(config, weight, len(prompt) + new_tokens)
    decoder.compile(tuned)
    return decode_ms(decoder, _captured(decoder), prompt, new_tokens)


class _Stamps:
    """A streamer, to which `generate` gives the prompt and then each token."""

    def __init__(self):
        self.seconds = []

    def put(self, tokens):
        self.seconds.append(time.perf_counter())

    def end(self):
        del self.seconds[0]


def generate_ms(model, prompt, new_tokens, budget_s):
    """A token's time in each run. There is one at least, and more while they fit the budget."""
    ids = torch.tensor([prompt], device=model.device)

    def run(count):
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            streamer=(stamps := _Stamps()),
        )
        assert len(stamps.seconds) == count
        return (stamps.seconds[-1] - stamps.seconds[0]) * 1e3 / (count - 1)

    run(4)  # loads the kernels
    began, runs_ms = time.perf_counter(), [run(new_tokens)]
    runs = min(bench.RUNS, int(budget_s / (time.perf_counter() - began)))
    return runs_ms + [run(new_tokens) for _ in range(runs - 1)]


def _transformers_runs(config, prompt, new_tokens, budget_s):
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        )
    with sdpa_kernel(_ATTENTION):
        return generate_ms(model.eval(), prompt, new_tokens, budget_s)


def first_token_ms(model, prompt):
    """In each run, after two that load the kernels. Only the last token gets logits."""
    tokens, runs_ms = torch.tensor([prompt], device=model.device), []
    for _ in range(bench.RUNS + 2):
        began = time.perf_counter()
        model(tokens, logits_to_keep=1).logits.argmax().item()
        runs_ms.append((time.perf_counter() - began) * 1e3)
    return runs_ms[2:]


def _first_token_runs(config, prompt):
    with torch.device("cuda"), torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return first_token_ms(model.eval(), prompt)


def time_first_token(lowered, prompt_tokens):
    """One step over the whole prompt in transformers, with its fused attention."""
    return _timed(_first_token_runs, lowered, prompt_tokens)


def time_torch_compile(lowered, prompt_tokens=PROMPT_TOKENS, new_tokens=NEW_TOKENS, tuned=True):
    """Our own decoder, compiled, in a CUDA graph. Without `tuned` it compiles sooner."""
    return _timed(_compiled_runs, lowered, prompt_tokens, new_tokens, tuned)


def time_transformers(lowered, prompt_tokens=PROMPT_TOKENS, new_tokens=NEW_TOKENS, budget_s=9):
    """`generate` with its defaults: sdpa, a growing cache, and no compiler."""
    return _timed(_transformers_runs, lowered, prompt_tokens, new_tokens, budget_s)
