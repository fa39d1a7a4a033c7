"""Real and 1-bit matrix products, alone or fused with a threshold or a pool."""
