"""A whole run: its steps on one axis of time, and what each request did meanwhile."""
