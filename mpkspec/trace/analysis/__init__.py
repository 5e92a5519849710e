"""What is worked out from a trace, beyond its steps and totals."""
