"""One training step, as both `fit` and the Trainer take it."""
