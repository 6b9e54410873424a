"""Faster kernels and memory allocation for CPUs."""
