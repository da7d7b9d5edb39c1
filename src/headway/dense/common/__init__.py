"""Kernels that run before or after the main ones on every back end, and the splitting of work tiles."""
