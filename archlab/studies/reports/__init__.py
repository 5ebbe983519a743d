"""Reports on stored runs: statistics, verdicts, tables and figures."""
