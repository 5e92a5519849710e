"""Traces: when each task ran, saved with everything needed to understand why."""
