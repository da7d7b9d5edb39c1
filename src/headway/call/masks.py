"""Masks that are prepared once, and serve many calls."""

import numbers
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from headway.call.checks import check_meta, check_types, meta
from headway.call.mask_tables import BLOCK, Grid, Tables, chosen_tables, compact_tiles, look_up, range_tables
from headway.runtime.private_torch import (
    MappingKey,
    assert_on_device,
    dispatch_modes,
    is_mapped,
    register_pytree_node,
    transforms_active,
)
from headway.runtime.sizes import cdiv

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_TABLE_AXES = {"bools": 4, "by_rows": 4, "by_keys": 4, "ranges": 3, "labels": 2, "bits": 3}


def _integer_rows(**given: Any) -> tuple[Tensor, Tensor]:
    """Two int tensors `[B or 1, L]`, as int64 with one batch size."""
    for name, x in given.items():
        if not isinstance(x, Tensor) or x.dtype not in _INTEGERS:
            raise TypeError(
                f"{name} must be an int tensor, got {x.dtype if isinstance(x, Tensor) else type(x).__name__}"
            )
        if x.ndim != 2:
            raise ValueError(f"{name} must have 2 axes, [B or 1, L], got shape {tuple(x.shape)}")
    (a_name, a), (b_name, b) = given.items()
    if a.device != b.device:
        raise ValueError(f"{b_name} must be on device {a.device}, as {a_name} is, got {b.device}")
    if a.shape[0] != b.shape[0] and a.shape[0] != 1 and b.shape[0] != 1:
        raise ValueError(f"{a_name} and {b_name} must have one batch size, or 1, got {a.shape[0]} and {b.shape[0]}")
    batch = b.shape[0] if a.shape[0] == 1 else a.shape[0]
    return a.long().expand(batch, -1).contiguous(), b.long().expand(batch, -1).contiguous()


def _size(name: str, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt | numbers.Integral):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{name} must be 0 or more, got {value}")
    return value if isinstance(value, int | torch.SymInt) else int(value)


def _stream_of(x: Tensor) -> int | None:
    """The stream on which results may be kept for later calls, or None while calls are recorded and not run."""
    if torch.compiler.is_compiling() or dispatch_modes():
        return None
    if not x.is_cuda:
        return 0
    return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream(x.device).cuda_stream


def _can_read(*tensors: Tensor | None) -> bool:
    """Whether the host may wait for their values."""
    return all(x is None or not (x.is_meta or _stream_of(x) is None or is_mapped(x)) for x in tensors)


class Mask:
    """Which keys each query sees, in a form that lets kernels skip hidden tiles and run full ones unmasked.

    Make one with a `from_` method, and pass it as `mask=` to every layer. Later changes to the tensors that it was
    made from do not reach it. `a & b` sees what both see. It is a pytree of its tables.
    """

    def __init__(self, tables: Tables, grid: Grid | None = None, *, open_ended: bool = False) -> None:
        """Tables of tiles or blocks do not show their `grid`. `open_ended` ranges fit any number of keys."""
        if not isinstance(tables, Tables):
            raise TypeError("make a Mask with a from_ method, such as Mask.from_dense(bools)")
        self._tables, self._grid, self._open_ended = tables, grid, open_ended
        self._block = grid.block if grid else None
        self._latest: tuple[int, int, Tables] | None = None

    @classmethod
    def from_dense(cls, bools: Tensor) -> "Mask":
        """From a bool tensor that broadcasts to `[B, H, Lq, Lk]`, True where seen. It waits for the device."""
        if not isinstance(bools, Tensor) or bools.dtype != torch.bool:
            kind = bools.dtype if isinstance(bools, Tensor) else type(bools).__name__
            raise TypeError(f"bools must be a bool tensor, got {kind}. Pass values to add to the scores as bias")
        if bools.ndim > 4:
            raise ValueError(f"bools must have at most 4 axes, [B, H, Lq, Lk], got shape {tuple(bools.shape)}")
        bools = bools[(None,) * (4 - bools.ndim)]
        batch, heads, q_len, kv_len = bools.shape
        # Tables need both lengths, and the count of partial tiles. Without those, each call makes its own.
        if q_len == 1 or kv_len == 1 or not _can_read(bools):
            return cls(Tables(bools.clone()))
        batch_heads = torch.arange(batch * heads, device=bools.device)

        def piece(at: slice, rows: slice, keys: slice) -> Tensor:
            return bools[batch_heads[at] // heads, batch_heads[at] % heads, rows, keys]

        return cls(compact_tiles(piece, bools.shape, bools.device), Grid(q_len, kv_len))

    @classmethod
    def from_function(
        cls,
        fn: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
        batch: int | None,
        heads: int | None,
        q_len: int,
        kv_len: int,
        device: torch.device | str | int | None = None,
    ) -> "Mask":
        """From FlexAttention's `fn(b, h, q, kv)`, which is run under `torch.vmap`. It waits for the device.

        A `batch` or `heads` of 1 or None is broadcast. The default device is the current GPU, if there is one.
        """
        if not callable(fn):
            raise TypeError(f"fn must be a function of (b, h, q, kv), got {type(fn).__name__}")
        batch, heads = _size("batch", 1 if batch is None else batch), _size("heads", 1 if heads is None else heads)
        shape = (batch, heads, _size("q_len", q_len), _size("kv_len", kv_len))
        if device is None:
            device = "cuda" if torch.cuda.is_available() else torch.get_default_device()
        batch_heads, q_at, kv_at = (torch.arange(n, device=device) for n in (batch * heads, *shape[2:]))

        def checked(*at: Tensor) -> Tensor:
            seen = fn(*at)
            if not isinstance(seen, Tensor) or seen.dtype != torch.bool or seen.ndim:
                kind = f"{seen.dtype} of shape {tuple(seen.shape)}" if isinstance(seen, Tensor) else type(seen).__name__
                raise TypeError(f"fn must return one bool, as a tensor, got {kind}")
            return seen

        mapped: Any = checked
        for axes in ((None, None, None, 0), (None, None, 0, None), (0, 0, None, None)):
            mapped = torch.vmap(mapped, axes)

        def piece(at: slice, rows: slice, keys: slice) -> Any:
            return mapped(batch_heads[at] // heads, batch_heads[at] % heads, q_at[rows], kv_at[keys])

        return cls(compact_tiles(piece, shape, batch_heads.device), Grid(*shape[2:]))

    @classmethod
    def from_blocks(cls, indices: Tensor, q_len: int, kv_len: int, *, block_size: int = 128) -> "Mask":
        """From ints `[B or 1, H or 1, row blocks, n]`: the key blocks that each block of rows sees, with -1 for none.

        `block_size` is a multiple of 64. It never waits for a GPU, where an index that is no block fails an assertion.
        """
        q_len, kv_len = _size("q_len", q_len), _size("kv_len", kv_len)
        if _size("block_size", block_size) % 64 or block_size == 0:
            raise ValueError(f"block_size must be a positive multiple of 64, got {block_size}")
        check_types(indices=indices)
        rows, keys = cdiv(q_len, block_size), cdiv(kv_len, block_size)
        check_meta("indices", meta("indices", indices), ("B", "H", rows, "n"), _INTEGERS[:-1], indices.device, "q_len")
        sound, rule = ((indices >= -1) & (indices.long() < keys)).all(), "indices must each be -1, or one of the blocks"
        if not (indices.is_cpu and _can_read(indices)):
            assert_on_device(sound, rule)
        elif not sound:
            raise ValueError(f"{rule}, of which there are {keys}")
        return cls(*chosen_tables(indices, (block_size,) * 2, q_len, kv_len))

    @classmethod
    def from_ranges(cls, start: Tensor, end: Tensor) -> "Mask":
        """Row `i` sees the keys from `start[:, i]` up to `end[:, i]`, not included. Both are ints `[B or 1, Lq]`."""
        start, end = _integer_rows(start=start, end=end)
        if start.shape[1] != end.shape[1]:
            raise ValueError(f"start and end must have one length, got {start.shape[1]} and {end.shape[1]}")
        tables = Tables(ranges=torch.stack([start, end], -1).clamp(0, 2**30).int())
        if not torch.compiler.is_compiling() and start.shape[1] > BLOCK:  # most likely, for as many keys as rows
            tables = _close(tables, start.shape[1])
        return cls(tables, open_ended=True)

    @classmethod
    def from_segments(cls, q_ids: Tensor, kv_ids: Tensor) -> "Mask":
        """A row sees the keys that have its id, as in packed documents. Both are ints `[B or 1, L]`."""
        q_ids, kv_ids = _integer_rows(q_ids=q_ids, kv_ids=kv_ids)
        ids, places = kv_ids.sort(stable=True)
        positions = torch.arange(kv_ids.shape[1], device=kv_ids.device)
        # Rolled and not sliced, since tracing would tell a slice of one key from longer ones.
        in_runs = ((positions == 0) | (ids != ids.roll(1, 1)) | (places == places.roll(1, 1) + 1)).all(1, keepdim=True)
        places = pad(places, (0, 1))
        first, after = torch.searchsorted(ids, q_ids), torch.searchsorted(ids, q_ids, right=True)
        start, reach = places.gather(1, first), places.gather(1, (after - 1).clamp(min=0)) + 1
        # Where each segment is one run of keys, labels are positions, which kernels need not read. Otherwise a key's
        # label is the position of its segment's first.
        ranges = torch.stack([start, reach.where(in_runs, start + 1).where(first < after, start)], -1)
        return cls(
            range_tables(ranges, positions.where(in_runs, places.gather(1, torch.searchsorted(ids, kv_ids))), reach)
        )

    @property
    def shape(self) -> tuple[int, int, int, int | None]:
        """`(B or 1, H or 1, Lq, Lk)`. A mask from ranges fits any number of keys, and has None there."""
        bools, by_rows, _, ranges, labels, _ = self._tables
        if ranges is not None:
            return ranges.shape[0], 1, ranges.shape[1], None if labels is None or self._open_ended else labels.shape[1]
        if bools is not None:
            return bools.shape[0], bools.shape[1], bools.shape[2], bools.shape[3]
        assert by_rows is not None and self._grid is not None
        return by_rows.shape[0], by_rows.shape[1], self._grid.q_len, self._grid.kv_len

    @property
    def device(self) -> torch.device:
        return next(x.device for x in self._tables if x is not None)

    def to(self, device: torch.device | str | int) -> "Mask":
        tables = Tables(*(None if x is None else x.to(torch.device(device)) for x in self._tables))
        return Mask(tables, self._grid, open_ended=self._open_ended)

    def to_dense(self, kv_len: int | None = None) -> Tensor:
        """The bools `[B or 1, H or 1, Lq, Lk]`. A mask from ranges needs `kv_len`."""
        *sizes, keys = self.shape
        if keys is None:
            keys = _size("kv_len", kv_len)
        elif kv_len not in (None, keys):
            raise ValueError(f"kv_len is {kv_len}, and the mask was made for {keys}")
        tables = self._for_keys(keys)
        if tables.bools is not None:
            return tables.bools.clone()
        indices = (torch.arange(n, device=self.device).view(-1, *[1] * (3 - i)) for i, n in enumerate((*sizes, keys)))
        return look_up(tables, self._grid, *indices).expand(*sizes, keys).contiguous()

    def __and__(self, other: "Mask") -> "Mask":
        """The keys that both masks see. It waits for the device, unless both are from ranges."""
        if not isinstance(other, Mask):
            return NotImplemented
        batch, heads, q_len, kv_len = shape = _common_shape(self, other)
        if kv_len is None:
            return Mask.from_ranges(*_overlap(self._tables, other._tables))
        a, b = self._for_keys(kv_len), other._for_keys(kv_len)
        if (a.bools is not None and b.bools is not None) or not _can_read(*a, *b):
            return Mask.from_dense(self.to_dense(self.shape[3] or kv_len) & other.to_dense(other.shape[3] or kv_len))
        batch_heads, q_at, kv_at = (torch.arange(n, device=self.device) for n in (batch * heads, q_len, kv_len))
        if all(x.labels is not None and (x.labels == kv_at).all() for x in (a, b)):  # each row sees one run of keys
            return Mask(_close(Tables(ranges=torch.stack(_overlap(a, b), -1)), kv_len))

        def piece(at: slice, rows: slice, keys: slice) -> Tensor:
            entries = batch_heads[at, None, None]
            indices = entries // heads, entries % heads, q_at[None, rows, None], kv_at[None, None, keys]
            both = look_up(a, self._grid, *indices) & look_up(b, other._grid, *indices)
            return both.expand(len(entries), len(q_at[rows]), len(kv_at[keys]))

        return Mask(compact_tiles(piece, shape, self.device), Grid(q_len, kv_len))

    def __repr__(self) -> str:
        return f"Mask(shape={self.shape}, device='{self.device}')"

    def _for_keys(self, kv_len: int) -> Tables:
        tables = self._tables
        if not self._open_ended or (tables.labels is not None and tables.labels.shape[1] == kv_len):
            return tables
        assert tables.ranges is not None
        if (stream := _stream_of(tables.ranges)) is None:
            return _close(tables, kv_len)
        latest = self._latest
        if latest is None or latest[:2] != (kv_len, stream):
            if transforms_active():  # what is made under one must not outlive it
                return _close(tables, kv_len)
            with torch.inference_mode(False):  # a later call may want to save them for its backward
                self._latest = latest = (kv_len, stream, _close(tables, kv_len))
        return latest[2]


def _close(tables: Tables, kv_len: int) -> Tables:
    """Whole tables, from ranges alone."""
    ranges = tables.ranges
    assert ranges is not None
    return range_tables(ranges, torch.arange(kv_len, dtype=torch.int32, device=ranges.device)[None], ranges[..., 1])


def _common_shape(a: Mask, b: Mask) -> tuple[Any, ...]:
    """Only a mask that is still plain bools broadcasts over rows and keys."""
    if a.device != b.device:
        raise ValueError(f"masks must be on one device to be combined, got {a.device} and {b.device}")
    shape = []
    for axis in range(4):
        sizes = [x.shape[axis] for x in (a, b) if x.shape[axis] != 1 or (axis > 1 and x._tables.bools is None)] or [1]
        known = [size for size in sizes if size is not None]
        if known and known[0] != known[-1]:
            raise ValueError(f"masks of shapes {a.shape} and {b.shape} cannot be combined")
        shape.append(known[0] if known else None)
    if shape[3] is None and not (a._open_ended and b._open_ended):
        raise ValueError(f"masks of shapes {a.shape} and {b.shape} do not tell their count of keys: expand the bools")
    return tuple(shape)


def _overlap(a: Tables, b: Tables) -> tuple[Tensor, Tensor]:
    """Where the keys that lie in both of a row's ranges start and end."""
    assert a.ranges is not None and b.ranges is not None
    return torch.maximum(a.ranges[..., 0], b.ranges[..., 0]), torch.minimum(a.ranges[..., 1], b.ranges[..., 1])


def _flatten(mask: Mask) -> tuple[list[Tensor], Any]:
    """The context is of lists, as it is after `torch.export` has saved and loaded it."""
    tables = {name: x for name, x in mask._tables._asdict().items() if x is not None}
    return list(tables.values()), [list(tables), list(mask._grid or ()), mask._open_ended]


def _flatten_with_keys(mask: Mask) -> tuple[list[tuple[Any, Tensor]], Any]:
    tables, context = _flatten(mask)
    return list(zip(map(MappingKey, context[0]), tables, strict=True)), context


def _unflatten(leaves: Iterable[Any], context: Any) -> Mask:
    names, grid, open_ended = context
    tables = dict(zip(names, leaves, strict=True))
    for name, x in tables.items():
        if isinstance(x, Tensor) and x.ndim < _TABLE_AXES[name] + (name.startswith("by_") and "bits" in tables):
            raise ValueError(
                "a Mask has no axis to map over. Make it inside the mapped function, give it in_dims=None, "
                "or stack the leaves of several masks"
            )
    return Mask(Tables(**tables), Grid(*grid) if grid else None, open_ended=open_ended)


register_pytree_node(
    Mask, _flatten, _unflatten, serialized_type_name="headway.Mask", flatten_with_keys_fn=_flatten_with_keys
)
