"""Upstream's `SentenceTransformerTrainer`, made to give the same weights on any number of processes."""
