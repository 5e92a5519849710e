"""Models that transformers initialises, and the accuracy gate's measure."""

import copy

import ml_dtypes
import numpy as np
import torch
import transformers

from mpkspec.checkpoint.weights import Weights

torch.backends.cuda.matmul.allow_tf32 = False
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def initialise(model_type, params, device="cpu", dtype=torch.float32):
    """Weights that bfloat16 holds exactly, large enough for attention to prefer some tokens."""
    settings = {"bos_token_id": None, "eos_token_id": None, **copy.deepcopy(params)}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        for name, weight in model.named_parameters():
            if weight.ndim == 2:
                weight.normal_(0, weight.shape[1] ** -0.5)
            elif name.endswith(".bias"):
                weight.normal_(0, 0.2)
            else:
                weight.uniform_(0.5, 1.5)
            weight.copy_(weight.bfloat16())
    return model


def load(folder, dtype=torch.float32, device="cpu"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)


def logits(model, tokens):
    with torch.no_grad():
        return model(torch.tensor([tokens], device=model.device)).logits[0].float().cpu().numpy()


def error(ours, reference):
    """Relative L2, after taking away each position's mean logit."""
    ours, reference = (x - x.mean(axis=1, keepdims=True) for x in (ours, reference))
    squares = (np.square(x).sum(dtype=np.float64) for x in (ours - reference, reference))
    return float(np.sqrt(next(squares) / next(squares)))


class LiveWeights(Weights):
    """Those of a bfloat16 model in memory, for sizes at which a file would take minutes."""

    def __init__(self, model):
        self.tensors = model.state_dict()

    def rows(self, tensor, first, last):
        bits = self.tensors[tensor.name][first:last].view(torch.int16)
        return bits.cpu().numpy().view(ml_dtypes.bfloat16)
