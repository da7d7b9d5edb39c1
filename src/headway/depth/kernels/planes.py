"""How the kernels find their data.

A plane is one contiguous `[tokens, D]` tensor. Sources, outputs and their gradients arrive as tuples of planes, padded
with null pointers to a power of two, so that nothing is stacked and one compiled kernel serves several counts.

The forward pass leaves the backward a record for each token: a float32 matrix `[queries + 1, sources + 1]` of logits,
with each source's reciprocal RMS in the last row and each query's LSE in the last column.
"""

import triton
import triton.language as tl

# The interpreter reduces by a custom function one element at a time, in Python.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def pick(planes, index, D: tl.constexpr):
    """`planes[index]`, for a scalar or a vector of indices that is known only at run time. Rows have `D` values."""
    ROW_BYTES: tl.constexpr = D * planes[0].dtype.element_ty.primitive_bitwidth // 8
    chosen = planes[0] + index * 0
    for i in tl.static_range(1, len(planes)):
        # Triton 3.8 forgets the alignment of chosen pointers, and would move one value at a time.
        chosen = tl.multiple_of(tl.where(index == i, planes[i], chosen), min(16, ROW_BYTES & -ROW_BYTES))
    return chosen


@triton.jit
def present(pointer):
    return pointer.to(tl.int64) != 0


@triton.jit
def cell(token, source, query, sizes):
    """The offset of one entry in the records."""
    return token * ((sizes.sources + 1) * (sizes.queries + 1)) + (query * (sizes.sources + 1) + source)


@triton.jit
def product(a, b, total=None):
    """`a @ b + total` on the tensor cores, with float32 operands keeping their precision."""
    return tl.dot(a, b, total, input_precision="tf32x3" if a.dtype == tl.float32 else "tf32")


@triton.jit
def _add_pairs(a, b, other_a, other_b):
    return a + other_a, b + other_b


@triton.jit
def row_sums(a, b):
    """The sums of two tiles' rows, for the barriers of one."""
    if INTERPRETED:
        return tl.sum(a, 1), tl.sum(b, 1)
    else:
        return tl.reduce((a, b), 1, _add_pairs)
