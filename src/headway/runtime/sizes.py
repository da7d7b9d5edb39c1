"""Arithmetic on sizes, on the host."""


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def padded(n: int) -> int:
    """The power of two at or above `n`."""
    return 1 << (n - 1).bit_length()


def width_of(dim: int) -> int:
    """The columns of a tile that holds so many, and that a product can take."""
    return max(16, padded(dim))


def chunks_of(width: int) -> tuple[int, ...]:
    """The powers of two that sum to `width`, largest first."""
    return tuple(1 << bit for bit in reversed(range(width.bit_length())) if width >> bit & 1)


def even_runs(most: int, batch: int) -> int:
    """How many runs share a batch: where that idles few SMs, a count that divides the batch or is a multiple of it.

    Runs over equal lengths then end with their sequences, and leave fewer parts or none.
    """
    return next(
        (runs for runs in range(most, most - most // 32 - 1, -1) if runs % batch == 0 or batch % runs == 0), most
    )
