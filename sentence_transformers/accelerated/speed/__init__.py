"""Faster ways through a model that leave its results as they are. Training and encoding share them."""
