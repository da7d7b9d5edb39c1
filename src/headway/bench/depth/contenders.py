"""How each implementation runs phase 1, in the layout that it likes best."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.bench.depth.inputs import Inputs, Planes, run_calls
from headway.bench.depth.workloads import EPS, Workload
from headway.bench.run import OURS
from headway.depth import attend_block
from headway.runtime import private_torch
from headway.testing import depth_definition

Results = dict[str, Sequence[Planes]]


class Passes(NamedTuple):
    """`forward` keeps what its backward needs. `backward` runs only the backward, on an earlier forward's tensors."""

    forward: Callable[[], Results]
    backward: Callable[[], Results]


def _through_autograd(
    inputs: Inputs, sources: Planes, compute: Callable[[Any, Tensor], tuple[Sequence[Planes], Sequence[Planes]]]
) -> Passes:
    """`compute(sources, queries)` gives each call's outputs and LSEs. A peer that has no LSE gives empty ones."""

    def run() -> tuple[list[Tensor], Sequence[Planes], Sequence[Planes]]:
        leaves = [x.detach().requires_grad_() for x in (inputs.queries, *([sources] if stacked else sources))]
        return leaves, *compute(leaves[1] if stacked else leaves[1:], leaves[0])

    # Autograd runs a backward on its forward's stream. A capture's warm-up call brings a forward onto that stream.
    @functools.lru_cache(1)
    def graph_on(stream: object) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        leaves, outs, lses = run()
        return leaves, *inputs.seeded(outs, lses)

    def forward() -> Results:
        _, outs, lses = run()
        return {"out": outs, "lse": lses} if len(lses[0]) else {"out": outs}

    def backward() -> Results:
        leaves, results, seeds = graph_on(torch.cuda.current_stream() if inputs.device.type == "cuda" else None)
        dqueries, *dsources = torch.autograd.grad(results, leaves, seeds, retain_graph=True)
        return {"dsources": dsources if stacked else [dsources], "dqueries": [dqueries]}

    stacked = isinstance(sources, Tensor)
    return Passes(forward, backward)


def _headway(inputs: Inputs) -> Passes:
    def compute(sources: list[Tensor], queries: Tensor) -> tuple[list[Planes], list[Planes]]:
        outs: list[Planes] = []
        lses: list[Planes] = []
        seen: tuple[Tensor, ...] = ()
        shares = queries.split(inputs.counts) if len(inputs.counts) > 1 else [queries]
        for call, w in zip(inputs.workload.calls, shares, strict=True):
            out, lse, seen = attend_block([*seen, *sources[len(seen) : call.sources]], w, eps=EPS)
            outs.append(out)
            lses.append(lse)
        return outs, lses

    return _through_autograd(inputs, inputs.sources.unbind(), compute)


def _eager(inputs: Inputs) -> Passes:
    return _through_autograd(
        inputs, inputs.sources, lambda v, w: run_calls(inputs.workload, v, w, depth_definition.attend)
    )


def _compiled(inputs: Inputs) -> Passes:
    def compute(sources: Tensor, queries: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        outs, lses = run_calls(inputs.workload, sources, queries, depth_definition.attend)
        return outs, [lse if len(lse) > 1 else lse.detach() for lse in lses]

    torch.compiler.reset()
    passes = _through_autograd(inputs, inputs.sources, torch.compile(compute, fullgraph=True, dynamic=False))
    # A backward that reuses its saved tensors' memory could run only once.
    keep_saved = private_torch.config_of("functorch").patch(donated_buffer=False)
    return Passes(*map(keep_saved, passes))


def _flash_attn_res(inputs: Inputs) -> Passes:
    """Its operators are called directly, which spares it autograd's cast of its float32 gradients."""
    ops = importlib.import_module("flash_attn_res.ops.phase_1")
    workload = inputs.workload
    tokens = (workload.batch, workload.length)
    sources, shares = inputs.sources.unflatten(1, tokens), inputs.queries.split(inputs.counts)
    calls = [(sources[: call.sources], w) for call, w in zip(workload.calls, shares, strict=True)]

    def run() -> list[tuple[Tensor, ...]]:
        return [ops._phase_1_batched_attention_forward_with_aux_triton_op(v, w, EPS) for v, w in calls]

    def forward() -> Results:
        outs, lses, *_ = zip(*run(), strict=True)
        return {"out": outs, "lse": lses}

    saved = [results[1:] for results in run()]

    def backward() -> Results:
        (v, w), (lse, rstd, z), dout, dlse = calls[0], saved[0], inputs.douts[0], inputs.dlses[0]
        seeds = (dout, lse if dlse is None else dlse, dlse is not None)
        dv, dw = ops._batched_attention_backward_triton_op(v, w, lse, rstd, z, *seeds, EPS)
        return {"dsources": [dv], "dqueries": [dw]}

    def sweep() -> Results:
        dv, dw = (torch.zeros_like(x, dtype=torch.float32) for x in (sources, inputs.queries))
        scratch = dv.new_empty(max(inputs.counts), *dv.shape[1:])
        steps = zip(calls, saved, inputs.douts, inputs.dlses, dw.split(inputs.counts), strict=True)
        for (v, w), (lse, rstd, z), dout, dlse, share in reversed(list(steps)):
            ops._batched_attention_backward_accumulate(v, w, lse, dout, dlse, dv, share, scratch, EPS, True, rstd, z)
        return {"dsources": [dv], "dqueries": [dw]}

    return Passes(forward, backward if len(calls) == 1 else sweep)


def _fla(inputs: Inputs) -> Passes:
    fused, gain = importlib.import_module("fla.ops.attnres").fused_attnres, torch.ones_like(inputs.queries[0])
    return _through_autograd(
        inputs, inputs.sources.unbind(), lambda v, w: ([[fused(w.view(-1), v, gain, rms_eps=EPS)]], [()])
    )


def _liger(inputs: Inputs) -> Passes:
    fused = importlib.import_module("liger_kernel.ops.attn_res").LigerAttnResFunction.apply
    gain = torch.ones_like(inputs.queries[0])
    return _through_autograd(inputs, inputs.sources, lambda v, w: ([[fused(v, w.view(-1), gain, EPS)]], [()]))


_PACKAGES = {"flash-attn-res": "flash_attn_res", "fla": "fla", "liger": "liger_kernel"}
CONTENDERS: dict[str, Callable[[Inputs], Passes]] = {
    OURS: _headway,
    "flash-attn-res": _flash_attn_res,
    "fla": _fla,
    "liger": _liger,
    "compiled": _compiled,
    "eager": _eager,
}


def absence(name: str, device: torch.device) -> str | None:
    """Why a contender cannot run here at all, if it cannot."""
    if name not in (OURS, "eager", "plain") and device.type != "cuda":
        return "needs a GPU"
    if name in _PACKAGES and importlib.util.find_spec(_PACKAGES[name]) is None:
        return f"{_PACKAGES[name]} is not installed"
    return None


def refusal(name: str, workload: Workload) -> str | None:
    """Why a contender cannot serve a workload, if it cannot."""
    if name in ("fla", "liger") and any(call.queries > 1 for call in workload.calls):
        return "serves one query, and gives no LSE"
    if name == "flash-attn-res" and workload.dim.bit_count() > 1:
        return "needs a width that is a power of two"
    return None
