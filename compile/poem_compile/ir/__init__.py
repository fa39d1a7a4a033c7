"""The row graph: its operators, its NumPy meaning, and the means to rewrite it."""
