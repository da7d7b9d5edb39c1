"""What every operator owes PyTorch: a schema, fake results, a count of FLOPs, and each derivative or its refusal.

Whatever traces or intercepts a call gets the registered operator. A plain eager call goes around the dispatcher, which
would double its host time.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from headway.runtime.private_torch import (
    autograd_kernel,
    disable_dynamo,
    dispatch_modes,
    dual_level,
    jit_tracing,
    saved_tensor_hooks,
    transforms_active,
    tree_leaves,
)

_library = torch.library.Library("headway", "FRAGMENT")
_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None), bool, int, float, str))


def intercepted(*arguments: Any) -> bool:
    """Whether something traces, transforms or overrides operators on these arguments, the first of them a tensor."""
    if torch.compiler.is_compiling() or dispatch_modes() or jit_tracing() or transforms_active():
        return True
    for x in arguments:
        if type(x) not in _PLAIN:
            return True
    return getattr(arguments[0], "is_meta", True)


class Operator:
    """A call of it is a call of `run`, or of the `registered` operator if it is `intercepted`."""

    def __init__(self, registered: Any, run: Callable[..., Any]) -> None:
        self.registered, self.run = registered, run

    def __call__(self, *arguments: Any) -> Any:
        flat: list[Any] = []
        for x in arguments:
            if type(x) is list:
                flat += x
            else:
                flat.append(x)
        return (self.registered if intercepted(*flat) else self.run)(*arguments)


def _define(schema: str, capturable: bool = True) -> Any:
    tags = [torch.Tag.pt2_compliant_tag, *[torch.Tag.cudagraph_unsafe] * (not capturable)]
    return getattr(torch.ops.headway, _library.define(schema, tags=tags))


def define_operator(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    title: str,
    flops: Callable[..., int] | None = None,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    capturable: bool = True,
) -> Operator:
    """Register `headway::<schema>`, which errors call by its `title`.

    `fake` makes the results, which is all that tracing needs, and `run` also fills them. They and `flops` take the
    schema's arguments. `save` and `backward` are the gradient, as `torch.library.register_autograd` takes it.
    The compiler keeps an operator that is not `capturable` out of its CUDA graphs.
    """

    def no_backward(*_: Any) -> None:
        raise NotImplementedError(f"{title} has no backward in a graph that was traced without one")

    packet = _define(schema, capturable)
    differentiate = autograd_kernel(packet.default, save, backward or no_backward)

    def autograd(keyset: Any, *arguments: Any) -> Any:
        """A traced or exported graph calls the operator with no check before it."""
        refuse_tangents(title, *arguments)
        return differentiate(keyset, *arguments)

    _library.impl(packet.default, disable_dynamo(run), "CompositeExplicitAutograd")
    _library.impl(packet.default, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(packet.default, fake, lib=_library)
    if flops is not None:
        register_flop_formula(packet, get_raw=True)(lambda *arguments, out_val=None: flops(*arguments))
    return Operator(packet.default, run)


def define_composite(schema: str, run: Callable[..., Any], *, title: str) -> Callable[..., Any]:
    """An operator that only Dynamo sees. The stage after it, like an eager call, runs `run` under autograd itself."""
    registered = _define(schema).default
    _library.impl(registered, run, "CompositeImplicitAutograd")

    def call(*arguments: Any) -> Any:
        refuse_transforms(title, *arguments)
        return (registered if torch.compiler.is_compiling() else run)(*arguments)

    return call


def _has_tangent(*arguments: Any) -> bool:
    """The compiler does not see the tangents of a graph's inputs, so while it traces, an open dual level is enough."""
    if torch.compiler.is_compiling():
        return True
    return any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in tree_leaves(arguments))


def refuse_tangents(title: str, *arguments: Any) -> None:
    """A forward-mode derivative would pass the call by, and come out as zero."""
    if dual_level() >= 0 and _has_tangent(*arguments):
        raise NotImplementedError(f"{title} has no forward-mode derivative")


def refuse_transforms(title: str, *arguments: Any) -> None:
    """For a call that has a gradient, but no rule for `vmap` or `jvp`."""
    if not torch.compiler.is_compiling() and transforms_active():
        raise NotImplementedError(f"{title} does not support torch.func transforms")
    refuse_tangents(title, *arguments)


def refuse_gradients(title: str, tensors: Iterable[tuple[str, Tensor]], advice: str = "") -> None:
    """For a call that has no derivative in either mode. Each tensor comes with its argument's name."""
    backward, forward = torch.is_grad_enabled(), dual_level() >= 0
    for name, x in tensors:
        if (backward and x.requires_grad) or (forward and _has_tangent(x)):
            raise ValueError(
                f"{name} requires a gradient, but {title} is for inference: detach it, or use torch.no_grad(){advice}"
            )


def _kinds(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if x is None else (tuple(x.shape), x.dtype, x.device) for x in tensors]


def save(ctx: Any, *tensors: Tensor | None) -> None:
    """`ctx.save_for_backward`, for `saved` to read."""
    ctx.save_for_backward(*tensors)
    ctx.kinds = _kinds(tensors) if saved_tensor_hooks(False) else None


def saved(ctx: Any) -> Any:
    """`ctx.saved_tensors`. Autograd does not check what an unpack hook returns, and a kernel would misread it."""
    tensors = ctx.saved_tensors
    if ctx.kinds is not None:
        for packed, unpacked in zip(ctx.kinds, _kinds(tensors), strict=True):
            if packed != unpacked:
                raise RuntimeError(f"an unpack hook must return a tensor like the one packed, {packed}, not {unpacked}")
    return tensors
