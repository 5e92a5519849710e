"""Readers for the ways in which checkpoints spell quantised matrices."""
