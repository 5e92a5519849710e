"""The Python API: load, Model, Stream and Conversation."""
