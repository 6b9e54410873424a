"""The rows, the loss and the call of `fit` that a `Recipe` stands for."""
