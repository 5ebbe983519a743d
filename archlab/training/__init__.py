"""Training of a single run, from its config to its finished run directory."""
