"""Run the dense operators on each rank's shard of DTensors.

PyTorch's `register_sharding` only chooses placements. These rules must also give each shard its own dropout seed, share
a KV head among ranks, and take plain tensors such as a `Mask`'s, so they handle the whole call.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.nn.functional import pad

from headway.call.arguments import FIELDS, LEARNED, Extras
from headway.integrations.distributed.seeds import seed_for
from headway.runtime.private_torch import schema_arguments

BATCH, HEADS = "batch", "heads"
Axes = tuple[int | None, int | None]


def _axes(spelling: str) -> Axes:
    """From a row of the table of arguments. Axes count from the end, unless the last ones are unknown."""
    names = spelling.replace("?", "").replace("Hkv", "H").split()
    origin = 0 if "..." in names else len(names)
    batch, heads = (names.index(name) - origin if name in names else None for name in ("B", "H"))
    return batch, heads


# Each argument's axes for the batch and the heads. Negative ones may be missing, and any may be broadcast.
_OPERAND_AXES: dict[str, Axes] = {"bshd": (0, 2), "bhsd": (0, 1), "thd": (None, 1)}
_OPERANDS = ("q", "k", "v", "out", "dout")
_AXES = {name: _axes(FIELDS[name].axes) for name in Extras._fields} | dict.fromkeys(("lse", "dlse"), _axes("B? H Lq"))
_BY_KV_HEAD = ("k", "v", *(name for name in Extras._fields if "Hkv" in FIELDS[name].axes))


class _Cut(NamedTuple):
    """This rank's part of an axis that is `whole` long. If it is `shared`, other ranks have the same part."""

    whole: int
    start: int
    size: int
    shared: bool = False


def _cut(whole: int, mesh: DeviceMesh, dims: Sequence[int]) -> _Cut:
    """As `Shard` cuts an axis along each of these mesh dimensions in turn."""
    start, size = 0, whole
    for dim in dims:
        step = -(-size // mesh.size(dim))
        first = min(step * mesh.get_local_rank(dim), size)
        start, size = start + first, min(step, size - first)
    return _Cut(whole, start, size)


def _part(x: Any, placements: list[Placement]) -> Any:
    if list(x.placements) != placements:
        x = x.detach().redistribute(placements=placements)  # torch 2.11 cannot detach the result itself
    return x.to_local()


class _Division:
    """How one call is divided: each mesh dimension has a role, to cut the batch, the heads, or (None) nothing."""

    def __init__(self, q: DTensor, k: DTensor, v: DTensor, layout: str) -> None:
        self.mesh, self.layout = q.device_mesh, layout
        batch_axis, head_axis = _OPERAND_AXES[layout]
        assert head_axis is not None
        batch, heads, kv_heads = 1 if batch_axis is None else q.shape[0], q.shape[head_axis], k.shape[head_axis]
        self.roles: list[str | None] = []
        for dim, placements in enumerate(zip(q.placements, k.placements, v.placements, strict=True)):
            leading = next((p for p in placements if not p.is_replicate()), None)
            ways = self._ways(HEADS) * self.mesh.size(dim)
            if batch_axis is not None and leading == Shard(batch_axis) and batch > 1:
                self.roles.append(BATCH)
            elif leading is not None and heads % ways == 0 and (kv_heads % ways == 0 or ways % kv_heads == 0):
                self.roles.append(HEADS)  # whatever was cut: an all-to-all is cheaper than gathering it
            else:
                self.roles.append(None)
        self.batch, self.heads = _cut(batch, self.mesh, self._dims(BATCH)), _cut(heads, self.mesh, self._dims(HEADS))
        ways = self._ways(HEADS)
        self.kv_heads = _Cut(
            kv_heads, self.heads.start * kv_heads // max(heads, 1), -(-kv_heads // ways), ways > kv_heads
        )

    def _dims(self, role: str) -> list[int]:
        return [dim for dim, given in enumerate(self.roles) if given == role]

    def _ways(self, role: str) -> int:
        return math.prod(self.mesh.size(dim) for dim in self._dims(role))

    def _cuts(self, name: str, shape: Sequence[int]) -> dict[str, tuple[int, _Cut]]:
        """By role, the axis of this argument that is cut, and how."""
        if name not in _OPERANDS and name not in _AXES:
            raise NotImplementedError(f"{name} cannot be given with DTensors")
        axes = _OPERAND_AXES[self.layout] if name in _OPERANDS else _AXES[name]
        cuts = self.batch, self.kv_heads if name in _BY_KV_HEAD else self.heads
        return {
            role: (axis % len(shape), cut)
            for role, axis, cut in zip((BATCH, HEADS), axes, cuts, strict=True)
            if role in self.roles and axis is not None and -axis <= len(shape) and shape[axis] == cut.whole
        }

    def _placements(self, cuts: Mapping[str, tuple[int, _Cut]], otherwise: Placement) -> list[Placement]:
        by_role: dict[str | None, Placement] = {role: Shard(axis) for role, (axis, c) in cuts.items() if not c.shared}
        return [Replicate() if role is None else by_role.get(role, otherwise) for role in self.roles]

    def local(self, name: str, x: Tensor) -> Tensor:
        """What this rank needs of `x`. A plain tensor is the whole, and the same on every rank."""
        cuts = self._cuts(name, x.shape)
        if isinstance(x, DTensor):
            if x.device_mesh != self.mesh:
                raise ValueError(f"{name} must be on q's mesh, {self.mesh}, got {x.device_mesh}")
            x = _part(x, self._placements(cuts, Replicate()))
            cuts = {role: (axis, cut) for role, (axis, cut) in cuts.items() if cut.shared}
        for axis, cut in cuts.values():
            x = x.narrow(axis, cut.start, cut.size)
        return self._own_seed(x) if name == "dropout_seed" else x

    def _own_seed(self, seed: Tensor) -> Tensor:
        """Ranks that repeat each other's work must drop the same weights, however their generators were seeded."""
        repeats = [role is None and self.mesh.size(dim) > 1 for dim, role in enumerate(self.roles)]
        if any(repeats):
            placements = [Partial("max") if repeated else Replicate() for repeated in repeats]
            seed = DTensor.from_local(seed, self.mesh, placements).full_tensor()
        part = 0
        for dim, role in enumerate(self.roles):
            if role is not None:
                part = part * self.mesh.size(dim) + self.mesh.get_local_rank(dim)
        return seed_for(seed, part)

    def whole(self, name: str, x: Tensor, shape: Sequence[int]) -> DTensor:
        """The DTensor of which `x` is this rank's part. Ranks that read the same values share their gradient."""
        cuts = self._cuts(name, shape)
        for axis, cut in cuts.values():
            if cut.shared:
                x = pad(x, (0, 0) * (x.ndim - 1 - axis) + (cut.start, cut.whole - cut.start - cut.size))
        stride = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return DTensor.from_local(
            x, self.mesh, self._placements(cuts, Partial()), shape=torch.Size(shape), stride=stride
        )


def _run(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], _Division, Any]:
    """The arguments by name, their division, and this rank's results."""
    given = dict(zip((argument.name for argument in schema_arguments(op)), args, strict=False)) | dict(kwargs)
    for name in ("q", "k", "v"):
        if not isinstance(given[name], DTensor):
            raise TypeError(f"{name} must be a DTensor, since another argument is one")
        if given[name].device_mesh != given["q"].device_mesh:
            raise ValueError(f"{name} must be on q's mesh, {given['q'].device_mesh}, got {given[name].device_mesh}")
    division = _Division(given["q"], given["k"], given["v"], given["layout"])
    local = [division.local(name, x) if isinstance(x, Tensor) else x for name, x in given.items()]
    return given, division, op(*local)


def _forward(cls: type, op: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Tensor, ...]:
    given, division, (out, lse) = _run(op, args, kwargs)
    *rows, _ = given["q"].shape
    by_head = rows if given["layout"] == "bhsd" else (*rows[:-2], rows[-1], rows[-2])
    return division.whole("out", out, (*rows, out.shape[-1])), division.whole("lse", lse, by_head)


def _backward(cls: type, op: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Tensor, ...]:
    given, division, gradients = _run(op, args, kwargs)
    results = []
    for name, x, wanted in zip(("q", "k", "v", *LEARNED), gradients, (1, 1, 1, *given["wanted"]), strict=True):
        if wanted:
            whole = division.whole(name, x, given[name].shape)
            x = whole if isinstance(given[name], DTensor) else whole.full_tensor()
        results.append(x)
    return tuple(results)


def _refuse(message: str, *_: Any) -> None:
    raise NotImplementedError(f"{message}: give attention each rank's to_local()")


@functools.cache
def register() -> None:
    """Let `headway.attention` and `headway.attention_varlen` take DTensors. Calling it again does nothing."""
    torch.library.register_torch_dispatch("headway::attention_forward", DTensor, _forward)
    torch.library.register_torch_dispatch("headway::attention_backward", DTensor, _backward)
    for name, message in (
        ("custom_attention", "score_mod and return_max_score cannot be given with DTensors"),
        ("attention_derivative", "attention has no second derivative with DTensors"),
    ):
        torch.library.register_torch_dispatch(f"headway::{name}", DTensor, functools.partial(_refuse, message))
