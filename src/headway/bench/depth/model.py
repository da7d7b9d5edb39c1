"""A pre-norm transformer, and the ways of connecting its sublayers that the training step compares."""

import functools
import importlib
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from headway.bench.depth import definition
from headway.bench.depth.workloads import EPS, Training
from headway.bench.run import OURS
from headway.nn import AttentionResiduals

PLAIN = "plain"


class SelfAttention(nn.Module):
    def __init__(self, dim: int, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.qkv, self.out = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(2, (3, -1, self.head_dim)).unbind(2))
        y: Tensor = self.out(
            functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return y


class Transformer(nn.Module):
    """All contenders share these weights. The queries are not zero, so that a wrong softmax shows."""

    def __init__(self, shape: Training) -> None:
        super().__init__()
        dim, count = shape.dim, 2 * shape.layers
        self.embed, self.head = nn.Embedding(shape.vocabulary, dim), nn.Linear(dim, shape.vocabulary, bias=False)
        self.norms, self.last_norm = nn.ModuleList(nn.RMSNorm(dim, EPS) for _ in range(count)), nn.RMSNorm(dim, EPS)
        self.sublayers = nn.ModuleList()
        for _ in range(shape.layers):
            up, down = nn.Linear(dim, shape.mlp_dim, bias=False), nn.Linear(shape.mlp_dim, dim, bias=False)
            self.sublayers += [SelfAttention(dim, shape.head_dim), nn.Sequential(up, nn.GELU(), down)]
        self.residuals = AttentionResiduals(dim, count, shape.block_size, EPS)
        nn.init.normal_(self.residuals.queries, std=dim**-0.5)

    def score(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, as a weighted sum over the tokens, and the logits."""
        logits = self.head(self.last_norm(hidden))
        scores = logits.flatten(0, 1).to(weights.dtype)
        return (
            functional.cross_entropy(scores, targets.flatten(), reduction="none") * weights.flatten()
        ).sum(), logits.detach()


def _plain(model: Transformer, x: Tensor) -> Tensor:
    for norm, sublayer in zip(model.norms, model.sublayers, strict=True):
        x = x + sublayer(norm(x))
    return x


def _headway(model: Transformer, x: Tensor) -> Tensor:
    stream = model.residuals.start(x)
    for norm, sublayer in zip(model.norms, model.sublayers, strict=True):
        stream.add(sublayer(stream.read(norm)))
    return stream.finish()


def by_definition(
    model: Transformer, x: Tensor, mix: Callable[..., tuple[Tensor, Tensor]] = definition.attend
) -> Tensor:
    steps = [
        functools.partial(_normed, norm, sublayer) for norm, sublayer in zip(model.norms, model.sublayers, strict=True)
    ]
    residuals = model.residuals
    return definition.run_model(x, steps, residuals.queries * residuals.gains, residuals.block_size, mix)


def _normed(norm: nn.Module, sublayer: nn.Module, x: Tensor) -> Tensor:
    y: Tensor = sublayer(norm(x))
    return y


Connect = Callable[[Transformer, Tensor], Tensor]


def _flash_attn_res() -> Connect:
    package = importlib.import_module("flash_attn_res")
    phase_1, phase_2 = package.phase_1_batched_attention_triton_op, package.phase_2_online_softmax_merge_triton_op

    def connect(model: Transformer, x: Tensor) -> Tensor:
        queries, size, count = (
            model.residuals.queries * model.residuals.gains,
            model.residuals.block_size,
            len(model.norms),
        )
        sources = [x]
        for first in range(0, count, size):
            outs, lses = (
                x.unbind() for x in phase_1(torch.stack(sources), queries[first : min(first + size, count)], EPS)
            )
            running = _normed(model.norms[first], model.sublayers[first], outs[0])
            for i in range(first + 1, first + len(outs)):
                hidden = phase_2(running, queries[i], outs[i - first], lses[i - first], EPS)
                running = running + _normed(model.norms[i], model.sublayers[i], hidden)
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


def _call(sublayer: nn.Module, x: Tensor) -> Tensor:
    y: Tensor = sublayer(x)
    return y


def _compilable_mix(sources: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """The definition for one query with no matmul, which Inductor could not fuse."""
    v = sources.float()
    z = (v * queries[0]).sum(-1, keepdim=True) * torch.rsqrt(v.square().mean(-1, keepdim=True) + EPS)
    return (z.softmax(0) * v).sum(0, keepdim=True).to(sources.dtype), z


Loss = Callable[[Transformer, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From the model, tokens, targets and the tokens' weights, to the loss and the logits."""

NAMES = (OURS, PLAIN, "flash-attn-res", "fla", "liger", "compiled")


def loss_of(name: str, compiled: bool) -> Loss:
    """A contender's whole forward pass as one graph. fla keeps itself out of graphs, so all around it is compiled."""
    compile = functools.partial(torch.compile, fullgraph=True, dynamic=False, disable=not compiled)
    if name == "fla":
        around, score = _fla(compile), compile(Transformer.score)
        return lambda model, tokens, targets, weights: score(
            model, around(model, model.embed(tokens)), targets, weights
        )
    builders: dict[str, Callable[[], Connect]] = {
        OURS: lambda: _headway,
        PLAIN: lambda: _plain,
        "flash-attn-res": _flash_attn_res,
        "liger": _liger,
        "compiled": lambda: functools.partial(by_definition, mix=_compilable_mix),
    }
    connect = builders[name]()

    def loss(model: Transformer, tokens: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return model.score(connect(model, model.embed(tokens)), targets, weights)

    return compile(loss)
