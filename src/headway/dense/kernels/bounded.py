"""TMA tiles that stop at the end of their sequence.

TMA fills zeros, and drops stores, only past the end of a whole axis. A sequence may end anywhere, and what follows it
may be NaN or another sequence. So the row axis, of size `L`, is described twice with one stride:

    [B, L + 1, H, L, D], from an origin `L` rows before the tensor.

Coordinates `end` and `L - length + row` on the two add up to row `end - length + row` of the tensor, and the second is
out of bounds just when `row >= length`. No address before the tensor is ever formed.
"""

from triton.experimental import gluon


@gluon.jit
def bounded(descriptor, entry, head, start, length, row, column=0):
    """Coordinates of the tile at `row` of the sequence that has `length` rows from `start`."""
    return entry, start + length, head, descriptor.shape[3] - length + row, column
