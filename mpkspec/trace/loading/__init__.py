"""What a file passes through as it is read."""
