"""Ways to run a step for the sake of an answer, and not to train: `estimate` and `verify`."""
