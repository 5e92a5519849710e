"""Cores: the kinds of task that an SM can run, each with room for fused expressions."""
