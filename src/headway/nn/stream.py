"""The state of one pass through a model with Attention Residuals."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from headway.depth import Norm, attend_block, depth_attention, merge_running_sum, normalize


class _Settings(NamedTuple):
    num_sublayers: int
    block_size: int
    eps: float
    backend: str | None


def _fusable(norm: object, like: Tensor) -> Norm | None:
    """`norm` as phase 2 takes it, if skipping its `forward` changes nothing: no subclass, and no hook to run."""
    if type(norm) is not nn.RMSNorm or tuple(norm.normalized_shape) != (like.shape[-1],):
        return None
    if norm._forward_pre_hooks or norm._forward_hooks or norm._backward_pre_hooks or norm._backward_hooks:
        return None
    gain: Tensor | None = norm.weight
    if gain is not None and gain.dtype != torch.float32:
        gain = gain.to(like.dtype)
    default_eps = torch.finfo(torch.promote_types(like.dtype, torch.float32)).eps
    return Norm(gain, default_eps if norm.eps is None else norm.eps)


class Stream:
    """What `AttentionResiduals.start` returns: call `read` and `add` around each sublayer, and `finish` at the end.

    Work waits until a read needs it. So a sublayer's output is added by the same kernel that prepares the next
    sublayer's input, and a block's first read serves all of its queries from the finished sources (phase 1).
    """

    def __init__(self, settings: _Settings, queries: tuple[Tensor, ...], sources: tuple[Tensor, ...]) -> None:
        self._settings, self._queries, self._sources = settings, queries, sources
        self._added = 0
        self._block: tuple[tuple[Tensor, Tensor, Tensor], ...] = ()  # phase 1's output and LSE, and the query
        self._unmerged: tuple[Tensor, ...] = ()  # the block's running sum, and an output not yet added to it

    @classmethod
    def begin(cls, embedding: Tensor, weights: Tensor, block_size: int, eps: float, backend: str | None) -> "Stream":
        sublayers = weights.shape[0] - 1
        sizes = [min(block_size, sublayers - first) for first in range(0, sublayers, block_size)]
        return cls(_Settings(sublayers, block_size, eps, backend), weights.split([*sizes, 1]), (embedding,))

    def _check_room(self, call: str) -> None:
        if self._added == self._settings.num_sublayers:
            raise RuntimeError(
                f"{call}() was called for sublayer {self._added + 1}, but num_sublayers is {self._added}. "
                "To recompute layers that use the stream, call them through stream.checkpoint()."
            )

    def read(self, norm: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The next sublayer's input, after `norm` if there is one. A `torch.nn.RMSNorm` is fused."""
        self._check_room("read")
        _, block_size, eps, backend = self._settings
        block, offset = self._added // block_size, self._added % block_size
        if not self._block:
            queries = self._queries[block]
            outs, lses, self._sources = attend_block(self._sources, queries, eps=eps, backend=backend)
            self._block = tuple(zip(outs, lses, queries.unbind(), strict=True))
        hidden, lse, query = self._block[offset]
        fused = _fusable(norm, hidden)
        if self._unmerged:
            update = self._unmerged[1] if len(self._unmerged) == 2 else None
            hidden, running = merge_running_sum(
                hidden, lse, self._unmerged[0], query, update=update, eps=eps, norm=fused, backend=backend
            )
            self._unmerged = (running,)
        elif fused is not None:
            hidden = normalize(hidden, fused, backend=backend)
        return hidden if norm is None or fused is not None else norm(hidden)

    def add(self, output: Tensor) -> None:
        """Takes a sublayer's output, which must not be changed in place afterwards."""
        self._check_room("add")
        like = self._sources[0]
        if not isinstance(output, Tensor) or not output.is_floating_point():
            raise TypeError(f"output must be a floating-point tensor, not {getattr(output, 'dtype', type(output))}")
        if output.shape != like.shape:
            raise ValueError(f"output has shape {list(output.shape)}, but the embedding has {list(like.shape)}")
        if output.device != like.device:
            raise ValueError(f"output is on device {output.device}, but the embedding is on {like.device}")
        self._unmerged = (*self._summed(), output.to(like.dtype))
        self._added += 1
        if self._added % self._settings.block_size == 0 or self._added == self._settings.num_sublayers:
            self._sources, self._block, self._unmerged = (*self._sources, *self._summed()), (), ()

    def _summed(self) -> tuple[Tensor, ...]:
        return (self._unmerged[0] + self._unmerged[1],) if len(self._unmerged) == 2 else self._unmerged

    def finish(self) -> Tensor:
        """The model's output, before its final norm."""
        sublayers, _, eps, backend = self._settings
        if self._added < sublayers:
            raise RuntimeError(f"finish() was called after {self._added} sublayers, but num_sublayers is {sublayers}")
        return depth_attention(self._sources, self._queries[-1], eps=eps, backend=backend)[0]

    def _copy(self) -> "Stream":
        other = Stream(self._settings, self._queries, self._sources)
        other._added, other._block, other._unmerged = self._added, self._block, self._unmerged
        return other

    def checkpoint(self, layers: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Runs `layers(stream, *args)` under `torch.utils.checkpoint.checkpoint`, which also takes `kwargs`.

        Recomputing must start from the state that the first run saw, so each run gets a copy of it.
        """
        before = self._copy()

        def run(anchor: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
            stream = before._copy()
            layers(stream, *args, **kwargs)
            return stream._added, stream._sources, stream._block, stream._unmerged

        # The anchor tells checkpoint() whose random state and autocast to restore.
        state = torch.utils.checkpoint.checkpoint(run, self._sources[0], *args, use_reentrant=False, **kwargs)
        self._added, self._sources, self._block, self._unmerged = state
