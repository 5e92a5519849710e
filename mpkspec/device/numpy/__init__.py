"""Runs the task graph on the CPU."""
