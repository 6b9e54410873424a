"""Training from the user's own loader of `InputExample`s: a torch `DataLoader`, or any iterable of batches."""
