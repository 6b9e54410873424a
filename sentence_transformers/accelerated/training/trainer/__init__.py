"""Upstream's Trainers, made to give the same weights on any number of processes, and the speed-ups of stock's own."""
