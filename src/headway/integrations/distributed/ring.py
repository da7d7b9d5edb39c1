"""Context parallelism: rows stay on their rank, and keys and values pass round a ring while each rank computes.

PyTorch's own ring is private and tied to the arguments of `scaled_dot_product_attention`, so this uses its sends and
receives. Inside, the layout is "bshd", and k and v travel as one tensor, joined along the last axis.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from headway import functional
from headway.call.arguments import INTS, named_settings
from headway.call.checks import check_flag
from headway.dense.api import explain
from headway.integrations.distributed.agreement import agreeing
from headway.integrations.distributed.blocks import Block, blocks
from headway.integrations.distributed.sequence import place_in
from headway.runtime.private_torch import transforms_active

Group = dist.ProcessGroup | None


def _pass_on(x: Tensor, group: Group) -> Callable[[], Tensor]:
    """Start sending `x` to the next rank. The result waits for the previous rank's: on a GPU, only the stream waits."""
    rank, ranks = place_in(group)
    if ranks == 1 or x.numel() == 0:
        return lambda: x
    received, group = torch.empty_like(x), group or dist.group.WORLD
    transfers = [
        dist.P2POp(dist.isend, x, group=group, group_peer=(rank + 1) % ranks),
        dist.P2POp(dist.irecv, received, group=group, group_peer=(rank - 1) % ranks),
    ]
    requests = dist.batch_isend_irecv(transfers)

    def wait() -> Tensor:
        for request in requests:
            request.wait()
        return transfers[1].tensor  # and so what is sent lives until now

    return wait


def _circulate(k: Tensor, v: Tensor, group: Group) -> Iterator[Sequence[Tensor]]:
    """Each rank's k and v, starting with this rank's and going backwards. The next are on their way meanwhile."""
    pair, sizes = torch.cat([k, v], -1).contiguous(), [k.shape[-1], v.shape[-1]]
    for _ in range(dist.get_world_size(group) - 1):
        arrival = _pass_on(pair, group)
        yield pair.split(sizes, -1)
        pair = arrival()
    yield pair.split(sizes, -1)


def _merge_into(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    merged = torch.logaddexp(lse, part_lse)
    finite = merged.masked_fill(merged == -torch.inf, 0)
    out.mul_((lse - finite).exp().mT[..., None]).addcmul_(part, (part_lse - finite).exp().mT[..., None])
    lse.copy_(merged)


class _Ring(torch.autograd.Function):
    """`steps` has the blocks for each rank's keys, in the order in which they arrive. Sums are in float32 at least."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, steps: list[list[Block]], group: Group
    ) -> tuple[Tensor, Tensor]:
        (batch, length, heads, _), wide = q.shape, torch.promote_types(q.dtype, torch.float32)
        out = q.new_zeros(batch, length, heads, v.shape[-1], dtype=wide)
        lse = out.new_full((batch, heads, length), -torch.inf)
        for step, (their_k, their_v) in zip(steps, _circulate(k, v, group), strict=True):
            for rows, keys, options in step:
                part = functional.forward(q[:, rows], their_k[:, keys], their_v[:, keys], **options)
                _merge_into(out[:, rows], lse[..., rows], *part)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.steps, ctx.group = steps, group
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        return *_RingGradients.apply(ctx, dout, dlse, *ctx.saved_tensors), None, None


class _RingGradients(torch.autograd.Function):
    """`once_differentiable` would let a second derivative pass as zero where `dout` is a constant."""

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise NotImplementedError("context_parallel_attention has no second derivative")

    @staticmethod
    def forward(_: Any, ctx: Any, dout: Tensor, dlse: Tensor, *saved: Tensor) -> tuple[Tensor | None, ...]:
        """`ctx` is the ring's."""
        q, k, v, sinks, out, lse = saved
        sizes = [k.shape[-1], v.shape[-1]]
        dq = lse.new_zeros(q.shape)
        dsinks = lse.new_zeros(sinks.shape) if ctx.needs_input_grad[3] else None
        # The sum of dK and dV follows its keys one step behind, so that its journey too hides behind a step's work.
        arrival: Callable[[], Tensor] = lambda: lse.new_zeros(*k.shape[:-1], sum(sizes))  # noqa: E731
        for step, (their_k, their_v) in zip(ctx.steps, _circulate(k, v, ctx.group), strict=True):
            terms = []
            for rows, keys, options in step:
                of_sinks = None if dsinks is None or options["sinks"] is None else torch.empty_like(sinks)
                of_q, *of_pair = functional.backward(
                    *(dout[:, rows], q[:, rows], their_k[:, keys], their_v[:, keys], out[:, rows], lse[..., rows]),
                    dlse=dlse[..., rows],
                    dsinks=of_sinks,
                    **options,
                )
                dq[:, rows].add_(of_q)
                if dsinks is not None and of_sinks is not None:
                    dsinks += of_sinks
                terms.append((keys, of_pair))
            total = arrival()
            for keys, of_pair in terms:
                for part, term in zip(total.split(sizes, -1), of_pair, strict=True):
                    part[:, keys].add_(term)
            arrival = _pass_on(total, ctx.group)
        dk, dv = (x.to(k.dtype) for x in arrival().split(sizes, -1))
        return dq.to(q.dtype), dk, dv, None if dsinks is None else dsinks.to(sinks.dtype)


def _check(q: Tensor, k: Tensor, v: Tensor, ids: Any, ranks: int, options: dict[str, Any]) -> None:
    """All that can be refused is, before anything is sent. Tensors are "bshd"."""
    if transforms_active():
        raise NotImplementedError("context_parallel_attention cannot run under a torch.func transform")
    for name, x in (options | {"segment_ids": ids}).items():
        if isinstance(x, DTensor):
            raise TypeError(f"{name} must be a plain tensor, got DTensor: call its to_local() or full_tensor()")
    if q.dtype.itemsize < 2:
        raise TypeError(f"q must have dtype float16, bfloat16, float32 or float64, got {q.dtype}")
    rows, keys, slopes = q.shape[1], k.shape[1], options["alibi_slopes"]
    if rows % 2 or keys % 2:
        raise ValueError(f"q and k must have even lengths, as shard_sequence gives, got {rows} and {keys}")
    if rows != keys and (options["causal"] or any(x is not None for x in (options["window"], slopes, ids))):
        raise ValueError(
            f"causal, window, alibi_slopes and segment_ids need q and k of one length, got {rows} and {keys}"
        )
    explain(q, k, v, **options)
    if slopes is not None and slopes.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("alibi_slopes has no gradient: detach it")
    if ids is None:
        return
    if not isinstance(ids, Tensor) or ids.dtype not in INTS:
        raise TypeError(f"segment_ids must be an int32 or int64 tensor, got {getattr(ids, 'dtype', type(ids))}")
    if ids.shape not in ((len(q), rows * ranks), (1, rows * ranks)) or ids.device != q.device:
        raise ValueError(
            f"segment_ids must cover the whole sequence, with shape ({len(q)} or 1, {rows * ranks}) on {q.device}, "
            f"got {tuple(ids.shape)} on {ids.device}"
        )


def _meaning(k: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """The options that change the result, each in one spelling."""
    checked = named_settings(k, options)[1]
    return {
        **{name: options[name] for name in ("causal", "q_lengths", "kv_lengths", "alibi_slopes", "sinks")},
        **{name: getattr(checked, name) for name in ("scale", "softcap", "dropout")},
        "window": (checked.left, checked.right),
    }


def _operand(name: str, x: Any, layout: str) -> Tensor:
    """As "bshd", and cast as `headway.attention` does under autocast."""
    if not isinstance(x, Tensor) or isinstance(x, DTensor):
        raise TypeError(f"{name} must be this rank's share, as a plain tensor, got {type(x).__name__}")
    if x.ndim != 4:
        raise ValueError(f"{name} must have 4 axes, got shape {tuple(x.shape)}")
    if torch.is_autocast_enabled(x.device.type) and x.dtype in (torch.float16, torch.bfloat16, torch.float32):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return x if layout == "bshd" else x.transpose(1, 2)  # type: ignore[no-any-return]


@torch.compiler.disable
def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    segment_ids: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    dropout_seed: Tensor | None = None,
    layout: str = "bshd",
    return_lse: bool = False,
    deterministic: bool | None = None,
    backend: str | None = None,
) -> Any:
    """`headway.attention` over a sequence that `shard_sequence` has dealt to the ranks of `group`.

    q, k, v and the results are this rank's shares. Every rank must make the call, and its backward, with the same
    shapes and options, or all get an error. The options speak of the whole sequence, as they would in one process.
    `segment_ids`, ints `[B or 1, whole length]`, lets a row see only the keys that have its id. The gradient of `sinks`
    is this rank's term of a sum over the ranks, as any parameter's is.
    """
    options: dict[str, Any] = {
        "causal": causal,
        "window": window,
        "q_lengths": q_lengths,
        "kv_lengths": kv_lengths,
        "scale": scale,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "dropout": dropout,
        "dropout_seed": dropout_seed,
        "deterministic": deterministic,
        "backend": backend,
    }
    rank, ranks = place_in(group)
    with agreeing("context_parallel_attention", group, q) as shared:
        if layout not in ("bshd", "bhsd"):
            raise ValueError(f"layout must be 'bshd' or 'bhsd', got {layout!r}")
        check_flag("return_lse", return_lse)
        q, k, v = _operand("q", q, layout), _operand("k", k, layout), _operand("v", v, layout)
        _check(q, k, v, segment_ids, ranks, options)
        shared.update(q=q, k=k, v=v, segment_ids=segment_ids, **_meaning(k, options))
        # A rank with no backward would leave the others waiting in theirs.
        learned = any(x is not None and x.requires_grad for x in (q, k, v, sinks))
        shared["requires_grad"] = learned and torch.is_grad_enabled()
    if dropout and dropout_seed is None:
        options["dropout_seed"] = torch.randint(2**63 - 1, (1,), device=q.device)
    options["segment_ids"], sizes = segment_ids, (q.shape[1] // 2, k.shape[1] // 2)
    steps = [blocks(rank, (rank - step) % ranks, ranks, sizes, options) for step in range(ranks)]
    out, lse = _Ring.apply(q, k, v, sinks, steps, group)
    out = out if layout == "bshd" else out.transpose(1, 2)
    return (out, lse) if return_lse else out
