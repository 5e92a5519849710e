"""`mpkspec bench`: times generation, beside its floor."""
