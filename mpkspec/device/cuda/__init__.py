"""Runs megakernels on GPUs."""
