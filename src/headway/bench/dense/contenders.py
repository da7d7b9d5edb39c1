"""How headway and each peer are called."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import headway
from headway.bench.dense import compiled
from headway.bench.dense.inputs import Inputs, Operands
from headway.bench.dense.workloads import FORWARD, Workload
from headway.bench.run import OURS


class Setup(NamedTuple):
    """`attend(q, k, v)` takes the operands, and gives an output laid out like q."""

    attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    operands: Operands
    note: str | None = None

    def run(self, pass_name: str) -> dict[str, Tensor]:
        q, k, v, dout, _ = self.operands
        if pass_name == FORWARD:
            return {"out": self.attend(q, k, v)}
        # New leaves each time: autograd ties a leaf to the stream of its first use, and a capture has another.
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = self.attend(*leaves)
        dq, dk, dv = torch.autograd.grad(out, leaves, dout)
        return {"out": out.detach(), "dq": dq, "dk": dk, "dv": dv}


class Contender(NamedTuple):
    """It counts on `rows`: "all", "padded rows" (those with lengths), "unpadded rows", or the name of a suite.

    One that `compiles` is warmed in parallel. A stand-in counts only where the peer that it is for has no time.
    """

    name: str
    set_up: Callable[[Inputs], Setup]
    rows: str = "all"
    devices: tuple[str, ...] = ("cuda",)
    module: str | None = None
    compiles: bool = False
    stands_in_for: str | None = None

    def counts_on(self, workload: Workload) -> bool:
        return self.rows in ("all", workload.suite, "padded rows" if workload.mask == "lengths" else "unpadded rows")

    def refusal(self, workload: Workload, device: torch.device) -> str | None:
        """Why it is not called at all, if so."""
        if device.type not in self.devices:
            return "needs a GPU" if "cuda" in self.devices else "a peer on the CPU only"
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


def _ours(inputs: Inputs) -> Setup:
    w = inputs.workload
    lengths = inputs.kv_lengths if w.mask == "lengths" else None
    options: dict[str, Any] = {
        "causal": w.mask == "causal",
        "kv_lengths": lengths,
        "scale": w.scale,
        "layout": w.layout,
    }
    operands = inputs.bhsd if w.layout == "bhsd" else inputs.bshd
    if w.v_transposed:
        operands = operands._replace(v=operands.v.mT.contiguous().mT)

    def swapped(x: Tensor) -> Tensor:
        return x if w.layout == "bhsd" else x.transpose(1, 2)

    plan = headway.explain(*map(swapped, operands[:3]), **options)
    if inputs.device.type == "cuda" and plan.backend == "reference":
        raise NotImplementedError(f"no kernel serves this shape: {dict(plan.passed_over)['triton']}")
    return Setup(lambda *qkv: swapped(headway.attention(*map(swapped, qkv), **options)), operands)


def _sdpa(backend: SDPBackend, w: Workload) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(
                q, k, v, is_causal=w.mask == "causal", scale=w.scale, enable_gqa=w.heads != w.kv_heads
            )

    return attend


def _cudnn(inputs: Inputs) -> Setup:
    w = inputs.workload
    if w.mask != "lengths":
        return Setup(_sdpa(SDPBackend.CUDNN_ATTENTION, w), inputs.bhsd)
    sequences = (*inputs.cu_seqlens, w.q_len, max(w.lengths))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        # The operator behind `torch.nn.attention.varlen`, which has no switch for cuDNN. Only a backward needs the LSE.
        return torch.ops.aten._cudnn_attention_forward(q, k, v, None, *sequences, q.requires_grad, scale=w.scale)[0]

    return Setup(attend, inputs.packed)


def _cudnn_at_mean_length(inputs: Inputs) -> Setup:
    attend = _sdpa(SDPBackend.CUDNN_ATTENTION, inputs.workload)
    return Setup(attend, inputs.at_mean_length, "unmasked, with every sequence at the mean length")


def _flash2(inputs: Inputs) -> Setup:
    w = inputs.workload
    if w.mask != "lengths":  # in any other layout its backward copies the output and its gradient
        return Setup(_sdpa(SDPBackend.FLASH_ATTENTION, w), inputs.bshd)
    sequences = (*inputs.cu_seqlens, w.q_len, max(w.lengths))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return torch.ops.aten._flash_attention_forward(q, k, v, *sequences, 0.0, False, False, scale=w.scale)[0]

    return Setup(attend, inputs.packed)


def _efficient(inputs: Inputs) -> Setup:
    return Setup(_sdpa(SDPBackend.EFFICIENT_ATTENTION, inputs.workload), inputs.bshd)


def _flex(inputs: Inputs) -> Setup:
    grouped, scale = inputs.workload.heads != inputs.workload.kv_heads, inputs.workload.scale
    attend = functools.partial(compiled.flex(), block_mask=compiled.block_mask(inputs), scale=scale, enable_gqa=grouped)
    return Setup(attend, inputs.bhsd)


def _autotuned_sdpa(inputs: Inputs) -> Setup:
    w = inputs.workload
    attend = functools.partial(compiled.autotuned_sdpa(), causal=w.mask == "causal", grouped=w.heads != w.kv_heads)
    return Setup(attend, inputs.bhsd)


def _flash_package(module: str, inputs: Inputs) -> Setup:
    """FlashAttention-3 and 4 take the same arguments. Some releases return the LSE too."""
    package, w = importlib.import_module(module), inputs.workload

    def first(result: Any) -> Any:
        return result[0] if isinstance(result, tuple) else result

    def padded(q: Tensor, k: Tensor, v: Tensor) -> Any:
        out = package.flash_attn_func(
            *(x.transpose(1, 2) for x in (q, k, v)), causal=w.mask == "causal", softmax_scale=w.scale
        )
        return first(out).transpose(1, 2)

    if w.mask != "lengths":
        return Setup(padded, inputs.bshd)
    cu_q, cu_k = inputs.cu_seqlens
    sequences = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "max_seqlen_q": w.q_len, "max_seqlen_k": max(w.lengths)}
    return Setup(
        lambda q, k, v: first(package.flash_attn_varlen_func(q, k, v, **sequences, softmax_scale=w.scale)),
        inputs.packed,
    )


def _cpu_sdpa(inputs: Inputs) -> Setup:
    w = inputs.workload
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


HEADWAY = Contender(OURS, _ours, devices=("cuda", "cpu"), compiles=True)
PEERS = (
    Contender("cudnn", _cudnn),
    Contender("cudnn-mean", _cudnn_at_mean_length, "padded rows", stands_in_for="cudnn"),
    Contender("flash2", _flash2),
    Contender("efficient", _efficient, "unpadded rows"),
    Contender("flex", _flex, compiles=True),
    Contender("sdpa-autotune", _autotuned_sdpa, "flux", compiles=True),
    Contender("flash3", functools.partial(_flash_package, "flash_attn_interface"), module="flash_attn_interface"),
    Contender("flash4", functools.partial(_flash_package, "flash_attn.cute"), module="flash_attn.cute"),
    Contender("sdpa", _cpu_sdpa, devices=("cpu",)),
)
