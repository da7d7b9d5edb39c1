"""`attention_chunk`, under which a row sees only the keys of the chunk that it stands in.

Each chunk that a sequence's rows reach becomes a sequence of its own, so no mask is needed and no other key is read.
"""

from typing import Any

import torch
from torch import Tensor

from headway.call.problem import DESCALES
from headway.compat._places import Places


def _bounds(whole: Tensor, starts: Tensor) -> Tensor:
    return torch.cat([(whole[:-1, None] + starts).flatten(), whole[-1:]]).to(whole.dtype)


def _table(table: Tensor, first_pages: Tensor, width: int) -> Tensor:
    """A chunk that lies beyond the table has missing pages."""
    entries = (first_pages[..., None] + torch.arange(width, device=table.device)).flatten(1)
    return torch.nn.functional.pad(table, (0, 1), value=-1).gather(1, entries.clamp(0, table.shape[1]))


def split(
    q: Tensor, k: Tensor, at: Places, options: dict[str, Any], chunk: int, most_rows: int
) -> tuple[Places, dict[str, Any]]:
    """The same call with a sequence for each chunk. q is packed, and k is packed, or in pages that divide a chunk."""
    pieces = max(1, (most_rows + chunk - 2) // chunk + 1)
    rows, keys = (x.long().clamp(min=0)[:, None] for x in (at.rows(q), at.keys(q, k)))
    first_keys = ((keys - rows) // chunk + torch.arange(pieces, device=q.device)) * chunk
    first_rows, ends = ((first_keys + n - (keys - rows)).clamp(min=0).minimum(rows) for n in (0, chunk))
    # Where there are more rows than keys, the first chunks stand before the first key.
    lengths = (keys - first_keys).clamp(0, chunk) * ((first_keys >= 0) & (ends > first_rows))
    cut = Places(
        cu_seqlens_q=_bounds(at.cu_seqlens_q, first_rows),
        seqused_q=None if at.seqused_q is None else (ends - first_rows).flatten().int(),
        seqused_k=lengths.flatten().int(),
        max_seqlen_q=min(chunk, most_rows),
        max_seqlen_k=chunk,
    )
    if at.page_table is None:
        cut = cut._replace(cu_seqlens_k=_bounds(at.cu_seqlens_k, first_keys.clamp(min=0).minimum(keys)))
    else:
        width = min(chunk // k.shape[1], at.page_table.shape[1])
        table = _table(at.page_table, first_keys // k.shape[1], width)
        cut = cut._replace(page_table=table.unflatten(1, (pieces, width)).flatten(0, 1))
    descales = {name: options[name].repeat_interleave(pieces, 0) for name in DESCALES if options.get(name) is not None}
    return cut, options | descales
