"""One training step, as both `fit` and the Trainers take it. `preparation` is the way in."""
