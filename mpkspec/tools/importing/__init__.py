"""`mpkspec import`: a spec from a Hugging Face config."""
