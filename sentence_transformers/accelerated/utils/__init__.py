"""What every other package builds on: checks, atomic files, hashes, random state and patching."""
