"""What a run directory records about its origin, and how two runs are compared."""
