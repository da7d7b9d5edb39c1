"""Arithmetic on sizes, on the host."""


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def padded(n: int) -> int:
    """The power of two at or above `n`."""
    return 1 << (n - 1).bit_length()


def width_of(dim: int) -> int:
    """The columns of a tile that holds so many, and that a product can take."""
    return max(16, padded(dim))
