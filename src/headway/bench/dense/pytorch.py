"""The peers that are built into PyTorch: the back ends of SDPA, and their operators for what SDPA cannot say."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from headway.bench.dense.calls import Setup, as_packed, in_bshd
from headway.bench.dense.inputs import Inputs, Operands


def _mask(inputs: Inputs) -> Tensor | None:
    """A further mask or ALiBi as SDPA takes them. It converts bools on every call, so only a key mask is bools."""
    w, terms, dtype = inputs.workload, inputs.terms, inputs.bhsd.q.dtype
    if terms.key_mask is not None:
        return terms.key_mask
    if terms.seen is None and terms.alibi_slopes is None:
        return None
    b, i, j = (torch.arange(n, device=inputs.device) for n in (w.batch, w.q_len, w.kv_len))
    if terms.alibi_slopes is not None:
        return (-terms.alibi_slopes[None, :, None, None] * (i[:, None] - j).abs()).to(dtype)
    b = b[:, None, None, None]
    seen = inputs.seen(b, b * 0, i[:, None], j)
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)[(None,) * (4 - seen.ndim)]


@functools.cache
def _sdpa_takes_a_causal_mask() -> bool:
    """Newer releases refuse a mask together with `is_causal`, though their kernels take both."""
    x = torch.zeros(1, 1, 8, 8)
    try:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            F.scaled_dot_product_attention(x, x, x, x, is_causal=True)
    except RuntimeError:
        return False
    return True


def _causal_operator(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None) -> Any:
    """What SDPA calls for that back end."""
    aten, options = torch.ops.aten, {"is_causal": True, "scale": scale}
    if backend == SDPBackend.CUDNN_ATTENTION:
        return aten._scaled_dot_product_cudnn_attention(q, k, v, mask, q.requires_grad, **options)[0]
    if backend == SDPBackend.EFFICIENT_ATTENTION:
        if spare := -k.shape[2] % 8:  # it wants aligned rows
            mask = F.pad(mask, (0, spare))[..., :-spare]
        mask = mask.expand(*q.shape[:3], -1)
        return aten._scaled_dot_product_efficient_attention(q, k, v, mask, q.requires_grad, **options)[0]
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask, **options)[0]


def sdpa(backend: SDPBackend, inputs: Inputs, operands: Operands) -> Setup:
    """Its fused back ends take a mask together with `is_causal`, and then skip what that hides."""
    w, terms, mask = inputs.workload, inputs.terms, _mask(inputs)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = mask) -> Tensor:
        if bias is not None and w.mask == "causal" and not _sdpa_takes_a_causal_mask():
            return _causal_operator(backend, q, k, v, bias, w.scale)  # type: ignore[no-any-return]
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(
                q, k, v, bias, terms.dropout, w.mask == "causal", scale=w.scale, enable_gqa=q.shape[1] != k.shape[1]
            )

    return Setup(attend, operands, learned=terms.learned, deterministic=terms.deterministic)


def cudnn(inputs: Inputs) -> Setup:
    """Packed sequences go to the operator behind `torch.nn.attention.varlen`, which has no switch for cuDNN."""
    w, sequences, operator = inputs.workload, inputs.sequences, torch.ops.aten._cudnn_attention_forward
    if sequences is None:
        return sdpa(SDPBackend.CUDNN_ATTENTION, inputs, inputs.bhsd)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        if q.requires_grad and torch.__version__ < "2.13":  # it sizes its sums of dQ by the head, and not by the length
            raise RuntimeError("before torch 2.13, its packed backward writes out of bounds")
        with_lse = q.requires_grad
        return operator(q, k, v, None, *sequences, with_lse, 0.0, w.mask == "causal", scale=w.scale)[0]

    return as_packed(inputs, attend)


def cudnn_at_mean_length(inputs: Inputs) -> Setup:
    setup = sdpa(SDPBackend.CUDNN_ATTENTION, inputs, inputs.at_mean_length)
    return setup._replace(note="unmasked, with every sequence at the mean length")


def flash2(inputs: Inputs) -> Setup:
    w, window, sequences = inputs.workload, inputs.terms.window, inputs.sequences
    if window is None and sequences is None:  # in any other layout its backward copies the output and its gradient
        return sdpa(SDPBackend.FLASH_ATTENTION, inputs, inputs.bshd)
    sizes = sequences or (None, None, w.q_len, w.kv_len)
    sides = dict(zip(("window_size_left", "window_size_right"), window or (), strict=False))

    def attend(*qkv: Tensor) -> Any:
        operator = torch.ops.aten._flash_attention_forward
        return operator(*qkv, *sizes, 0.0, w.mask == "causal", False, scale=w.scale, **sides)[0]

    return (as_packed if sequences else in_bshd)(inputs, attend)


def efficient(inputs: Inputs, backend: SDPBackend = SDPBackend.EFFICIENT_ATTENTION) -> Setup:
    """It has no grouped heads. So each group becomes a batch entry, whose K and V are expanded with no copy."""
    w, group = inputs.workload, inputs.workload.heads // inputs.workload.kv_heads
    if inputs.sequences:
        return _efficient_on_packed(inputs)
    if group == 1:
        return sdpa(backend, inputs, inputs.bshd)
    setup = sdpa(backend, inputs, inputs.bhsd)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.flatten(0, 1)[:, None].expand(-1, group, -1, -1) for x in (k, v))
        return setup.attend(q.view(-1, group, *q.shape[2:]), k, v).reshape(w.batch, w.heads, w.q_len, -1)

    return setup._replace(attend=attend)


def _efficient_on_packed(inputs: Inputs) -> Setup:
    """Packed heads cannot be regrouped in place, so each call repeats them."""
    w, sequences, operator = inputs.workload, inputs.sequences or (), torch.ops.aten._efficient_attention_forward

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        if w.heads != w.kv_heads:
            k, v = (x[:, :, None].expand(-1, -1, w.heads // w.kv_heads, -1).flatten(1, 2) for x in (k, v))
        mask_type, with_lse = int(w.mask == "causal"), q.requires_grad
        out = operator(q[None], k[None], v[None], None, *sequences, 0.0, mask_type, with_lse, scale=w.scale)[0]
        return out.squeeze(0)

    return as_packed(inputs, attend)


def on_the_cpu(inputs: Inputs) -> Setup:
    w = inputs.workload
    if w.feature:  # its fused kernel has no dropout on the CPU, and one head size
        if not inputs.terms.dropout and not w.v_dim:
            return sdpa(SDPBackend.FLASH_ATTENTION, inputs, inputs.bhsd)
        if not w.window:
            return sdpa(SDPBackend.MATH, inputs, inputs.bhsd)
    attend = functools.partial(F.scaled_dot_product_attention, scale=w.scale, enable_gqa=w.heads != w.kv_heads)
    attend = functools.partial(attend, attn_mask=_mask(inputs), is_causal=w.mask == "causal" and not w.window)
    if w.mask != "lengths":
        return Setup(attend, inputs.bhsd)

    def each_sequence(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """A mask would make it visit the padding."""
        sequences = zip(q.split(w.q_len), k.split(w.lengths), v.split(w.lengths), strict=True)
        outs = [attend(*(x.transpose(0, 1)[None] for x in sequence)) for sequence in sequences]
        return torch.cat([out[0].transpose(0, 1) for out in outs])

    return Setup(each_sequence, inputs.packed)
