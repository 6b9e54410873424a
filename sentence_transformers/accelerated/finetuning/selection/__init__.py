"""Scoring models on held-out pairs, and choosing the one to hand back."""
