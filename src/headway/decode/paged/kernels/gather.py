"""Fetch a tile of keys from any pages by `cp.async`, in both Gluon kernels. What is not read arrives as zeros."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import start_copy
from headway.blocks.pipeline import row_layout
from headway.blocks.split_kv import in_cache, page_entries
from headway.decode.paged.kernels.tiles import locate_keys


@gluon.constexpr_function
def layout_of(tile, warps):
    return row_layout(tile.shape[-1], warps, tile.dtype.primitive_bitwidth)


@gluon.jit
def rows_of(ROWS: gl.constexpr, tile):
    return gl.arange(0, ROWS, gl.SliceLayout(1, layout_of(tile, gl.num_warps())))


@gluon.jit
def copy_rows(tile, lines, live, DIM: gl.constexpr):
    """Start to fill a tile in chunks, from a pointer to each row."""
    LAYOUT: gl.constexpr = layout_of(tile[0], gl.num_warps())
    lines, live = [gl.convert_layout(x, gl.SliceLayout(1, LAYOUT)) for x in (lines, live)]
    if tile[0].dtype.is_fp8():  # which kernels are given as bytes
        lines = lines.to(gl.pointer_type(tile[0].dtype))
    for i in gl.static_range(gl.constexpr(len(tile))):
        columns = i * tile[0].shape[1] + gl.arange(0, tile[0].shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
        start_copy(tile[i], gl.multiple_of(lines[:, None] + columns, [2, 16]), live[:, None] & (columns < DIM))


@gluon.jit
def _wanted(span, keys, end, F: gl.constexpr):
    return (keys < end) & (keys >= span.start) if F.left else keys < end


@gluon.jit
def look_up(batch, span, keys, end, FORM: gl.constexpr, F: gl.constexpr):
    """The pages of the span's `keys` before the `end`, and -1 for the others. To use them is to wait for a load."""
    if FORM.page_size > 0:
        line = batch.block_table.data + span.sequence.to(gl.int64) * batch.block_table.sequence_stride
        return gl.load(
            page_entries(line, batch.block_table.item_stride, keys, FORM.page_size), _wanted(span, keys, end, F), -1
        )
    else:
        return gl.where(_wanted(span, keys, end, F), span.sequence, -1)


@gluon.jit
def are_missing(batch, span, keys, end, pages, F: gl.constexpr):
    return _wanted(span, keys, end, F) & ~in_cache(batch, pages)


@gluon.jit
def gather(cache, batch, kv_head, keys, pages, tile, FORMAT: gl.constexpr, FORM: gl.constexpr):
    places = keys.to(gl.uint32) % FORM.page_size if FORM.page_size > 0 else keys
    copy_rows(tile, locate_keys(cache, pages, places, kv_head, FORMAT), in_cache(batch, pages), FORMAT.dim)
