"""The private names of other libraries that this package uses, by library. `tests/test_patch.py` guards each."""
