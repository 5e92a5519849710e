"""Divides the time by which a step exceeds its floor among causes that add up."""
