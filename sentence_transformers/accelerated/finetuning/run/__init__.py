"""The output folder of a run, its stored state, and going on from that."""
