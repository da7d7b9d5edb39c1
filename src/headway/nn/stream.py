"""What a model's layers see of one pass with Attention Residuals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from headway.nn.shards import Shards, is_dtensor
from headway.nn.state import Progress, State
from headway.runtime.private_torch import register_pytree_node


# FSDP finds the start and the end of a layer's backward by hooks on the tensors in its arguments and results. It looks
# into dataclasses or pytrees, by release, and rebuilds them. The latest output is all that it needs to see, and the
# rest stays out of its reach: it would round the LSEs to its own dtype.
@dataclass(eq=False, repr=False)
class Stream:
    """What `AttentionResiduals.start` returns: call `read` and `add` around each sublayer, and `finish` at the end.

    A layer that adds to the stream and is wrapped by `fully_shard` must return it: `stream = layer(stream)`.
    """

    _latest: Tensor
    _state: State
    _progress: Progress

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
        state = State.begin(embedding, weights, block_size, eps, backend, shards)
        return cls(state.latest(), state, state.progress())

    def _current(self) -> State:
        if self._progress[0] is not self._state.turn:
            raise RuntimeError(
                "a layer added to a copy of this stream, as under fully_shard. "
                "Have the layer return its stream, and go on with that: stream = layer(stream)."
            )
        if self._progress[1] == self._state.has_read:  # else a copy has read, and so has used this tensor
            self._state.replace_latest(self._latest)
        if torch.is_grad_enabled() and not self._state.records:
            self._state.records = True
        return self._state

    def _catch_up(self) -> None:
        self._latest, self._progress = self._state.latest(), self._state.progress()

    def read(self, norm: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The next sublayer's input, after `norm` if there is one. A `torch.nn.RMSNorm` is fused."""
        hidden = self._current().read(norm)
        self._catch_up()
        return hidden

    def add(self, output: Tensor) -> None:
        """Takes a sublayer's output, which is added later. Changing it in place before then is an error."""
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

        def run(anchor: Tensor, *args: Any, **kwargs: Any) -> Any:
            stream = Stream(before.latest(), before.copy(), before.progress())
            result = layers(stream, *args, **kwargs)
            after = (result if isinstance(result, Stream) else stream)._current()
            return after.changes_since(before)

        # The anchor tells checkpoint() whose random state and autocast to restore.
        after = torch.utils.checkpoint.checkpoint(run, state.latest(), *args, use_reentrant=False, **kwargs)
        state.apply(after)
        self._catch_up()


register_pytree_node(
    Stream,
    lambda stream: ([stream._latest], (stream._state, stream._progress)),
    lambda latest, rest: Stream(next(iter(latest)), *rest),
)
