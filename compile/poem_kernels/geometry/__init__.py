"""Sampling and neighbour searches."""
