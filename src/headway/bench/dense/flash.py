"""FlashAttention-3 and 4, which take `[B, L, H, D]` or packed sequences."""

import functools
from typing import Any

from torch import Tensor

from headway.bench import flash3, packages
from headway.bench.dense.calls import Setup, as_packed, in_bshd
from headway.bench.dense.inputs import Inputs


def version3(inputs: Inputs) -> Setup:
    w, terms, sequences = inputs.workload, inputs.terms, inputs.sequences
    mask = flash3.band(w.mask == "causal", terms.window)
    scale = w.head_dim**-0.5 if w.scale is None else w.scale
    attend = functools.partial(
        flash3.attention, deterministic=terms.deterministic, softmax_scale=scale, softcap=terms.softcap or 0.0, **mask
    )
    if sequences is None:
        return in_bshd(inputs, functools.partial(attend, metadata=None))
    cu_q, cu_k, rows, keys = sequences
    q, k, v = (x.transpose(1, 2) for x in inputs.bhsd[:3])
    metadata = flash3.schedule(q, k, v, cu_k.diff(), rows, keys, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, **mask)
    return as_packed(inputs, functools.partial(attend, metadata=metadata, **sequences._asdict()))


def version4(inputs: Inputs) -> Setup:
    """With its defaults, but for what the row asks."""
    package, w, terms, sequences = packages.load(packages.FLASH4), inputs.workload, inputs.terms, inputs.sequences
    features = {"window_size": terms.window, "softcap": terms.softcap, "deterministic": terms.deterministic}
    options = {"causal": w.mask == "causal", "softmax_scale": w.scale} | {name: x for name, x in features.items() if x}
    function = package.flash_attn_func
    if sequences:
        function = functools.partial(package.flash_attn_varlen_func, **sequences._asdict())

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Any:
        return function(q, k, v, learnable_sink=sinks, **options)[0]

    return (as_packed if sequences else in_bshd)(inputs, attend)
