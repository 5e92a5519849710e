"""The NumPy backend against transformers in float32, on one chat answer from SmolLM2."""

import statistics
import time

import mpkspec
from benchmarks.subject import SMOL, SMOL_CHECKPOINT
from benchmarks.table import Stage, Table, no_kernels

NEW_TOKENS, LEAST_SPEED = 64, 0.5


def tokens_a_second(generate):
    """With the prompt's time included. The median of three, after one to warm up."""
    seconds = []
    for _ in range(4):
        began = time.perf_counter()
        generate()
        seconds.append(time.perf_counter() - began)
    return NEW_TOKENS / statistics.median(seconds[1:])


def measure(rig, subject):
    import torch  # slow to import, and most tables do without it
    import transformers

    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL_CHECKPOINT)
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    with mpkspec.load(subject.spec, device="cpu") as model:
        ours = tokens_a_second(
            lambda: model.generate(inputs["input_ids"][0], NEW_TOKENS, ignore_eos=True)
        )
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOL_CHECKPOINT, dtype=torch.float32)
    exactly = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    theirs = tokens_a_second(lambda: peer.generate(**inputs, **exactly, do_sample=False))
    met = ours >= LEAST_SPEED * theirs
    yield {"tokens_a_second": ours, "transformers_tokens_a_second": theirs, "met": met}


CPU = Table("cpu", (SMOL,), measure, no_kernels, stage=Stage.TORCH, needs_gpu=False)
