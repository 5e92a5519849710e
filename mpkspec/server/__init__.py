"""An OpenAI-compatible server: HTTP and nothing else."""
