"""The work of one pass through a model with Attention Residuals.

A layer that is compiled by itself is guarded by all that it reads here, and its graph should serve at every depth. So
there is no counter: what lies ahead is in linked lists, of which a layer reads only the heads.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headway.depth import Norm, attend_block, depth_attention, merge_running_sum, normalize
from headway.depth.api import attend_padded_block
from headway.depth.plan import MAX_SOURCES
from headway.nn import loans
from headway.nn.shards import Shards, is_dtensor
from headway.runtime.private_torch import has_hooks

_RMS_NORM = nn.RMSNorm.forward


class _Settings(NamedTuple):
    num_sublayers: int
    blocks: int
    eps: float
    backend: str | None
    padding: tuple[Tensor, ...]  # views of the embedding, to stand for sources to come


class _Block:
    """One that has not begun, with its first sublayer and its count of sources. The last stands for the model's output.

    `used` is that count on the host, for graphs that must not be guarded by it. A pass that begins in a graph has none.
    """

    def __init__(self, queries: Tensor, first: int, sources: int, used: Tensor | None, rest: "_Block | None") -> None:
        self.queries, self.first, self.sources, self.used, self.rest = queries, first, sources, used, rest


class _Row:
    """Phase 1's output and LSE for a sublayer that has yet to add, and its query.

    A block's list ends in a row with no tensors. Were it None, a block's last layer would need a graph of its own.
    """

    def __init__(self, tensors: tuple[Tensor, ...], rest: Any) -> None:
        self.tensors, self.rest = tensors, rest


class _Turn:
    """Stands for the time between two adds."""


Progress = tuple[_Turn, bool]


def _linked(rows: Sequence[tuple[Tensor, ...]]) -> _Row:
    head = _Row((), None)
    for tensors in rows[::-1]:
        head = _Row(tensors, head)
    return head


def _between(first: Any, end: Any) -> list[Any]:
    links = []
    while first is not end:
        links.append(first)
        first = first.rest
    return links


def _unlinked(row: _Row) -> tuple[tuple[Tensor, ...], ...]:
    return tuple([each.tensors for each in _between(row, None)[:-1]])


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _recording() -> Any:
    return torch.enable_grad() if torch.compiler.is_compiling() else torch.inference_mode(False)  # which enables it too


def _fusable(norm: object, like: Tensor, shards: Shards | None) -> Norm | None:
    """`norm` as phase 2 takes it, if not calling it changes nothing: PyTorch's own `forward`, and no hook to run."""
    if type(norm) is not nn.RMSNorm or tuple(norm.normalized_shape) != (like.shape[-1],):
        return None
    if "forward" in norm.__dict__ or nn.RMSNorm.forward is not _RMS_NORM or has_hooks(norm):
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


class State:
    """Work waits until a read needs it. So a sublayer's output is added by the same kernel that prepares the next
    sublayer's input, and a block's first read serves all of its queries from the finished sources (phase 1).

    That work is shared with other sublayers, so a call under `no_grad` must not cut their gradients. Once the stream
    has been used with gradients on, it `records` its own work whatever the mode.

    Its tensors are plain. With `shards`, they are this rank's parts of DTensors.
    """

    def __init__(self, settings: _Settings, shards: Shards | None, ahead: _Block, sources: tuple[Tensor, ...]) -> None:
        self.settings, self.shards, self.ahead, self.sources = settings, shards, ahead, sources
        self.row = _linked(())
        self.unmerged: tuple[Tensor, ...] = ()  # the block's running sum, and an output not yet added to it
        self.turn, self.has_read = _Turn(), False
        self.records = torch.is_grad_enabled()
        # The caller's tensors among the sources, and among the unmerged. A graph cannot check them: if it has used
        # the second kind up, it says so, and the next eager call checks them for the last time.
        self.lent_sources: loans.Loans = ()
        self.lent: loans.Loans = ()
        self.used_up = False

    @staticmethod
    def begin(
        embedding: Tensor, weights: Tensor, block_size: int, eps: float, backend: str | None, shards: Shards | None
    ) -> "State":
        sublayers = weights.shape[0] - 1
        firsts = list(range(0, sublayers, block_size))
        *queries, last = weights.split([*[min(block_size, sublayers - first) for first in firsts], 1])
        # Padded to more sources than the kernels take, even the first blocks would fall to the reference.
        unpadded = torch.compiler.is_compiling() or len(firsts) > MAX_SOURCES
        counts = None if unpadded else torch.arange(1, len(firsts) + 1, device="cpu").unbind()
        ahead = _Block(last, sublayers, len(firsts) + 1, None, None)
        for i in reversed(range(len(firsts))):
            ahead = _Block(queries[i], firsts[i], i + 1, None if counts is None else counts[i], ahead)
        watched = shards is None and loans.can_watch(embedding)
        source = embedding if watched else _copy(embedding)
        padding: tuple[Tensor, ...] = ()
        if counts is not None:  # Inductor would return such views as one tensor, and the next graph be guarded by that
            plane = source.detach().contiguous()
            padding = tuple([plane.detach() for _ in firsts[1:]])
        state = State(_Settings(sublayers, len(firsts), eps, backend, padding), shards, ahead, (source,))
        state.lent_sources = loans.borrow(embedding) if watched else ()
        return state

    def copy(self) -> "State":
        other = State(self.settings, self.shards, self.ahead, self.sources)
        other.row, other.unmerged, other.turn, other.has_read = self.row, self.unmerged, self.turn, self.has_read
        other.records = self.records
        if not torch.compiler.is_compiling():
            other.lent_sources, other.lent, other.used_up = self.lent_sources, self.lent, self.used_up
        return other

    def changes_since(self, before: "State") -> Any:
        """What `apply` takes. Out of a checkpoint in a graph come only tensors and constants."""
        if not torch.compiler.is_compiling():
            return self
        blocks = len(_between(before.ahead, self.ahead))
        rows = _unlinked(self.row) if blocks else ()
        adds = 0 if blocks else len(_between(before.row, self.row))
        sources = self.sources if blocks else ()
        return self.turn is not before.turn, self.has_read, blocks, adds, rows, sources, self.unmerged

    def apply(self, changes: Any) -> None:
        if isinstance(changes, State):
            vars(self).update(vars(changes))
            return
        added, self.has_read, blocks, adds, rows, sources, self.unmerged = changes
        if added:
            self.turn, self.used_up = _Turn(), True
        if blocks:
            self.row, self.sources = _linked(rows), sources
        for _ in range(blocks):
            self._pass_block()
        for _ in range(adds):
            self.row = self.row.rest

    def latest(self) -> Tensor:
        return (self.unmerged or self.sources)[-1]

    def progress(self) -> Progress:
        """It changes whenever the value of `latest` does."""
        return self.turn, self.has_read

    def replace_latest(self, x: Tensor) -> None:
        if self.records and self.latest().requires_grad and not x.requires_grad:  # FSDP has cast it under `no_grad`
            return
        if self.unmerged:
            self.unmerged = (*self.unmerged[:-1], x.to(self.unmerged[-1].dtype))
        else:
            self.sources = (*self.sources[:-1], x.to(self.sources[-1].dtype))

    def _is_paused(self) -> bool:
        return self.records and not torch.is_grad_enabled()

    def _check_loans(self) -> None:
        if not torch.compiler.is_compiling():
            loans.check(self.lent)
            if self.used_up:
                self.lent, self.used_up = (), False

    def _return_loans(self) -> None:
        if torch.compiler.is_compiling():
            self.used_up = True
        else:
            self.lent = ()

    def _summed(self) -> tuple[Tensor, ...]:
        if len(self.unmerged) < 2:
            return self.unmerged
        self._return_loans()
        return (self.unmerged[0] + self.unmerged[1],)

    def _finished_sources(self) -> tuple[Tensor, ...]:
        """The sources, and the sum of the block that has just ended."""
        summed = self._summed()
        if not torch.compiler.is_compiling():
            self.lent_sources += self.lent
            loans.check(self.lent_sources)
        elif len(self.unmerged) == 1:
            summed = (_copy(summed[0]),)
        self._return_loans()
        return *self.sources, *summed

    def _pass_block(self) -> None:
        assert self.ahead.rest is not None
        self.ahead = self.ahead.rest

    def _row(self, call: str) -> _Row:
        """The present sublayer's, after phase 1 if it begins a block."""
        if self.row.tensors:
            return self.row
        block, eps, backend = self.ahead, self.settings.eps, self.settings.backend
        if block.rest is None:
            raise RuntimeError(
                f"{call}() was called for sublayer {block.first + 1}, but num_sublayers is {block.first}. "
                "To recompute layers that use the stream, call them through stream.checkpoint()."
            )
        sources = self._finished_sources()
        if torch.compiler.is_compiling() and block.used is not None:
            outs, lses, sources = attend_padded_block(self._padded(sources), block.used, block.queries, eps, backend)
        else:
            outs, lses, sources = attend_block(sources[-block.sources :], block.queries, eps=eps, backend=backend)
        self.row = _linked(tuple(zip(outs, lses, block.queries.unbind(), strict=True)))
        self.sources, self.unmerged = sources, ()
        self._pass_block()
        return self.row

    def _padded(self, sources: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """As many as the last block will have. The padding is first, and gives way as sources come."""
        if len(sources) == 1:  # the embedding's strides are the caller's
            sources = (_copy(sources[0]),)
        missing = self.settings.blocks - len(sources)
        return (*self.settings.padding[:missing], *sources) if missing > 0 else sources[-missing:]

    def read(self, norm: Callable[[Tensor], Tensor] | None) -> Tensor:
        if norm is not None and not callable(norm):
            raise TypeError(f"norm must be a callable such as torch.nn.RMSNorm, or None, not {type(norm).__name__}")
        if self._is_paused():
            with _recording():
                hidden, normed = self._read(norm)
            hidden = hidden.detach()
        else:
            hidden, normed = self._read(norm)
        hidden = self._whole(hidden)
        return hidden if norm is None or normed else norm(hidden)

    def _read(self, norm: object) -> tuple[Tensor, bool]:
        """The sublayer's input, and whether `norm` has been fused into it."""
        self._check_loans()
        hidden, lse, query = self._row("read").tensors
        eps, backend = self.settings.eps, self.settings.backend
        fused = _fusable(norm, hidden, self.shards)
        if self.unmerged:
            update = self.unmerged[1] if len(self.unmerged) == 2 else None
            hidden, running = merge_running_sum(
                hidden, lse, self.unmerged[0], query, update=update, eps=eps, norm=fused, backend=backend
            )
            self.unmerged = (running,)
            if update is not None:
                self._return_loans()
        elif fused is not None:
            hidden = normalize(hidden, fused, backend=backend)
        self.has_read = True
        return hidden, fused is not None

    def _checked(self, output: Tensor, like: Tensor) -> Tensor:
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
        return output.to(like.dtype)

    def add(self, output: Tensor) -> None:
        if isinstance(output, Tensor) and self._is_paused():
            output = output.detach()
            with _recording():
                return self.add(output)
        self._check_loans()
        local = self._checked(output, self.latest())
        self.row = self._row("add").rest
        running = self._summed()
        if output.dtype != local.dtype and not torch.compiler.is_compiling():  # it is a copy already
            self.unmerged = (*running, local)
        elif loans.can_watch(output):
            self.unmerged, self.lent = (*running, local), self.lent + loans.borrow(local)
        elif running and not torch.compiler.is_compiling():  # which moves less memory than a copy and a later sum
            self.unmerged = (running[0] + local,)
            self._return_loans()
        else:
            self.unmerged = (*running, _copy(local))
        self.turn, self.has_read = _Turn(), False

    def finish(self) -> Tensor:
        sublayers, eps, backend = self.settings.num_sublayers, self.settings.eps, self.settings.backend
        if self.row.tensors or self.ahead.rest is not None:
            added = self.ahead.first - len(_unlinked(self.row))
            raise RuntimeError(f"finish() was called after {added} sublayers, but num_sublayers is {sublayers}")
        self._check_loans()
        return self._whole(depth_attention(self._finished_sources(), self.ahead.queries, eps=eps, backend=backend)[0])

    def _whole(self, x: Tensor) -> Tensor:
        return x if self.shards is None else self.shards.whole(x)
