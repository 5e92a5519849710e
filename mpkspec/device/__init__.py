"""The backend interface, with a CUDA and a NumPy backend behind it."""
