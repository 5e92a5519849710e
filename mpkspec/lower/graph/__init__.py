"""Passes over the graph of values, up to fusion."""
