"""A trace as tables, sentences, pictures and Perfetto events."""
