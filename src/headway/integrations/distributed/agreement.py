"""Check that all ranks make the same call, before any sends a tensor that another would misread.

Shapes and options are on the host. They go through the group's store, since a collective would wait for the GPU.
"""

import contextlib
import itertools
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

_turns: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[str, Iterator[int]]] = weakref.WeakKeyDictionary()


def _text(x: Any) -> str:
    return f"{tuple(x.shape)} {x.dtype}" if isinstance(x, Tensor) else str(x)


def _next_turn(group: dist.ProcessGroup, x: Any) -> tuple[str, int]:
    """A prefix for the group's keys, and the number of this call. `x` is on the device of the group's collectives.

    A store may outlive the workers that torchrun restarts, so on their first call the ranks agree on a new prefix.
    """
    if group not in _turns:
        prefix = [f"headway/{uuid.uuid4()}"]
        dist.broadcast_object_list(prefix, group=group, group_src=0, device=x.device if isinstance(x, Tensor) else None)
        _turns[group] = prefix[0], itertools.count()
    return _turns[group][0], next(_turns[group][1])


@contextlib.contextmanager
def agreeing(call: str, group: dist.ProcessGroup | None, x: Any) -> Iterator[dict[str, Any]]:
    """The block checks this rank's arguments, and notes those that all must share. Tensors count by shape and dtype.

    If it raises an error, so does every other rank. `x` is the call's first argument.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    shared: dict[str, Any] = {}
    if ranks == 1 or dist.get_backend(group) == "fake":  # which has one process play every rank
        yield shared
        return
    group = group or dist.group.WORLD
    assert group is not None
    store, (prefix, turn) = group.get_group_store(), _next_turn(group, x)
    keys = [f"{prefix}/{turn}/{other}" for other in range(ranks)]
    try:
        yield shared
    except Exception as error:
        store.set(keys[rank], f"an error: {error}")
        raise
    lines = [f"a call of {call}", *(f"{name}={_text(x)}" for name, x in shared.items())]
    store.set(keys[rank], "\n".join(lines))
    calls = store.multi_get(keys)
    store.delete_key(f"{prefix}/{turn - 1}/{rank}")  # every rank has reached this turn, and so has read the last
    for other, text in enumerate(calls):
        for ours, theirs in zip(lines, text.decode().splitlines(), strict=False):
            if ours != theirs:
                raise ValueError(
                    f"all ranks must call {call} alike, but rank {rank} has {ours}, and rank {other} has {theirs}"
                )
