"""Asks the simulator about specs, and about changes to traced runs."""
