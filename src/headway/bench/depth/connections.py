"""The ways of connecting a transformer's sublayers that the training step compares."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from headway.bench.depth.model import Transformer
from headway.bench.depth.workloads import EPS
from headway.bench.run import OURS
from headway.testing import depth_definition

PLAIN = "plain"
NAMES = (OURS, PLAIN, "flash-attn-res", "fla", "liger", "compiled")

Connect = Callable[[Transformer, Tensor], Tensor]
"""From the embedding to the last hidden state."""
Loss = Callable[[Transformer, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From the tokens, the targets and the tokens' weights, to the loss and the logits."""


def _call(sublayer: nn.Module, x: Tensor) -> Tensor:
    y: Tensor = sublayer(x)
    return y


def _step(model: Transformer, i: int, x: Tensor) -> Tensor:
    return _call(model.sublayers[i], model.norms[i](x))


def _plain(model: Transformer, x: Tensor) -> Tensor:
    for i in range(len(model.sublayers)):
        x = x + _step(model, i, x)
    return x


def _headway(model: Transformer, x: Tensor) -> Tensor:
    stream = model.residuals.start(x)
    for norm, sublayer in zip(model.norms, model.sublayers, strict=True):
        stream.add(sublayer(stream.read(norm)))
    return stream.finish()


def by_definition(model: Transformer, x: Tensor, mix: depth_definition.Attend = depth_definition.attend) -> Tensor:
    residuals, steps = model.residuals, [functools.partial(_step, model, i) for i in range(len(model.sublayers))]
    return depth_definition.run_model(x, steps, residuals.queries * residuals.gains, residuals.block_size, mix)


def _compilable_mix(sources: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """The definition for one query with no matmul, which Inductor could not fuse."""
    v = sources.float()
    z = (v * queries[0]).sum(-1, keepdim=True) * torch.rsqrt(v.square().mean(-1, keepdim=True) + EPS)
    return (z.softmax(0) * v).sum(0, keepdim=True).to(sources.dtype), z


def _flash_attn_res() -> Connect:
    package = importlib.import_module("flash_attn_res")
    phase_1, phase_2 = package.phase_1_batched_attention_triton_op, package.phase_2_online_softmax_merge_triton_op
    # These kernels have no loop, so configurations that differ only in their stages give the same code. At a model's
    # width, one warp cannot hold the backward's tiles: it spills kilobytes, and compiles for minutes.
    kernels = importlib.import_module("flash_attn_res.kernels.phase_1")
    for name, fewest_warps in (("forward", 1), ("backward", 2)):
        kernel = getattr(kernels, f"phase_1_batched_attention_{name}_kernel")
        distinct = {config.num_warps: config for config in kernel.configs if config.num_warps >= fewest_warps}
        package.set_autotune_configs(kernel, distinct.values())

    def connect(model: Transformer, x: Tensor) -> Tensor:
        queries, size, sources = model.residuals.queries * model.residuals.gains, model.residuals.block_size, [x]
        for first in range(0, len(model.sublayers), size):
            block = queries[:-1][first : first + size]
            outs, lses = (result.unbind() for result in phase_1(torch.stack(sources), block, EPS))
            running = _step(model, first, outs[0])
            for i in range(1, len(block)):
                running = running + _step(model, first + i, phase_2(running, block[i], outs[i], lses[i], EPS))
            sources.append(running)
        out: Tensor = phase_1(torch.stack(sources), queries[-1:], EPS)[0][0]
        return out

    return connect


def _one_softmax_each(read: Callable[..., Tensor], call: Callable[[nn.Module, Tensor], Tensor]) -> Connect:
    """`read(sources, query, gain, norm)` gives a sublayer's input."""

    def connect(model: Transformer, x: Tensor) -> Tensor:
        queries, gains, sources = model.residuals.queries.unbind(), model.residuals.gains.unbind(), [x]
        for i, (norm, sublayer) in enumerate(zip(model.norms, model.sublayers, strict=True)):
            output = call(sublayer, read(sources, queries[i], gains[i], norm))
            sources.append(sources.pop() + output if i % model.residuals.block_size else output)
        return read(sources, queries[-1], gains[-1], None)

    return connect


def _liger() -> Connect:
    fused = importlib.import_module("liger_kernel.ops.attn_res").LigerAttnResFunction

    def read(sources: list[Tensor], query: Tensor, gain: Tensor, norm: nn.RMSNorm | None) -> Tensor:
        hidden: Tensor = fused.apply(torch.stack(sources), query, gain, EPS)
        return hidden if norm is None else norm(hidden)

    return _one_softmax_each(read, _call)


def _fla(compile: Callable[..., Callable[..., Tensor]]) -> Connect:
    fused = importlib.import_module("fla.ops.attnres").fused_attnres

    def read(sources: list[Tensor], query: Tensor, gain: Tensor, norm: nn.RMSNorm | None) -> Tensor:
        hidden: Tensor = fused(query, sources, gain, None if norm is None else norm.weight, EPS)
        return hidden

    return _one_softmax_each(read, compile(_call))


def loss_of(name: str, compile: Callable[..., Any]) -> Loss:
    """A contender's whole forward pass as one graph. fla keeps itself out of graphs, so all around it is compiled."""
    builders: dict[str, Callable[[], Connect]] = {
        OURS: lambda: _headway,
        PLAIN: lambda: _plain,
        "flash-attn-res": _flash_attn_res,
        "fla": lambda: _fla(compile),
        "liger": _liger,
        "compiled": lambda: functools.partial(by_definition, mix=_compilable_mix),
    }
    connect = builders[name]()
    score = compile(Transformer.score) if name == "fla" else Transformer.score

    def loss(model: Transformer, tokens: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return score(model, connect(model, model.embed(tokens)), targets, weights)

    whole: Loss = loss if name == "fla" else compile(loss)
    return whole
