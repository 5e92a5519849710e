"""YAML to a validated spec, with the place in the source of everything in it."""
