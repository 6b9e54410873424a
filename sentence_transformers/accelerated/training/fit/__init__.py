"""`fit`: its arguments, its training loop and the parts of that loop."""
