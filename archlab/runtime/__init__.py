"""The process's environment: hardware, ranks, and the code and data that it began with."""
