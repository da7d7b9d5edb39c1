"""Dense calls under vmap: the samples become more sequences, or more heads, of one call.

The table of arguments says which axes each tensor has.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from headway.call.arguments import FIELDS, LEARNED
from headway.dense.higher import POINT
from headway.runtime.vmap import Samples

_OPERANDS = {"bshd": "B L H D", "bhsd": "B H L D", "thd": "L H D"}


def _axes(name: str, layout: str) -> list[str]:
    if name in FIELDS:
        return FIELDS[name].axes.split()
    if name in ("lse", "dlse"):
        return ["H", "L"] if layout == "thd" else ["B", "H", "L"]
    return _OPERANDS[layout].replace("H", "Hkv" if name in ("k", "v") else "H").split()


class _Tensor:
    """A sample's part of one argument or result, and its axis that is to take the samples, if it has one."""

    def __init__(self, name: str, shape: Sequence[int], layout: str, into: str) -> None:
        axes = _axes(name, layout)
        self.shape = tuple(shape) if "..." in axes else (1,) * (len(axes) - len(shape)) + tuple(shape)
        self.axis = next((i for i, axis in enumerate(axes) if axis.rstrip("?").removesuffix("kv") == into), None)
        self.axis_name = None if self.axis is None else axes[self.axis].rstrip("?")
        self.broadcasts = self.axis is None or (axes[self.axis].endswith("?") and self.shape[self.axis] == 1)
        self.quadratic = "Lq?" in axes and self.shape[-1] != 1 and self.shape[-2] != 1


def _fold_into(
    into: str, samples: Samples, names: Sequence[str], results: Sequence[str | None], layout: str
) -> list[Tensor] | None:
    """None if that would mix the samples, or copy a bias or a mask to more than its own size."""
    given = {i: x for i, x in enumerate(samples.flat) if isinstance(x, Tensor)}
    shapes = {names[i]: x.shape[samples.mapped[i] :] for i, x in given.items()}
    sizes: Mapping[str | None, int] = {
        axis: size for name in "qk" for axis, size in zip(_axes(name, layout), shapes[name], strict=True)
    }
    varying = {names[i] for i in given if samples.mapped[i]} | set(results)
    flat = list(samples.flat)
    for i, x in given.items():
        name, own = names[i], _Tensor(names[i], shapes[names[i]], layout, into)
        if own.broadcasts and name not in varying:
            continue
        if own.axis is None:
            return None
        size = sizes[own.axis_name]
        if name in results and own.shape[own.axis] != size:  # its gradient would need a larger temporary
            return None
        if own.quadratic and size != 1 and (own.broadcasts or name not in varying or 0 in x.stride()):
            return None
        whole = (*own.shape[: own.axis], size, *own.shape[own.axis + 1 :])
        x = samples.stacked(i).view(samples.count, *own.shape).expand(-1, *whole)
        flat[i] = x.movedim(0, own.axis).flatten(own.axis, own.axis + 1)

    def unfold(name: str | None, x: Tensor) -> Tensor:
        if name is None:
            return x.expand(samples.count, *x.shape)
        own = _Tensor(name, x.shape, layout, into)
        assert own.axis is not None
        x = x.unflatten(own.axis, (samples.count, sizes[own.axis_name])).movedim(own.axis, 0).contiguous()
        return x.view(samples.count, *shapes.get(name, x.shape[1:]))

    return [*map(unfold, results, samples.call(flat))]


def _fold(samples: Samples, leading: Sequence[str | list[str]], results: Sequence[str | None]) -> list[Tensor] | None:
    """`leading` names the arguments before `FIELDS`. A result is named for what it is shaped like, if it is wanted."""
    names, settings = (
        samples.spread([*leading, *FIELDS]),
        dict(zip(FIELDS, samples.arguments[len(leading) :], strict=True)),
    )
    if settings["dropout"]:  # its mask is a function of one seed, and of each weight's sequence and head
        return None
    layout = settings["layout"]
    by_sequence = None if layout == "thd" else _fold_into("B", samples, names, results, layout)
    return by_sequence or _fold_into("H", samples, names, results, layout)


def _wanted(names: Sequence[str], wanted: Sequence[bool]) -> list[str | None]:
    return [name if want else None for name, want in zip(names, wanted, strict=True)]


def forward(samples: Samples) -> list[Tensor] | None:
    return _fold(samples, ("q", "k", "v"), ("out", "lse"))


def tangents(samples: Samples) -> list[Tensor] | None:
    return _fold(samples, ("q", "k", "v") * 2, ("out", "lse") * 2)


def backward(samples: Samples) -> list[Tensor] | None:
    leading = ("dout", "q", "k", "v", "out", "lse", "dlse", "wanted")
    return _fold(samples, leading, ("q", "k", "v", *_wanted(LEARNED, samples.arguments[len(leading) - 1])))


def derivative(samples: Samples) -> list[Tensor] | None:
    _, directions, wanted, *_ = samples.arguments
    return _fold(samples, ([*POINT], [*POINT] * (len(directions) // len(POINT)), "wanted"), _wanted(POINT, wanted))
