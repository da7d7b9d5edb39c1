"""`append_kv`: write new tokens' keys and values to a paged cache, in place."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.call.arguments import INTS, check_layout
from headway.call.checks import broadcasts, check_kind, check_meta, check_types, check_unexpanded
from headway.call.problem import DTYPES, FP8, MAX_DIM, as_bshd
from headway.decode.paged.kernels.append import append_heads
from headway.decode.paged.operands import Format, format_of, table_of, values_of
from headway.decode.paged.plan import MOST
from headway.decode.paged.problem import check_caches
from headway.runtime.backends import choose
from headway.runtime.card import Card, card_refusal
from headway.runtime.launch import Chain, Launch
from headway.runtime.operator import define_operator, refuse_gradients
from headway.runtime.private_torch import assert_on_device
from headway.runtime.sizes import cdiv, width_of
from headway.runtime.tensors import Meta, is_lazy, located

_TITLE = "append_kv"
_NAMES = ("k_cache", "v_cache", "k", "v", "slots", "k_descale", "v_descale")


class Formats(NamedTuple):
    cache: Format
    new: Format


def check(tensors: dict[str, Meta], layout: str) -> None:
    """Sizes may be symbolic."""
    k_cache, v_cache, slots = tensors["k_cache"], tensors["v_cache"], tensors["slots"]
    device, is_fp8 = k_cache.device, k_cache.dtype in FP8
    check_caches(k_cache, v_cache, layout, DTYPES + FP8, device)
    check_meta("slots", slots, ("T",), INTS, device)
    kv_heads = as_bshd(k_cache.shape, layout)[2]
    for name, cache in (("k", k_cache), ("v", v_cache)):
        check_unexpanded(f"{name}_cache", cache.shape, cache.strides)
        shape, dtypes = (slots.shape[0], kv_heads, cache.shape[3]), DTYPES[:3] if is_fp8 else (cache.dtype,)
        check_meta(name, tensors[name], shape, dtypes, device, f"slots and {name}_cache")
        if (descale := tensors.get(f"{name}_descale")) is None:
            continue
        if not is_fp8:
            raise ValueError(f"{name}_descale is for fp8 caches, and {name}_cache has dtype {cache.dtype}")
        check_kind(f"{name}_descale", descale, (torch.float32,), device)
        if len(descale.shape) > 2 or not all(map(broadcasts, descale.shape[::-1], (kv_heads, 1))):
            raise ValueError(f"{name}_descale must broadcast to [Hkv] = ({kv_heads},), got {tuple(descale.shape)}")


def _refusal(tensors: dict[str, Meta], card: Card | None, _: str) -> str | None:
    k_cache, v_cache = tensors["k_cache"], tensors["v_cache"]
    if max(k_cache.shape[3], v_cache.shape[3]) > MAX_DIM or max(*k_cache.shape, *tensors["slots"].shape) > MOST:
        return f"it takes heads of at most {MAX_DIM}, and 2 ** 30 pages, rows in a page, and tokens"
    return card_refusal(card, k_cache.device, [x.dtype for x in tensors.values()])


def launch_for(tensors: dict[str, Meta], layout: str) -> Launch:
    pages, page_size, kv_heads, _ = as_bshd(tensors["k_cache"].shape, layout)
    operands, formats = [], []
    for name in "kv":
        cache, new, descale = (tensors.get(name + suffix) for suffix in ("_cache", "", "_descale"))
        assert cache is not None and new is not None
        values = values_of(f"{name}_cache", cache, layout), values_of(name, new, "thd")
        operands.append((*values, table_of(f"{name}_descale", descale)))
        formats.append(Formats(format_of(cache, descale is not None), format_of(new)))
    # A thread moves 8 values, which is one vector of a 16-bit dtype.
    heads = 1024 // width_of(max(each.cache.dim for each in formats))
    slots, grid = (
        table_of("slots", tensors["slots"], by_sequence=True),
        (*tensors["slots"].shape, cdiv(kv_heads, heads)),
    )
    args = (*operands, slots, kv_heads, pages, page_size, *formats, heads)
    # Without `debug`, Triton leaves the assertion out.
    return Launch(append_heads, tensors["k"].device, grid, args, debug=True, sanitize_overflow=False)


@functools.lru_cache(4096)
def _prepare(layout: str, backend: str | None, names: tuple[str, ...], *metas: Any) -> tuple[int, Chain | None]:
    """The cache's number of slots, and the launch. With none, the reference serves the call."""
    tensors = {name: Meta(*x) for name, x in zip(names, metas, strict=True)}
    check(tensors, layout)
    chosen = choose(_TITLE, backend, ["triton"], tensors["k"].device, functools.partial(_refusal, tensors))
    pages, page_size = as_bshd(tensors["k_cache"].shape, layout)[:2]
    return pages * page_size, chosen and Chain([launch_for(tensors, layout)], names)


def _reference(tensors: dict[str, Tensor], layout: str) -> None:
    kept = tensors["slots"] >= 0
    slots = tensors["slots"][kept].long()
    for name in "kv":
        cache, x = tensors[f"{name}_cache"], tensors[name][kept]
        cache = cache if layout == "bshd" else cache.transpose(1, 2)
        if cache.dtype in FP8:
            x, largest = x.float(), torch.finfo(cache.dtype).max
            if (descale := tensors.get(f"{name}_descale")) is not None:
                x = x.where(x == 0, x / descale.reshape(-1, 1))
            cache, x = cache.view(torch.uint8), x.clamp(-largest, largest).to(cache.dtype).view(torch.uint8)
        cache[slots // cache.shape[1], slots % cache.shape[1]] = x


def _append(*arguments: Any) -> None:
    *given, layout, backend = arguments
    for name, cache in zip(_NAMES, given[:2], strict=False):
        if is_lazy(cache):
            raise ValueError(f"{name} must hold its own values to be written in place, but it is a lazy view")
    tensors = {name: x for name, x in zip(_NAMES, given, strict=True) if x is not None}
    readable, addresses, metas = located(tensors.values())
    (room, chain), slots = _prepare(layout, backend, tuple(tensors), *metas), tensors["slots"]
    if slots.is_cpu and len(slots) and (last := int(slots.max())) >= room:
        raise IndexError(f"slots holds {last}, but k_cache has {room} slots")
    if room == 0:
        assert_on_device((slots < 0).all(), "append_kv: one of slots lies past the end of k_cache")
    elif chain is None:
        with torch.no_grad():
            _reference(tensors, layout)
    else:
        chain(readable, addresses)
    torch.autograd.graph.increment_version(given[:2])


def _trace(*arguments: Any) -> None:
    named = zip(_NAMES, arguments, strict=False)
    check({name: Meta.traced(x) for name, x in named if x is not None}, arguments[-2])


_operator = define_operator(
    "append_kv(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor slots, Tensor? k_descale,"
    " Tensor? v_descale, str layout, str? backend) -> ()",
    _append,
    _trace,
    title=_TITLE,
)


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    *,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    layout: str = "bshd",
    backend: str | None = None,
) -> None:
    """Write new tokens' keys and values to their slots, in one kernel. There is no gradient.

    Args:
        k_cache: `[pages, page_size, Hkv, D]`, written in place through any strides.
        v_cache: `[pages, page_size, Hkv, Dv]`, of the same dtype.
        k: `[T, Hkv, D]`, with any strides. It has the caches' dtype, or for fp8 caches is 16-bit or float32.
        v: `[T, Hkv, Dv]`, likewise.
        slots: an int tensor `[T]`, of each token's `page * page_size + row`. A negative one is skipped. One past the
            end is an error on the CPU, and stops a GPU with an assertion.
        k_descale: float32 that broadcasts to `[Hkv]`. An fp8 cache stores `k / k_descale`, saturating.
        v_descale: the same for v.
        layout: "bshd", or "bhsd" to swap the middle axes of both caches.
        backend: "triton" or "reference". By default the kernel on a GPU, and the reference elsewhere.
    """
    given = k_cache, v_cache, k, v, slots, k_descale, v_descale
    tensors = {name: x for name, x in zip(_NAMES, given, strict=True) if x is not None or "descale" not in name}
    check_types(**tensors)
    check_layout(layout)
    refuse_gradients(_TITLE, tensors.items())  # type: ignore[arg-type]
    _operator(*given, layout, backend)
