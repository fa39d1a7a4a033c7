"""From a graph of kernels to stages of machine code: their order, their memory and their calls."""
