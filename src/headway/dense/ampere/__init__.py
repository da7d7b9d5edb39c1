"""Gluon kernels for cards whose warps multiply with `mma.sync`: Ampere, Ada and GeForce Blackwell."""
