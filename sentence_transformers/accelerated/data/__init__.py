"""Training data: from files and the user's loaders to global batches."""
