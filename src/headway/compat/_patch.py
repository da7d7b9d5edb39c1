"""Put another attention in the place of PyTorch's `scaled_dot_product_attention`, for the length of a block."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.nn.functional import linear

from headway.runtime import private_torch

Attention = Callable[..., Tensor]

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_MULTI_HEAD = private_torch.native_multi_head_attention

_lock = threading.Lock()
_open_patches = 0
_undo = contextlib.ExitStack()


class _Thread(threading.local):
    aside = False  # while it repeats a forward that first ran outside any block


_thread = _Thread()


@functools.lru_cache(1024)
def _warn_once(reason: str) -> None:
    warnings.warn(f"headway's patch() leaves a call to PyTorch's own attention: {reason}", stacklevel=2)


def _asks_for_math(tensors: tuple[Any, ...]) -> bool:
    """That is how a model gets any derivative of PyTorch's attention, forward-mode ones too."""
    cuda = torch.backends.cuda
    if cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled():
        return False
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tensors)


def _serve(attention: Attention, *args: Any, **options: Any) -> Any:
    """headway refuses before it launches anything. If PyTorch refuses too, the caller gets the error that it knows."""
    if _thread.aside:
        return _SDPA.decompose(*args, **options)
    if private_torch.transforms_active():
        reason = "it is under a torch.func transform"
    elif _asks_for_math(args):
        reason = "sdpa_kernel allows only the math back end"
    else:
        try:
            return attention(*args, **options)
        except (TypeError, ValueError, NotImplementedError) as refusal:
            reason = str(refusal)
    out = _SDPA.decompose(*args, **options)
    _warn_once(reason)
    return out


def _multi_head(keyset: Any, *args: Any) -> Any:
    """The fused inference paths of `MultiheadAttention` and `TransformerEncoderLayer` call this, and never SDPA."""
    given = [*args, *(argument.default_value for argument in private_torch.schema_arguments(_MULTI_HEAD)[len(args) :])]
    *inputs, _, heads, weight, bias, out_weight, out_bias, mask, need_weights, _, mask_type = given
    if need_weights or inputs[0].is_nested or _thread.aside:
        results = _MULTI_HEAD.redispatch(keyset.remove(private_torch.BACKEND_SELECT), *args)
        if inputs[0].is_nested:
            _warn_once("it has nested tensors, which TransformerEncoder makes unless enable_nested_tensor=False")
        return results
    if inputs[0] is inputs[1] is inputs[2]:
        projected = linear(inputs[0], weight, bias).chunk(3, -1)
    else:
        projected = tuple(map(linear, inputs, weight.chunk(3), bias.chunk(3)))
    if mask is not None:
        mask = ~mask if mask.dtype == torch.bool else mask
        mask = mask[:, None, None] if mask_type == 1 else mask  # which pads each sequence's keys
    out = _SDPA(*(x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected), mask)
    return linear(out.transpose(1, 2).flatten(2), out_weight, out_bias), None


def _replace(owner: Any, name: str, value: Any) -> None:
    _undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, value)


def _follow_checkpoints(attention: Attention) -> None:
    """A forward is repeated with the attention that it first ran with, whose dropout and saved tensors are its own."""
    reentrant, frame = torch.utils.checkpoint.CheckpointFunction, private_torch.CheckpointFrame
    forward, backward, begin = reentrant.forward, reentrant.backward, frame.__init__

    def as_now(run: Any) -> Any:
        return run if _thread.aside else patched(attention)(run)

    def patched_forward(ctx: Any, run: Any, *args: Any) -> Any:
        ctx.patched = not _thread.aside
        return forward(ctx, as_now(run), *args)

    def patched_backward(ctx: Any, *gradients: Any) -> Any:
        before, _thread.aside = _thread.aside, not getattr(ctx, "patched", False)
        try:
            return backward(ctx, *gradients)
        finally:
            _thread.aside = before

    def patched_begin(self: Any, recompute_fn: Any, *args: Any, **kwargs: Any) -> None:
        begin(self, as_now(recompute_fn), *args, **kwargs)

    _replace(reentrant, "forward", staticmethod(patched_forward))
    _replace(reentrant, "backward", staticmethod(patched_backward))
    _replace(frame, "__init__", patched_begin)


def _install(attention: Attention) -> None:
    """Take the operator's place in the dispatcher, which every name for it reaches, and which costs other ops nothing.

    Autograd's keys serve ordinary calls, and the devices' own serve inference mode.
    """
    for operator in (_SDPA, _MULTI_HEAD):
        private_torch.forget_dispatch(operator)
        _undo.callback(private_torch.forget_dispatch, operator)
    library = torch.library.Library("aten", "IMPL")
    _undo.callback(private_torch.destroy_library, library)
    for dispatch_key in ("AutogradCUDA", "CUDA", "AutogradCPU", "CPU"):
        library.impl("scaled_dot_product_attention", functools.partial(_serve, attention), dispatch_key)
    # Every call passes this key, and the devices' own kernels stay within reach below it.
    library.impl(_MULTI_HEAD, _multi_head, "BackendSelect", with_keyset=True)
    _follow_checkpoints(attention)

    # Compiled graphs are cached on disk by their source, which reads the same with and without the patch.
    _undo.callback(setattr, torch.compiler.config, "cache_key_tag", torch.compiler.config.cache_key_tag)
    torch.compiler.config.cache_key_tag += "+headway"


@contextlib.contextmanager
def patched(attention: Attention) -> Iterator[None]:
    """Blocks may nest, and overlap on several threads."""
    global _open_patches
    try:
        with _lock:
            _open_patches += 1
            if _open_patches == 1:
                _install(attention)
        yield
    finally:
        with _lock:
            _open_patches -= 1
            if _open_patches == 0:
                _undo.close()
