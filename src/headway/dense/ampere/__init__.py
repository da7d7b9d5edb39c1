"""Gluon kernels for cards whose warps each multiply by themselves, with `mma.sync`: Ampere, Ada and GeForce Blackwell."""
