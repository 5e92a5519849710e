"""A module for each route: its fields, and how it writes its reply."""
