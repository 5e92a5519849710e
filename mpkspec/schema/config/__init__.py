"""Reads a Hugging Face config.json, and writes the spec that it stands for."""
