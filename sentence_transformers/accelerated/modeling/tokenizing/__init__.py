"""Tokenising with stock's result, in less time and memory."""
