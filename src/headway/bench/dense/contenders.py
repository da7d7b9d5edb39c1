"""How headway and each peer are called."""

import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import headway
from headway.bench.dense import compiled
from headway.bench.dense.calls import Setup
from headway.bench.dense.inputs import Inputs, Operands
from headway.bench.dense.workloads import DTYPES, Workload
from headway.bench.run import OURS


class Contender(NamedTuple):
    """It counts on `rows`: "all", "padded rows" (those with lengths), "unpadded rows", or the name of a suite.

    One that `compiles` is warmed in parallel. A stand-in counts only where the peer that it is for has no time.
    Among the `variants` it counts on those that it has the `features` for. It may run in an `only_pass`.
    """

    name: str
    set_up: Callable[..., Setup]
    rows: str = "all"
    devices: tuple[str, ...] = ("cuda",)
    module: str | None = None
    compiles: bool = False
    stands_in_for: str | None = None
    features: tuple[str, ...] = ()
    only_pass: str | None = None

    def runs_in(self, pass_name: str) -> bool:
        return self.only_pass in (None, pass_name)

    def counts_on(self, workload: Workload) -> bool:
        kind = "padded rows" if workload.mask == "lengths" else "unpadded rows"
        return self.rows in ("all", workload.suite, kind) and workload.variant in ("", *self.features)

    def refusal(self, workload: Workload, device: torch.device) -> str | None:
        """Why it is not called at all, if so."""
        if device.type not in self.devices:
            return "needs a GPU" if "cuda" in self.devices else "a peer on the CPU only"
        if workload.variant not in ("", *self.features):
            return f"not a peer for {workload.variant}"
        if not self.counts_on(workload):
            return f"a peer on {self.rows} only"
        return _import_failure(self.module) if self.module else None


@functools.cache
def _import_failure(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # an extension built for another PyTorch raises all sorts
        return f"cannot import {module}: {error}"
    return None


def _our_options(inputs: Inputs) -> dict[str, Any]:
    w, terms = inputs.workload, inputs.terms
    lengths = inputs.kv_lengths if w.mask == "lengths" else None
    options: dict[str, Any] = {"causal": w.mask == "causal", "kv_lengths": lengths, "scale": w.scale}
    if w.backend:
        options["backend"] = w.backend
    if w.variant:
        options |= {name: getattr(terms, name) for name in ("softcap", "alibi_slopes", "dropout", "deterministic")}
        options |= {
            "mask": terms.prepare and terms.prepare(),
            "window": None if terms.left is None else (terms.left, 0),
        }
    return options


def plan_of(inputs: Inputs) -> headway.Plan:
    """A plan depends on no value or stride, so this allocates no q, k or v."""
    w = inputs.workload
    q, k = (
        torch.empty((), dtype=DTYPES[w.dtype], device=inputs.device).expand(w.batch, length, heads, w.head_dim)
        for length, heads in ((w.q_len, w.heads), (w.kv_len, w.kv_heads))
    )
    options: dict[str, Any] = _our_options(inputs) | inputs.terms.learned
    return headway.explain(q, k, k, **options)


def _ours(inputs: Inputs, **more: Any) -> Setup:
    w, plan = inputs.workload, plan_of(inputs)
    if inputs.device.type == "cuda" and plan.backend == "reference":
        raise NotImplementedError(f"no kernel serves this shape: {dict(plan.passed_over)['triton']}")
    options: dict[str, Any] = _our_options(inputs) | {"layout": w.layout} | more
    operands = inputs.bhsd if w.layout == "bhsd" else inputs.bshd
    if w.v_transposed:
        operands = operands._replace(v=operands.v.mT.contiguous().mT)

    def swapped(x: Tensor) -> Tensor:
        return x if w.layout == "bhsd" else x.transpose(1, 2)

    def attend(q: Tensor, k: Tensor, v: Tensor, **learned: Any) -> Tensor:
        return swapped(headway.attention(swapped(q), swapped(k), swapped(v), **options, **learned))

    return Setup(attend, operands, learned=inputs.terms.learned)


def _our_baseline(inputs: Inputs) -> Setup:
    return _ours(inputs.baseline)._replace(inputs=inputs.baseline)


def _additive_mask(inputs: Inputs) -> Tensor | None:
    """A further mask or ALiBi as SDPA takes them. Given bools, it would convert them on every call."""
    w, terms, dtype = inputs.workload, inputs.terms, inputs.bhsd.q.dtype
    if terms.seen is None and terms.alibi_slopes is None:
        return None
    b, i, j = (torch.arange(n, device=inputs.device) for n in (w.batch, w.q_len, w.kv_len))
    if terms.alibi_slopes is not None:
        return (-terms.alibi_slopes[None, :, None, None] * (i[:, None] - j).abs()).to(dtype)
    b = b[:, None, None, None]
    seen = inputs.seen(b, b * 0, i[:, None], j)
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)[(None,) * (4 - seen.ndim)]


def _sdpa(backend: SDPBackend, inputs: Inputs, operands: Operands) -> Setup:
    """Its fused back ends take a mask together with `is_causal`, and then skip what that hides."""
    w, terms, mask = inputs.workload, inputs.terms, _additive_mask(inputs)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = mask) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(
                q, k, v, bias, terms.dropout, w.mask == "causal", scale=w.scale, enable_gqa=w.heads != w.kv_heads
            )

    return Setup(attend, operands, learned=terms.learned, deterministic=terms.deterministic)


def _by_document(inputs: Inputs, attend: Callable[..., Tensor]) -> Setup:
    """`attend(q, k, v, cu_seqlens, longest)` takes each document as a packed sequence. Nothing is copied."""
    documents = inputs.terms.documents or []
    starts = torch.tensor([0, *itertools.accumulate(documents)], dtype=torch.int32, device=inputs.device)

    def padded(*qkv: Tensor) -> Tensor:
        out = attend(*(x.transpose(1, 2).flatten(0, 1) for x in qkv), starts, max(documents))
        return out.unflatten(0, (inputs.workload.batch, -1)).transpose(1, 2)  # type: ignore[no-any-return]

    return Setup(padded, inputs.bshd)


def _packed_cudnn(q: Tensor, k: Tensor, v: Tensor, *sequences: Any, causal: bool, scale: float | None) -> Any:
    """The operator behind `torch.nn.attention.varlen`, which has no switch for cuDNN. Only a backward needs the LSE."""
    if q.requires_grad and torch.__version__ < "2.13":  # it sizes its sums of dQ by the head, and not by the length
        raise RuntimeError("before torch 2.13, its packed backward writes out of bounds")
    operator = torch.ops.aten._cudnn_attention_forward
    return operator(q, k, v, None, *sequences, q.requires_grad, 0.0, causal, scale=scale)[0]


def _cudnn(inputs: Inputs) -> Setup:
    w = inputs.workload
    attend = functools.partial(_packed_cudnn, causal=w.mask == "causal", scale=w.scale)
    if inputs.terms.documents:
        return _by_document(inputs, lambda q, k, v, cu, n: attend(q, k, v, cu, cu, n, n))
    if w.mask != "lengths":
        return _sdpa(SDPBackend.CUDNN_ATTENTION, inputs, inputs.bhsd)
    sequences = (*inputs.cu_seqlens, w.q_len, max(w.lengths))
    return Setup(lambda q, k, v: attend(q, k, v, *sequences), inputs.packed)


def _cudnn_at_mean_length(inputs: Inputs) -> Setup:
    setup = _sdpa(SDPBackend.CUDNN_ATTENTION, inputs, inputs.at_mean_length)
    return setup._replace(note="unmasked, with every sequence at the mean length")


def _flash2(inputs: Inputs) -> Setup:
    w, left, operator = inputs.workload, inputs.terms.left, torch.ops.aten._flash_attention_forward

    def windowed(*qkv: Tensor) -> Any:
        sizes, window = (None, None, w.q_len, w.kv_len), {"window_size_left": left, "window_size_right": 0}
        return operator(*(x.transpose(1, 2) for x in qkv), *sizes, 0.0, True, False, **window)[0].transpose(1, 2)

    if left is not None:
        return Setup(windowed, inputs.bshd)
    if inputs.terms.documents:
        return _by_document(inputs, lambda q, k, v, cu, n: operator(q, k, v, cu, cu, n, n, 0.0, True, False)[0])
    if w.mask != "lengths":  # in any other layout its backward copies the output and its gradient
        return _sdpa(SDPBackend.FLASH_ATTENTION, inputs, inputs.bshd)
    sequences = (*inputs.cu_seqlens, w.q_len, max(w.lengths))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return operator(q, k, v, *sequences, 0.0, False, False, scale=w.scale)[0]

    return Setup(attend, inputs.packed)


def _efficient(inputs: Inputs) -> Setup:
    return _sdpa(SDPBackend.EFFICIENT_ATTENTION, inputs, inputs.bshd)


def _flex(inputs: Inputs) -> Setup:
    """Its backward has no atomic adds to dQ, so it is deterministic as it stands."""
    w, terms = inputs.workload, inputs.terms
    function = compiled.flex() if terms.sinks is None else compiled.flex_with_sinks()
    options = {"block_mask": compiled.block_mask(inputs), "scale": w.scale, "enable_gqa": w.heads != w.kv_heads}

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, **sinks: Tensor) -> Tensor:
        return function(q, k, v, **sinks, score_mod=compiled.score_mod(terms, bias), **options)

    return Setup(attend, inputs.bhsd, learned=terms.learned)


def _autotuned_sdpa(inputs: Inputs) -> Setup:
    w = inputs.workload
    attend = functools.partial(compiled.autotuned_sdpa(), causal=w.mask == "causal", grouped=w.heads != w.kv_heads)
    return Setup(attend, inputs.bhsd)


def _flash_package(module: str, inputs: Inputs) -> Setup:
    """FlashAttention-3 and 4 take the same arguments. Some releases return the LSE too."""
    package, w, terms = importlib.import_module(module), inputs.workload, inputs.terms
    features = {
        "window_size": terms.left and (terms.left, 0),
        "softcap": terms.softcap,
        "deterministic": terms.deterministic,
    }
    options = {"causal": w.mask == "causal", "softmax_scale": w.scale} | {name: x for name, x in features.items() if x}

    def first(result: Any) -> Any:
        return result[0] if isinstance(result, tuple) else result

    def padded(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return first(package.flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), **options)).transpose(1, 2)

    def packed(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, rows: int, keys: int) -> Any:
        sequences = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "max_seqlen_q": rows, "max_seqlen_k": keys}
        return first(package.flash_attn_varlen_func(q, k, v, **sequences, **options))

    if terms.documents:
        return _by_document(inputs, lambda q, k, v, cu, n: packed(q, k, v, cu, cu, n, n))
    if w.mask != "lengths":
        return Setup(padded, inputs.bshd)
    sequences = (*inputs.cu_seqlens, w.q_len, max(w.lengths))
    return Setup(lambda q, k, v: packed(q, k, v, *sequences), inputs.packed)


def _cpu_sdpa(inputs: Inputs) -> Setup:
    w = inputs.workload
    if w.variant:  # its fused kernel has no dropout on the CPU
        return _sdpa(SDPBackend.MATH if inputs.terms.dropout else SDPBackend.FLASH_ATTENTION, inputs, inputs.bhsd)
    attend = functools.partial(
        F.scaled_dot_product_attention, is_causal=w.mask == "causal", scale=w.scale, enable_gqa=w.heads != w.kv_heads
    )
    if w.mask != "lengths":
        return Setup(attend, inputs.bhsd)

    def each_sequence(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """A mask would make it visit the padding."""
        sequences = zip(q.split(w.q_len), k.split(w.lengths), v.split(w.lengths), strict=True)
        outs = [attend(*(x.transpose(0, 1)[None] for x in sequence)) for sequence in sequences]
        return torch.cat([out[0].transpose(0, 1) for out in outs])

    return Setup(each_sequence, inputs.packed)


def baseline_of(workload: Workload) -> list[Contender]:
    """headway on the row's simpler problem, if it has one. This is no peer."""
    return [HEADWAY._replace(name=workload.baseline[0], set_up=_our_baseline)] if workload.baseline else []


_MASKS = ("documents", "window", "prefix-lm", "block-sparse")
_SDPA = (*_MASKS, "alibi", "dropout", "deterministic")
_FLEX = (*_MASKS, "bias", "softcap", "alibi", "sinks", "deterministic")


def _package(name: str, module: str) -> Contender:
    features = ("documents", "window", "softcap", "deterministic")
    return Contender(name, functools.partial(_flash_package, module), module=module, features=features)


HEADWAY = Contender(OURS, _ours, devices=("cuda", "cpu"), compiles=True, features=(*_FLEX, "dropout"))
PEERS = (
    Contender("cudnn", _cudnn, features=(*_SDPA, "bias")),
    Contender("cudnn-mean", _cudnn_at_mean_length, "padded rows", stands_in_for="cudnn"),
    Contender("flash2", _flash2, features=("documents", "window", "dropout", "deterministic")),
    Contender("efficient", _efficient, "unpadded rows", features=(*_SDPA, "bias")),
    Contender("flex", _flex, compiles=True, features=_FLEX),
    Contender("sdpa-autotune", _autotuned_sdpa, "flux", compiles=True),
    _package("flash3", "flash_attn_interface"),
    _package("flash4", "flash_attn.cute"),
    Contender("sdpa", _cpu_sdpa, devices=("cpu",), features=_SDPA),
)
