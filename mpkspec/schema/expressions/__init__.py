"""Parses and evaluates a spec's expressions and params."""
