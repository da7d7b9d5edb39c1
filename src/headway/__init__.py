"""Attention kernels for NVIDIA GPUs, in Triton and Gluon."""

__version__ = "0.1.0"
