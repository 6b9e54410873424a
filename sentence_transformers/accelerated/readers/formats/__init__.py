"""One module for each file format that the readers know."""
