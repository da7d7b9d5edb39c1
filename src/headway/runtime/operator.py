"""What every operator owes PyTorch: a schema, fake results, a count of FLOPs, and each derivative or its refusal.

Whatever traces or intercepts a call gets the registered operator. A plain eager call goes around the dispatcher, which
would double its host time.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from headway.runtime.nesting import Nesting, flatten
from headway.runtime.private_torch import (
    below_autograd,
    disable_dynamo,
    dispatch_modes,
    dual_level,
    graph_began_in_dual_level,
    in_dual_level,
    is_batched,
    jit_tracing,
    one_level_function,
    outer_transforms_recording,
    saved_tensor_hooks,
    schema_arguments,
    transforms_active,
    tree_leaves,
)

_library = torch.library.Library("headway", "FRAGMENT")
_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None), bool, int, float, str))
# One for each argument or result. None stands for zeros.
Tangents = Sequence[Tensor | None]


def intercepted(*arguments: Any) -> bool:
    """Whether something traces, transforms or overrides operators on these arguments, the first of them a tensor."""
    if torch.compiler.is_compiling() or dispatch_modes() or jit_tracing() or transforms_active():
        return True
    for x in arguments:
        if type(x) not in _PLAIN:
            return True
    return getattr(arguments[0], "is_meta", True)


class Operator:
    """A call of it is a call of `run`, or of the `registered` operator if it is `intercepted`.

    The registered one's gradient is `save(ctx, arguments, results)` and `backward(ctx, *gradients)`. That gives a
    gradient for each argument, or a list for a list. It may give None for a list, and leave out the last ones.
    `ctx.needs` tells in the same form which need one. A saved tensor's views do not, once its transform has ended.

    `forward_mode(arguments, tangents)` gives the results and their tangents, from operators that have gradients.
    Without it a tangent is an error.
    """

    save: Callable[..., None] | None = None
    backward: Callable[..., Any] | None = None
    forward_mode: Callable[[Sequence[Any], Tangents], tuple[Sequence[Tensor], Tangents]] | None = None

    def __init__(self, registered: Any, run: Callable[..., Any], title: str) -> None:
        self.registered, self.run, self.title = registered, run, title
        self._defaults = [argument.default_value for argument in schema_arguments(registered)]

    def with_defaults(self, arguments: Sequence[Any]) -> list[Any]:
        """The dispatcher leaves out the last arguments if they have their defaults."""
        return [*arguments, *self._defaults[len(arguments) :]]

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


class _Found(NamedTuple):
    """What `forward_mode` gave."""

    results: Sequence[Tensor]
    tangents: Sequence[Tensor]


def _autograd_kernel(operator: Operator) -> Callable[..., Any]:
    """That of `torch.library.register_autograd` fails under `torch.func.grad`, and lets a tangent pass by."""
    overload = operator.registered

    def forward(ctx: Any, source: Any, nesting: Nesting, *flat: Any) -> Any:
        """The results are `_Found` already, or else their `source` is the dispatcher's set of keys."""
        arguments, ctx.needs, ctx.nesting = nesting.rebuild(flat), nesting.rebuild(ctx.needs_input_grad[2:]), nesting
        if type(source) is _Found:
            results, ctx.tangents = source
        else:
            with outer_transforms_recording() if transforms_active() else contextlib.nullcontext():
                results = below_autograd(overload, source, arguments)
        if operator.save is not None:
            operator.save(ctx, arguments, results)
        return tuple(results) if isinstance(results, list) else results

    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if operator.backward is None:
            raise NotImplementedError(f"{operator.title} has no backward in a graph that was traced without one")
        flat: list[Tensor | None] = [None, None]
        for length, x in itertools.zip_longest(ctx.nesting.lengths, operator.backward(ctx, *gradients)):
            flat += [x] if length is None else x or [None] * length
        return tuple(flat)

    def jvp(ctx: Any, *_: Tensor | None) -> Tangents:
        tangents, ctx.tangents = tuple(ctx.tangents), None
        return tangents

    name = f"headway_{overload.__name__.partition('.')[0]}"
    apply = one_level_function(name, forward=forward, backward=backward, jvp=jvp)

    def kernel(keyset: Any, *arguments: Any) -> Any:
        flat, nesting = flatten(operator.with_defaults(arguments))
        found = _forward_mode(operator, flat, nesting) if in_dual_level() else None
        if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in flat):
            # It saves the arguments with their tangents, which a backward within the dual level must see.
            return apply(found or keyset, nesting, *flat)
        if found is None:
            return below_autograd(overload, keyset, arguments)
        return tuple(forward_ad.make_dual(x, tx, level=0) for x, tx in zip(*found, strict=True))

    return kernel


def _forward_mode(operator: Operator, flat: Sequence[Any], nesting: Nesting) -> _Found | None:
    """None if no argument has a tangent."""
    refuse_unseen_tangents(operator.title)  # a traced or exported graph has no check before its call
    pairs = [forward_ad.unpack_dual(x, level=0) if isinstance(x, Tensor) else (x, None) for x in flat]
    if all(tx is None for _, tx in pairs):
        return None
    if operator.forward_mode is None:
        raise NotImplementedError(f"{operator.title} has no forward-mode derivative")
    primals, tangents = zip(*pairs, strict=True)
    results, found = operator.forward_mode(nesting.rebuild(primals), nesting.rebuild(tangents))
    return _Found(results, [torch.zeros_like(x) if tx is None else tx for x, tx in zip(results, found, strict=True)])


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
    schema's arguments. `save` and `backward` are the gradient, as `Operator` describes them.
    The compiler keeps an operator that is not `capturable` out of its CUDA graphs.
    """
    packet = _define(schema, capturable)
    operator = Operator(packet.default, run, title)
    operator.save, operator.backward = save, backward
    _library.impl(packet.default, disable_dynamo(run), "CompositeExplicitAutograd")
    _library.impl(packet.default, _autograd_kernel(operator), "Autograd", with_keyset=True)
    torch.library.register_fake(packet.default, fake, lib=_library)
    if flops is not None:
        register_flop_formula(packet, get_raw=True)(lambda *arguments, out_val=None: flops(*arguments))
    return operator


def define_composite(schema: str, run: Callable[..., Any], *, title: str) -> Callable[..., Any]:
    """An operator that only Dynamo sees. The stage after it, like an eager call, runs `run` under autograd itself."""
    registered = _define(schema).default
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        _library.impl(registered, run, key)

    def call(*arguments: Any) -> Any:
        refuse_tangents(title, *arguments)
        return (registered if torch.compiler.is_compiling() else run)(*arguments)

    return call


def _has_tangent(*arguments: Any) -> bool:
    """The compiler does not see the tangents of a graph's inputs, so while it traces, an open dual level is enough."""
    if torch.compiler.is_compiling():
        return True
    # vmap's wrapper cannot be asked. The operator asks what is within it.
    tensors = (x for x in tree_leaves(arguments) if isinstance(x, Tensor) and not is_batched(x))
    return any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def refuse_tangents(title: str, *arguments: Any) -> None:
    """A forward-mode derivative would pass the call by, and come out as zero."""
    if dual_level() >= 0 and _has_tangent(*arguments):
        raise NotImplementedError(f"{title} has no forward-mode derivative")


def _tangents_unseen(*tensors: Tensor) -> bool:
    """Where its caller raises, Dynamo runs that eagerly but still compiles this, if it is given a tensor."""
    return torch.compiler.is_compiling() and graph_began_in_dual_level()


def refuse_unseen_tangents(title: str, *tensors: Tensor) -> None:
    """The compiler sees the tangents that are made within a graph, and drops those of its inputs."""
    if dual_level() >= 0 and _tangents_unseen(*tensors):
        raise NotImplementedError(
            f"{title} has no forward-mode derivative in compiled code that is called within jvp or a dual level: "
            "compile the function that calls jvp, or that opens the level"
        )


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
