"""Attention with a score function, by running that function under `torch.vmap` on the whole matrix of scores."""

import torch

import headway
from headway.testing.accuracy import Standard, full_precision
from tests.dense.harness import DEVICE, differentiate, visibility


class _Rounded(torch.autograd.Function):
    """A value that is stored in `dtype`, and so is its gradient."""

    @staticmethod
    def forward(ctx, x, dtype):
        ctx.dtype = dtype
        return x.to(dtype).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.dtype).to(gradient.dtype), None


def modified(score_mod, s, seen, first_row=0):
    """The function meets only the pairs that are seen, so its indices need be in range nowhere else."""
    b, h, i, j = (at.int() for at in seen.expand_as(s).nonzero(as_tuple=True))
    scores = torch.vmap(score_mod)(s[b, h, i, j], b, h, i + first_row, j).to(s.dtype)
    return torch.full_like(s, -torch.inf).index_put((b, h, i, j), scores)


def definition(make, dtype, narrow, q, k, v, *, softcap=None, bias=None, mask=None, sinks=None, band=None, **tensors):
    """Matmul, softmax, matmul in `dtype`, with each step's result rounded to `narrow`."""

    def rounded(x):
        return _Rounded.apply(x, narrow)

    group, (rows, keys) = q.shape[2] // k.shape[2], (torch.arange(x.shape[1], device=DEVICE) for x in (q, k))
    q, k, v = (x.to(dtype).transpose(1, 2).repeat_interleave(n, 1) for x, n in ((q, 1), (k, group), (v, group)))
    s, seen = (
        rounded(rounded(q @ k.mT) * q.shape[-1] ** -0.5),
        visibility(len(rows), len(keys), **band)(rows[:, None], keys),
    )
    s = s if softcap is None else rounded(softcap * (s / softcap).tanh())
    if bias is not None:
        s, seen = rounded(s + bias.to(dtype).clamp(min=-1e4)), seen & (bias > torch.finfo(bias.dtype).min)
    tensors = {name: x.to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}
    s = rounded(modified(make(**tensors), s, seen if mask is None else seen & mask))
    if sinks is not None:
        s = torch.cat([s, sinks.to(dtype)[:, None, None].expand(*s.shape[:3], 1)], -1)
    live = (s != -torch.inf).any(-1, keepdim=True)
    s = s.where(live, 0)
    out = rounded(s.softmax(-1)[..., : len(keys)] * live) @ v
    return out.transpose(1, 2), s.logsumexp(-1).where(live[..., 0], -torch.inf)


def failures(results, make, problem, tensors=None, **options):
    """`make(**tensors)` gives the function. Those of floats have gradients, as do a bias and sinks."""
    given = (tensors or {}) | {name: options.pop(name) for name in ("bias", "sinks", "mask") if name in options}
    learned = {name: x for name, x in given.items() if x.is_floating_point()}
    fixed = {name: x for name, x in given.items() if name not in learned} | {"softcap": options.pop("softcap", None)}
    band = {name: x for name, x in options.items() if name != "deterministic"}

    def compute(dtype, narrow):
        def function(*qkv, **leaves):
            out, lse = definition(make, dtype, narrow, *qkv, **leaves, **fixed, band=band)
            return out + sum(0 * x.sum() for x in (*qkv, *leaves.values())).nan_to_num(), lse  # each has a gradient

        wide = {name: x if name == "bias" else x.to(dtype) for name, x in learned.items()}
        return differentiate(function, *(x.to(dtype) for x in problem), **wide)

    with full_precision():
        truth, baseline = compute(torch.float64, torch.float64), compute(torch.float32, problem[0].dtype)
    verdicts = {
        name: Standard(truth[name].double(), [baseline[name].to(x.dtype)], x.dtype, gradient=name[0] == "d").judge(x)
        for name, x in results.items()
    }
    return {name: verdict for name, verdict in verdicts.items() if not verdict.ok}


def run(backend, make, problem, tensors=None, attend=headway.attention, **options):
    tensors = tensors or {}
    learned = {name: x for name, x in tensors.items() if x.is_floating_point()}
    learned |= {name: options.pop(name) for name in ("bias", "sinks") if name in options}

    def function(*qkv, **leaves):
        score_mod = make(**tensors | {name: leaves.pop(name) for name in tensors if name in leaves})
        return attend(*qkv, score_mod=score_mod, return_lse=True, backend=backend, **leaves, **options)

    return differentiate(function, *problem, **learned)


def check(backend, make, problem, tensors=None, attend=headway.attention, **options):
    results = run(backend, make, problem, tensors, attend, **options)
    assert not failures(results, make, problem, tensors, **options)
    return results
