"""Compares a spec with transformers, value by value. Only `hf_*` modules import torch."""
