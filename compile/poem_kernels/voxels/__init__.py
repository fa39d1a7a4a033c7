"""Kernels on a grid of cells, of which only the occupied ones exist. Each takes time in proportion to its rows."""
