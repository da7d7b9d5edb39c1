"""A stream of DTensors. Attention over depth treats each token alone, so every rank works on its own as plain tensors.

`torch.distributed.tensor` is slow to import, so it is imported only once someone has passed one of its tensors.
"""

from typing import Any

import torch
from torch import Tensor


def is_dtensor(x: object) -> bool:
    return isinstance(x, Tensor) and type(x) is not Tensor and hasattr(x, "placements")


def gathered(x: Any) -> Any:
    return x.full_tensor() if is_dtensor(x) else x


def spread_like(x: Tensor, like: Any) -> Tensor:
    """`x`, which is whole and the same on every rank, with the placements of `like` if that is a DTensor."""
    if not is_dtensor(like):
        return x
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(x, like.device_mesh, like.placements, src_data_rank=None)


class Shards:
    """The tokens stay where the embedding has them. Partial sums are reduced, and a sharded width is gathered."""

    def __init__(self, embedding: Any) -> None:
        from torch.distributed.tensor import Replicate

        self.mesh, self.shape = embedding.device_mesh, embedding.shape
        by_token = [p.is_shard() and not p.is_shard(embedding.ndim - 1) for p in embedding.placements]
        self.placements = [p if kept else Replicate() for p, kept in zip(embedding.placements, by_token, strict=True)]

    def _check_mesh(self, name: str, x: Any) -> None:
        if x.device_mesh != self.mesh:
            raise ValueError(f"{name} must be on the embedding's mesh, {self.mesh}, not {x.device_mesh}")

    def local(self, name: str, x: Any) -> Any:
        self._check_mesh(name, x)
        if x.shape != self.shape:
            raise ValueError(f"{name} has shape {list(x.shape)}, but the embedding has {list(self.shape)}")
        return x.redistribute(placements=self.placements).to_local()

    def weights(self, name: str, x: Any) -> Any:
        """All of a parameter, whose gradient is summed over the ranks that hold other tokens."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        everywhere = [Replicate()] * self.mesh.ndim
        if not is_dtensor(x):
            x = DTensor.from_local(x, self.mesh, everywhere)
        self._check_mesh(name, x)
        terms = [Partial() if p.is_shard() else p for p in self.placements]
        x = x if torch.is_grad_enabled() else x.detach()  # torch 2.11 cannot detach the result itself
        return x.redistribute(placements=everywhere).to_local(grad_placements=terms)

    def whole(self, x: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor

        stride = tuple(self.shape[axis + 1 :].numel() for axis in range(len(self.shape)))
        return DTensor.from_local(x.contiguous(), self.mesh, self.placements, shape=self.shape, stride=stride)
