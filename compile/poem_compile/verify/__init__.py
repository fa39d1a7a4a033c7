"""Checks on compiled code: the self-test, and the parts of the comparison with the source model."""
