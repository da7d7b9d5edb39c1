"""Sources of keys, which say where a sequence's keys and values lie. The Hopper forward's loader takes one as `KV`.

A source is a function `(tensor, work, kv_head, key, arrived, tile)`, which starts to fill the shared `tile` with a KV
head's rows of K or of V, from the sequence's `key` on. Rows past the sequence's length must be zeros, and all the
tile's bytes must arrive on the barrier `arrived`. The warpgroups see only the rings, and so serve any source.
"""

from triton.experimental import gluon

from headway.blocks.chunks import load_chunks


@gluon.jit
def contiguous(tensor, work, kv_head, key, arrived, tile):
    """A sequence's keys lie one after another in a `Bounded` tensor, so that one TMA load fetches a chunk."""
    load_chunks(tensor, work, work.kv, kv_head, key, arrived, tile)


@gluon.jit
def with_tangents(tensor, work, kv_head, key, arrived, tile):
    load_chunks(tensor, work, work.kv, kv_head, key, arrived, tile, True)
