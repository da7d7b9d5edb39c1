"""How a sequence is dealt to the ranks of a ring.

It is cut into two chunks for each rank, and rank `r` holds the `r`-th from the start and the `r`-th from the end. Under
a causal mask all ranks then have the same work, at every step of the ring.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from headway.call.checks import check_types
from headway.integrations.distributed.agreement import agreeing


def chunks_of(rank: int, ranks: int) -> tuple[int, int]:
    return rank, 2 * ranks - 1 - rank


def place_in(group: dist.ProcessGroup | None) -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a ProcessGroup of this rank's, such as mesh.get_group(name), got {type(group).__name__}"
        )
    return dist.get_rank(group), dist.get_world_size(group)


def dealt(x: Tensor, dim: int, rank: int, ranks: int) -> Tensor:
    size = x.size(dim) // (2 * ranks)
    return torch.cat([x.narrow(dim, chunk * size, size) for chunk in chunks_of(rank, ranks)], dim)


def _check_axis(x: Tensor, dim: int) -> None:
    check_types(x=x)
    if not isinstance(dim, int) or not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim must be an axis of x, which has shape {tuple(x.shape)}, got {dim!r}")


def shard_sequence(x: Tensor, dim: int = 1, *, group: dist.ProcessGroup | None = None) -> Tensor:
    """This rank's share of a whole sequence, as `context_parallel_attention` expects it. It sends nothing.

    Use it on tokens, labels and positions alike. The length must be a multiple of twice the number of ranks.
    """
    rank, ranks = place_in(group)
    _check_axis(x, dim)
    if x.size(dim) % (2 * ranks):
        raise ValueError(f"x has length {x.size(dim)} along dim {dim}: pad it to a multiple of {2 * ranks}")
    return dealt(x, dim, rank, ranks)


def gather_sequence(x: Tensor, dim: int = 1, *, group: dist.ProcessGroup | None = None) -> Tensor:
    """The whole sequence in its order, on every rank, from each rank's share. It has no gradient."""
    _, ranks = place_in(group)
    with agreeing("gather_sequence", group, x) as shared:
        _check_axis(x, dim)
        if isinstance(x, DTensor):
            raise TypeError("x must be this rank's share, as a plain tensor, got DTensor")
        if x.size(dim) % 2:
            raise ValueError(f"x must have an even length along dim {dim}, as shard_sequence gives, got {x.size(dim)}")
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "x needs a gradient, which gather_sequence has not: detach it, and take the loss on the shares"
            )
        shared.update(x=x, dim=dim % x.ndim)
    shares = [x.new_empty(x.shape) for _ in range(ranks)]
    dist.all_gather(shares, x.contiguous(), group)
    firsts, lasts = zip(*(share.tensor_split(2, dim) for share in shares), strict=True)
    return torch.cat([*firsts, *lasts[::-1]], dim)
