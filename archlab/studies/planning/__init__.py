"""Turn a study file into runs: budget matching, learning rate tuning and seeds."""
