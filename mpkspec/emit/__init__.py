"""From a program to CUDA source, task tables and a cubin."""
