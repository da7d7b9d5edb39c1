"""From two indptr tensors to each query's span of keys, in one launch."""

import triton
import triton.language as tl


@triton.jit
def spans_of_queries(qo_indptr, kv_indptr, spans, batch, tokens):
    """Program `b + 1` fills sequence `b`'s columns of `spans`, `[2, tokens]`: its first key, and its count of keys.

    The first and the last program give no keys to the queries before and after all sequences.
    """
    b = tl.program_id(0) - 1
    real = (b >= 0) & (b < batch)
    first, stop = tl.load(qo_indptr + b, b >= 0, 0), tl.minimum(tl.load(qo_indptr + b + 1, b < batch, tokens), tokens)
    start = tl.load(kv_indptr + b, real, 0)
    length = tl.load(kv_indptr + b + 1, real, 0) - start
    for at in range(tl.maximum(first, 0), stop, 32):
        queries = at + tl.arange(0, 32)
        tl.store(spans + queries, start, queries < stop)
        tl.store(spans + tokens + queries, length, queries < stop)
