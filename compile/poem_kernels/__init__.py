"""Tensor programs in TVM's TIR. Each is written once, and takes its tile shapes and instructions from a schedule."""
