"""SmolLM2's tokenizer with as many entries as a larger model has."""

import itertools
import json
import os
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _file(name):
    """Where there is no Hub, MPKSPEC_TEST_TOKENIZER names a folder that has it."""
    folder = os.environ.get("MPKSPEC_TEST_TOKENIZER")
    return Path(folder, name) if folder else Path(hf_hub_download(SMOLLM2, name))


def write_padded_tokenizer(folder, size):
    """Each new entry is two old ones joined. No merge makes it, so text is split as before."""
    tokenizer = json.loads(_file("tokenizer.json").read_text("utf-8"))
    vocabulary = tokenizer["model"]["vocab"]
    words = [token for token in vocabulary if token.isalpha()]
    for last, first in itertools.product(words, words):
        if len(vocabulary) >= size:
            break
        vocabulary.setdefault(first + last, len(vocabulary))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), "utf-8")
    shutil.copy(_file("tokenizer_config.json"), folder)
