"""From a spec's steps to a graph of values."""
