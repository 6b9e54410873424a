"""Training data: from the user's data sets and loaders to global batches, behind the `Loader` protocol."""
