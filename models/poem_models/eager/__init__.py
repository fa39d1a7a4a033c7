"""Optional kernels for training, compiled for this CPU on first use. The forward ones are the artifact's own.

Only `support` and `statistics` may be imported before `support.takes` has said yes: the rest need TVM.
"""
