"""`fit`: one training loop for any number of processes."""
