"""Kernels for training, compiled for this CPU on first use. The forward ones are the artifact's own."""

from poem_models.eager.search import ball_query, distance_field, farthest_points, nearest

__all__ = ["ball_query", "distance_field", "farthest_points", "nearest"]
