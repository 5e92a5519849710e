"""Runs programs, on a GPU or with NumPy, and generates text with them."""
