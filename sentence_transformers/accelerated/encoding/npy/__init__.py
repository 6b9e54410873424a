"""Output formats on disk. Today there is one, the resumable `.npy` file."""
