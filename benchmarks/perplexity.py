"""What quantising at load costs SmolLM2 in perplexity, on the NumPy backend."""

import hashlib
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import mpkspec
from benchmarks.subject import SMOL, SMOL_CHECKPOINT
from benchmarks.table import Stage, Table, no_kernels

WINDOWS, WINDOW_TOKENS = 8, 512
FORMATS = "fp8", "fp8-row", "int4", "int4-g64", "int4-g32", "mxfp4", "nvfp4"


def windows_of_text():
    """Evenly spaced over Python's reference manual, which changes a little between releases."""
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOL_CHECKPOINT, "tokenizer.json"))
    ids = tokenizer.encode("\n".join(topics[name] for name in sorted(topics))).ids
    starts = np.linspace(0, len(ids) - WINDOW_TOKENS, WINDOWS, dtype=int)
    return np.array([ids[start : start + WINDOW_TOKENS] for start in starts])


def predict(spec, windows, format=None):
    """For each token but a window's first: its loss in nats, and the model's best guess."""
    losses, guesses = [], []
    with mpkspec.load(spec, SMOL_CHECKPOINT, device="cpu", quantize=format) as model:
        for tokens in windows:
            logits = model.logits(tokens.tolist())[:-1]
            logits -= logits.max(axis=1, keepdims=True)
            total = np.exp(logits).sum(axis=1, dtype=np.float64)
            losses.append(np.log(total) - logits[np.arange(len(logits)), tokens[1:]])
            guesses.append(logits.argmax(axis=1))
    return np.array(losses), np.array(guesses)


def measure(rig, subject):
    windows = windows_of_text()
    digest = hashlib.sha256(windows.astype("<u4").tobytes()).hexdigest()[:8]
    plain_losses, plain_guesses = predict(subject.spec, windows)
    for format in FORMATS:
        losses, guesses = predict(subject.spec, windows, format)
        rises = (losses - plain_losses).mean(axis=1)  # by window, whose tokens are not independent
        yield {
            "format": format,
            "tokens": losses.size,
            "text_digest": digest,
            "bfloat16": float(np.exp(plain_losses.mean())),
            "perplexity": float(np.exp(losses.mean())),
            "change": float(np.expm1(rises.mean())),
            "standard_error": float(rises.std(ddof=1) / np.sqrt(WINDOWS)),
            "same_guess": float((guesses == plain_guesses).mean()),
        }


PERPLEXITY = Table("perplexity", (SMOL,), measure, no_kernels, stage=Stage.ALONE, needs_gpu=False)
