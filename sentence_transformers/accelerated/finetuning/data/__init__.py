"""What a run reads, and how it divides that into test, validation and training pairs."""
