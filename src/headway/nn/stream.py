"""The state of one pass through a model with Attention Residuals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.utils._pytree import register_pytree_node

from headway.depth import Norm, attend_block, depth_attention, merge_running_sum, normalize
from headway.nn.shards import Shards, is_dtensor


class _Settings(NamedTuple):
    num_sublayers: int
    block_size: int
    eps: float
    backend: str | None


def _fusable(norm: object, like: Tensor, shards: Shards | None) -> Norm | None:
    """`norm` as phase 2 takes it, if skipping its `forward` changes nothing: no subclass, and no hook to run."""
    if type(norm) is not nn.RMSNorm or tuple(norm.normalized_shape) != (like.shape[-1],):
        return None
    if norm._forward_pre_hooks or norm._forward_hooks or norm._backward_pre_hooks or norm._backward_hooks:
        return None
    gain: Tensor | None = norm.weight
    if gain is not None and shards is not None:
        gain = shards.weights("norm.weight", gain)
    elif is_dtensor(gain):
        return None
    if gain is not None and gain.dtype != torch.float32:
        gain = gain.to(like.dtype)
    default_eps = torch.finfo(torch.promote_types(like.dtype, torch.float32)).eps
    return Norm(gain, default_eps if norm.eps is None else norm.eps)


class _State:
    """Work waits until a read needs it. So a sublayer's output is added by the same kernel that prepares the next
    sublayer's input, and a block's first read serves all of its queries from the finished sources (phase 1).

    Its tensors are plain. With `shards`, they are this rank's parts of DTensors.
    """

    def __init__(
        self, settings: _Settings, shards: Shards | None, queries: tuple[Tensor, ...], sources: tuple[Tensor, ...]
    ) -> None:
        self.settings, self.shards, self.queries, self.sources = settings, shards, queries, sources
        self.added = self.reads = 0  # reads since the last add
        self.block: tuple[tuple[Tensor, Tensor, Tensor], ...] = ()  # phase 1's output and LSE, and the query
        self.unmerged: tuple[Tensor, ...] = ()  # the block's running sum, and an output not yet added to it

    def copy(self) -> "_State":
        other = _State(self.settings, self.shards, self.queries, self.sources)
        other.added, other.reads, other.block, other.unmerged = self.added, self.reads, self.block, self.unmerged
        return other

    def latest(self) -> Tensor:
        return (self.unmerged or self.sources)[-1]

    def progress(self) -> tuple[int, int]:
        """It changes whenever `latest` does."""
        return self.added, self.reads

    def replace_latest(self, x: Tensor) -> None:
        if self.unmerged:
            self.unmerged = (*self.unmerged[:-1], x.to(self.sources[0].dtype))
        else:
            self.sources = (*self.sources[:-1], x.to(self.sources[0].dtype))

    def _check_room(self, call: str) -> None:
        if self.added == self.settings.num_sublayers:
            raise RuntimeError(
                f"{call}() was called for sublayer {self.added + 1}, but num_sublayers is {self.added}. "
                "To recompute layers that use the stream, call them through stream.checkpoint()."
            )

    def read(self, norm: Callable[[Tensor], Tensor] | None) -> Tensor:
        self._check_room("read")
        _, block_size, eps, backend = self.settings
        block, offset = self.added // block_size, self.added % block_size
        if not self.block:
            queries = self.queries[block]
            outs, lses, self.sources = attend_block(self.sources, queries, eps=eps, backend=backend)
            self.block = tuple(zip(outs, lses, queries.unbind(), strict=True))
        hidden, lse, query = self.block[offset]
        fused = _fusable(norm, hidden, self.shards)
        if self.unmerged:
            update = self.unmerged[1] if len(self.unmerged) == 2 else None
            hidden, running = merge_running_sum(
                hidden, lse, self.unmerged[0], query, update=update, eps=eps, norm=fused, backend=backend
            )
            self.unmerged = (running,)
        elif fused is not None:
            hidden = normalize(hidden, fused, backend=backend)
        self.reads += 1
        hidden = self._whole(hidden)
        return hidden if norm is None or fused is not None else norm(hidden)

    def add(self, output: Tensor) -> None:
        self._check_room("add")
        like = self.sources[0]
        if not isinstance(output, Tensor) or not output.is_floating_point():
            raise TypeError(f"output must be a floating-point tensor, not {getattr(output, 'dtype', type(output))}")
        if is_dtensor(output):
            if self.shards is None:
                raise TypeError("output is a DTensor, but the embedding is not")
            output = self.shards.local("output", output)
        if output.shape != like.shape:
            raise ValueError(f"output has shape {list(output.shape)}, but the embedding has {list(like.shape)}")
        if output.device != like.device:
            raise ValueError(f"output is on device {output.device}, but the embedding is on {like.device}")
        self.unmerged = (*self._summed(), output.to(like.dtype))
        self.added, self.reads = self.added + 1, 0
        if self.added % self.settings.block_size == 0 or self.added == self.settings.num_sublayers:
            self.sources, self.block, self.unmerged = (*self.sources, *self._summed()), (), ()

    def finish(self) -> Tensor:
        sublayers, _, eps, backend = self.settings
        if self.added < sublayers:
            raise RuntimeError(f"finish() was called after {self.added} sublayers, but num_sublayers is {sublayers}")
        return self._whole(depth_attention(self.sources, self.queries[-1], eps=eps, backend=backend)[0])

    def _summed(self) -> tuple[Tensor, ...]:
        return (self.unmerged[0] + self.unmerged[1],) if len(self.unmerged) == 2 else self.unmerged

    def _whole(self, x: Tensor) -> Tensor:
        return x if self.shards is None else self.shards.whole(x)


# FSDP finds the start and the end of a layer's backward by hooks on the tensors in its arguments and results. It looks
# into dataclasses or pytrees, by release, and rebuilds them. The latest output is all that it needs to see, and the
# rest stays out of its reach: it would round the LSEs to its own dtype.
@dataclass(eq=False, repr=False)
class Stream:
    """What `AttentionResiduals.start` returns: call `read` and `add` around each sublayer, and `finish` at the end.

    A layer that adds to the stream and is wrapped by `fully_shard` must return it: `stream = layer(stream)`.
    """

    _latest: Tensor
    _state: _State
    _progress: tuple[int, int]

    @classmethod
    def begin(cls, embedding: Tensor, weights: Tensor, block_size: int, eps: float, backend: str | None) -> "Stream":
        shards = Shards(embedding) if is_dtensor(embedding) else None
        if shards is not None:
            embedding, weights = shards.local("embedding", embedding), shards.weights("the module", weights)
        elif is_dtensor(weights):
            raise TypeError(
                "embedding must be a DTensor, since the module's parameters are. "
                "Under fully_shard, call start() inside the forward of the module that was sharded."
            )
        sublayers = weights.shape[0] - 1
        sizes = [min(block_size, sublayers - first) for first in range(0, sublayers, block_size)]
        state = _State(_Settings(sublayers, block_size, eps, backend), shards, weights.split([*sizes, 1]), (embedding,))
        return cls(embedding, state, state.progress())

    def _current(self) -> _State:
        if self._progress[0] != self._state.added:
            raise RuntimeError(
                "a layer added to a copy of this stream, as under fully_shard. "
                "Have the layer return its stream, and go on with that: stream = layer(stream)."
            )
        if self._progress == self._state.progress():  # else a copy has read, and so has used this tensor
            self._state.replace_latest(self._latest)
        return self._state

    def _catch_up(self) -> None:
        self._latest, self._progress = self._state.latest(), self._state.progress()

    def read(self, norm: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The next sublayer's input, after `norm` if there is one. A `torch.nn.RMSNorm` is fused."""
        hidden = self._current().read(norm)
        self._catch_up()
        return hidden

    def add(self, output: Tensor) -> None:
        """Takes a sublayer's output, which must not be changed in place afterwards."""
        self._current().add(output)
        self._catch_up()

    def finish(self) -> Tensor:
        """The model's output, before its final norm."""
        return self._current().finish()

    def checkpoint(self, layers: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Runs `layers(stream, *args)` under `torch.utils.checkpoint.checkpoint`, which also takes `kwargs`.

        Recomputing must start from the state that the first run saw, so each run gets a copy of it.
        """
        state = self._current()
        before = state.copy()

        def run(anchor: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
            stream = Stream(before.latest(), before.copy(), before.progress())
            result = layers(stream, *args, **kwargs)
            after = (result if isinstance(result, Stream) else stream)._current()
            return after.added, after.reads, after.sources, after.block, after.unmerged

        # The anchor tells checkpoint() whose random state and autocast to restore.
        after = torch.utils.checkpoint.checkpoint(run, state.sources[0], *args, use_reentrant=False, **kwargs)
        state.added, state.reads, state.sources, state.block, state.unmerged = after
        self._catch_up()


register_pytree_node(
    Stream,
    lambda stream: ([stream._latest], (stream._state, stream._progress)),
    lambda latest, rest: Stream(next(iter(latest)), *rest),
)
