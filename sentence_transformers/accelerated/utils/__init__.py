"""What every other package builds on: checks, atomic files, fingerprints, random state and patching."""
