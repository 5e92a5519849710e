"""Matches the tensors that a checkpoint offers with those that a spec needs."""
