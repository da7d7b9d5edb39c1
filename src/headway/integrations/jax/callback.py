"""What XLA calls at run time: the passes behind `headway.functional`, on XLA's own buffers and stream.

Nothing here may call JAX, whose computation is waiting for it.
"""

import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils import dlpack

from headway.dense import untaped

Tensors = dict[str, Tensor]

_PAIRWISE = ("mask", "bias", "tbias")
# XLA calls from several threads at once, which Triton's interpreter cannot bear. GPUs take no lock: one that waited
# for another's turn could hold back a collective that the other needs.
_ONE_AT_A_TIME = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Settings:
    """A call's Python values, as `headway.attention` names them. JAX puts the diagonal at the top left.

    JAX hashes its callbacks, and keeps weak references to them, which a tuple cannot take.
    """

    causal: bool = False
    window: tuple[int, int] | None = None
    scale: float | None = None
    dropout: float = 0.0
    backend: str | None = None

    def __call__(self, context: Any, outputs: Mapping[str, Any], inputs: Mapping[str, Any]) -> None:
        """Run the pass that fills `outputs`. Both mappings hold XLA's buffers, by the names of `functional`."""
        options = {name: x for name, x in vars(self).items() if x != getattr(Settings, name)}
        if self.causal or self.window:
            options["q_offset"] = 0
        run = untaped.backward if "dout" in inputs else untaped.tangents if "tout" in outputs else untaped.forward
        with _turn(context, inputs["q"]):
            for tensors in _calls(_tensors(inputs), _tensors(outputs)):
                run(True, **tensors, **options)  # JAX adds a dtype's minimum like any other number.


def _turn(context: Any, buffer: Any) -> AbstractContextManager[Any]:
    kind, index = buffer.__dlpack_device__()
    if kind == dlpack.DLDeviceType.kDLCPU:
        return _ONE_AT_A_TIME
    return torch.cuda.stream(_stream(context.stream, index))


@functools.cache
def _stream(handle: int, index: int) -> torch.cuda.Stream:
    if not torch.cuda.is_available():
        raise RuntimeError(f"JAX's arrays are on a GPU, but this PyTorch ({torch.__version__}) cannot use CUDA")
    return torch.cuda.ExternalStream(handle, index)


def _tensors(buffers: Mapping[str, Any]) -> Tensors:
    # Given a capsule, PyTorch skips its handshake over streams, which is slow, and idle when both use the same one.
    tensors = {name: dlpack.from_dlpack(buffer.__dlpack__()) for name, buffer in buffers.items()}
    if "dropout_seed" in tensors:  # it travels as two int32, since JAX has no int64 by default
        tensors["dropout_seed"] = tensors["dropout_seed"].view(torch.int64)
    return tensors


def _calls(inputs: Tensors, outputs: Tensors) -> Iterator[Tensors]:
    """The tensors of each call. Every `vmap` has put an axis in front of them all, of size 1 on inputs that it shares.

    These axes join the batch, unless that would change the dropout or copy a mask or bias. Then they are a loop.
    """
    tensors, depth = inputs | outputs, inputs["q"].ndim - 4
    if depth == 0:
        yield tensors
        return
    whole = next(iter(outputs.values())).shape[:depth] + inputs["q"].shape[depth : depth + 1]
    pairwise = {name: inputs[name].shape[: depth + 1] for name in _PAIRWISE if name in inputs}
    shared = [name for name, shape in pairwise.items() if math.prod(shape) == 1 and f"d{name}" not in outputs]
    if "tbias" in pairwise and "tbias" not in shared:  # a tangent has its bias's shape
        shared = [name for name in shared if name != "bias"]
    uneven = whole[-1] > 1 and any(name not in shared and shape != whole for name, shape in pairwise.items())
    if uneven or "dropout_seed" in inputs:
        tensors = {name: x.expand(*whole[:-1], *x.shape[depth:]) for name, x in tensors.items()}
        for at in itertools.product(*map(range, whole[:-1])):
            yield {name: x[at] for name, x in tensors.items()}
    else:
        yield {
            name: (x if name in shared else x.expand(*whole, *x.shape[depth + 1 :])).flatten(0, depth)
            for name, x in tensors.items()
        }
