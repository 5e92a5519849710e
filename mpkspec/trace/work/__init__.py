"""The bytes and FLOPs of each task, worked out on the host."""
