"""Checkpoints and their weights, from a folder, the Hub, or a seed."""
