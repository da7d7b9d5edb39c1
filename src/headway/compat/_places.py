"""Where the sequences of a FlashAttention call lie in its tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from headway.call.arguments import INTS
from headway.call.checks import check_meta, check_types, meta
from headway.call.problem import DESCALES, DTYPES, FP8, HALVES, check_heads


class Places(NamedTuple):
    """Named as the arguments are. A side with no bounds is padded, `[B, L, H, D]`, or for keys with a table, paged.

    `seqused_q` and `seqused_k` end each sequence early, and its last used row then meets its last used key.
    """

    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    seqused_q: Any = None
    seqused_k: Any = None
    page_table: Any = None
    max_seqlen_q: Any = None
    max_seqlen_k: Any = None

    def batch(self, q: Tensor) -> int:
        return q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    def rows(self, q: Tensor) -> Tensor:
        """How many each sequence uses."""
        return self._counts(q, self.seqused_q, self.cu_seqlens_q, q.shape[1])

    def keys(self, q: Tensor, k: Tensor) -> Tensor:
        pages = 1 if self.page_table is None else self.page_table.shape[1]
        return self._counts(q, self.seqused_k, self.cu_seqlens_k, pages * k.shape[1])

    def _counts(self, q: Tensor, used: Tensor | None, bounds: Tensor | None, size: int) -> Tensor:
        if used is not None:
            return used
        return (
            torch.full((self.batch(q),), size, dtype=torch.int32, device=q.device) if bounds is None else bounds.diff()
        )


def even_bounds(x: Tensor) -> Tensor:
    """Those of a padded tensor, once its first two axes are joined."""
    return torch.arange(x.shape[0] + 1, dtype=torch.int32, device=x.device) * x.shape[1]


def tokens_of(x: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence, and its row there, which is -1 if it lies in none. There must be a sequence."""
    at = torch.arange(x.shape[0], device=x.device)
    b = torch.searchsorted(bounds[1:-1].contiguous(), at, right=True)
    return b, (at - bounds[b]).where((at >= bounds[0]) & (at < bounds[-1]), -1)


def slots_of(cache: Tensor, table: Tensor, positions: Tensor, b: Tensor) -> Tensor:
    """`page * page_size + row` for these keys of the sequences `b`, or -1 where the cache has no such key."""
    pages, page_size = cache.shape[0], max(cache.shape[1], 1)
    entries = (positions // page_size).clamp(-1, table.shape[1])
    page = pad(table, (0, 1), value=-1)[b, entries].long()
    return (page * page_size + positions % page_size).where((page >= 0) & (page < pages), -1)


def by_tokens(k: Tensor, v: Tensor, at: Places, first: Tensor | None = None) -> tuple[Tensor, Tensor, Places]:
    """The same cache as pages of one key, in which a sequence can start anywhere: at its key `first`."""
    table = at.page_table
    b, positions = (torch.arange(n, device=k.device) for n in (table.shape[0], table.shape[1] * k.shape[1]))
    if first is not None:
        positions, at = positions + first[:, None], at._replace(seqused_k=(at.seqused_k - first).clamp(min=0))
    table = slots_of(k, table, positions, b[:, None]).int()
    return k.flatten(0, 1)[:, None], v.flatten(0, 1)[:, None], at._replace(page_table=table)


def expect(name: str, x: Any, like: Tensor, dtypes: Any, *shape: int | str) -> None:
    """If x is given, it must be on the device of `like`. A string names an axis of any size."""
    if x is not None:
        check_meta(name, meta(name, x), shape, dtypes, like.device)


def check_queries(q: Any, cu_seqlens_q: Any) -> int:
    """Returns the count of sequences."""
    check_types(q=q)
    expect("cu_seqlens_q", cu_seqlens_q, q, INTS, "B + 1")
    expect("q", q, q, DTYPES + FP8, *(("B", "Lq") if cu_seqlens_q is None else ("T",)), "H", "D")
    if (batch := Places(cu_seqlens_q).batch(q)) < 0:
        raise ValueError("cu_seqlens_q must have shape (B + 1,), got (0,)")
    return batch


def check_keys(q: Tensor, qv: Any, options: dict[str, Any], batch: int, *axes: int | str, **keys: Any) -> None:
    """`keys` are the keys and the values, by the caller's names for them. `axes` come before their heads."""
    check_types(**keys)
    (k_name, k), (v_name, v) = keys.items()
    paged = axes[0] == "pages"  # Dense attention checks the dtypes itself, after autocast has had its say.
    expect(
        k_name,
        k,
        q,
        (HALVES if q.dtype in FP8 else (q.dtype,)) + FP8 if paged else DTYPES + FP8,
        *axes,
        "Hkv",
        q.shape[-1],
    )
    expect(v_name, v, q, (k.dtype,) if paged else DTYPES + FP8, *k.shape[:-1], "Dv")
    check_heads(q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1], k_name, v_name)
    expect("qv", qv, q, (q.dtype,), *q.shape[:-1], v.shape[-1])
    for name, (of, x) in zip(DESCALES, (("q", q), *keys.items()), strict=True):
        expect(name, options.get(name), q, (torch.float32,), batch, k.shape[-2])
        if options.get(name) is not None and x.dtype not in FP8:
            raise ValueError(f"{name} is for fp8 inputs, and {of} has dtype {x.dtype}")


def check(q: Any, k: Any, v: Any, qv: Any, at: Places, options: dict[str, Any]) -> None:
    """Refuse a bad tensor by the name that its caller knows, before it is reshaped or renamed."""
    batch = check_queries(q, at.cu_seqlens_q)
    if at.page_table is not None and at.cu_seqlens_k is not None:
        raise ValueError("page_table cannot be combined with cu_seqlens_k: give the lengths as seqused_k")
    expect("cu_seqlens_k", at.cu_seqlens_k, q, INTS, batch + 1)
    expect("seqused_q", at.seqused_q, q, INTS, batch)
    expect("seqused_k", at.seqused_k, q, INTS, batch)
    expect("page_table", at.page_table, q, INTS, batch, "max_pages")
    axes = (
        ("pages", "page_size") if at.page_table is not None else (batch, "Lk") if at.cu_seqlens_k is None else ("Tk",)
    )
    check_keys(q, qv, options, batch, *axes, k=k, v=v)
