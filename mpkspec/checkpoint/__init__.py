"""Weights and tokenizers, from a folder, the Hub, or a seed."""
