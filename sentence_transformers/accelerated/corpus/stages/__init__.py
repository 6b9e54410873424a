"""The stages of the corpus job. `api.py` runs them in the order setup, read, prepare, encode and commit."""
