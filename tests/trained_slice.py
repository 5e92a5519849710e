"""Cuts SmolLM2 down to 26 MB, for a GPU machine that cannot reach the Hub.

python -m tests.trained_slice FOLDER
MPKSPEC_TEST_TRAINED=FOLDER pytest -m gpu
"""

import sys

import torch

from tests import reference
from tests.conftest import SMOLLM2

LAYERS, VOCABULARY = 3, 4096

if __name__ == "__main__":
    model = reference.load(SMOLLM2, torch.bfloat16)
    model.resize_token_embeddings(VOCABULARY)
    model.model.layers, model.config.num_hidden_layers = model.model.layers[:LAYERS], LAYERS
    model.save_pretrained(sys.argv[1])
