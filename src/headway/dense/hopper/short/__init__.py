"""Hopper kernels for short work tiles, whose start and end cost more than their steps.

A program is one warpgroup, with no loader and a fifth of a persistent kernel's code. Two to six of them share an SM,
and hide each other's waits.
"""
