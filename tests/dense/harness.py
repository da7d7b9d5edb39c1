"""Draw a problem, run it on a back end, and hold every result to the accuracy rule."""

import itertools

import pytest
import torch

import headway
from headway.dense import kernels
from headway.runtime.card import refusal
from headway.testing.accuracy import attention_standards

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
HOPPER = GPU and not refusal("hopper", torch.device("cuda"))
BACKENDS = ["hopper"] * (HOPPER or not GPU) + ["triton", "reference"]
SHORT = [pytest.param("hopper", id="short", marks=pytest.mark.short)] * (HOPPER or not GPU)
KERNELS = BACKENDS[:-1]
# Triton's interpreter cannot multiply bf16.
HALF = torch.bfloat16 if GPU else torch.float16

every_backend = pytest.mark.parametrize("backend", BACKENDS)
on_hopper = pytest.mark.parametrize("backend", BACKENDS[:-2])
every_kernel = pytest.mark.parametrize("backend", KERNELS)
# For calls that the short kernels can serve.
every_plain_backend = pytest.mark.parametrize("backend", SHORT + BACKENDS)
every_plain_kernel = pytest.mark.parametrize("backend", SHORT + KERNELS)


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def draw(batch=2, q_len=150, kv_len=None, heads=2, kv_heads=None, dim=64, v_dim=None, dtype=HALF, seed=0):
    """q, k, v and dout, as `[B, L, H, D]`."""
    kv_len, kv_heads, v_dim = q_len if kv_len is None else kv_len, kv_heads or heads, v_dim or dim
    generator = torch.Generator(DEVICE).manual_seed(seed)
    shapes = [(q_len, heads, dim), (kv_len, kv_heads, dim), (kv_len, kv_heads, v_dim), (q_len, heads, v_dim)]
    return [torch.randn(batch, *shape, generator=generator, device=DEVICE).to(dtype) for shape in shapes]


def visibility(q_len, kv_len, causal=False, window=None, q_offset=None, q_lengths=None, kv_lengths=None):
    """Which keys each row sees, written from the definition and sharing no code with any back end."""

    def by_entry(x):
        return x.long().view(-1, 1, 1, 1) if isinstance(x, torch.Tensor) else x

    def seen(rows, keys):
        position = rows + by_entry(kv_len - q_len if q_offset is None else q_offset)
        visible = (rows >= 0) & (keys >= 0)
        if causal:
            visible = visible & (keys <= position)
        if window is not None and window[0] is not None:
            visible = visible & (keys >= position - window[0])
        if window is not None and window[1] is not None:
            visible = visible & (keys <= position + window[1])
        if q_lengths is not None:
            visible = visible & (rows < by_entry(q_lengths))
        if kv_lengths is not None:
            visible = visible & (keys < by_entry(kv_lengths))
        return visible

    return seen


def differentiate(function, q, k, v, dout, dlse=None, **learned):
    """The results of `function(q, k, v, **learned) -> (out, lse)` and their gradients, by name."""
    leaves = {name: x.detach().requires_grad_() for name, x in ({"q": q, "k": k, "v": v} | learned).items()}
    out, lse = function(*(leaves[name] for name in "qkv"), **{name: leaves[name] for name in learned})
    used = [(x, grad) for x, grad in ((out, dout), (lse, dlse)) if grad is not None]
    gradients = torch.autograd.grad([x for x, _ in used], list(leaves.values()), [grad for _, grad in used])
    return {"out": out.detach(), "lse": lse.detach()} | {
        f"d{name}": x for name, x in zip(leaves, gradients, strict=True)
    }


def learned_of(options):
    return {name: options[name] for name in ("bias", "sinks") if options.get(name) is not None}


def run(backend, q, k, v, dout, dlse=None, **options):
    def call(*qkv, **learned):
        return headway.attention(*qkv, return_lse=True, backend=backend, **options | learned)

    return differentiate(call, q, k, v, dout, dlse, **learned_of(options))


def sums_dq_in_any_order(q, k, v, options):
    return any(kernels.KERNELS[x.kernel].sums_dq for x in headway.explain(q, k, v, **options).backward)


def recovered_keep(batch, heads, q_len, kv_len, backend="reference", **dropout):
    """Dropout's factor for each weight, `[B, H, Lq, Lk]`: with equal scores and the identity for V, the output."""
    q, k = (torch.zeros(batch, n, heads, 16, dtype=HALF, device=DEVICE) for n in (q_len, kv_len))
    parts = torch.eye(kv_len, dtype=HALF, device=DEVICE)[None, :, None].expand(batch, -1, heads, -1).split(256, -1)
    out = torch.cat([headway.attention(q, k, v, backend=backend, **dropout) for v in parts], -1)
    return (out != 0).transpose(1, 2) / (1 - dropout["dropout"])


def standards_for(q, k, v, dout, dlse=None, *, mask=None, alibi_slopes=None, keep=None, **options):
    """`mask` is plain bools. `keep` is dropout's factors, which by default are recovered from the reference."""
    band = {name: options.pop(name, None) for name in ("causal", "window", "q_offset", "q_lengths", "kv_lengths")}
    (batch, q_len, heads, _), kv_len = q.shape, k.shape[1]
    in_band = seen = visibility(q_len, kv_len, **band)
    if mask is not None:
        whole = mask.expand(batch, heads, q_len, kv_len)

        def seen(rows, keys):
            return in_band(rows, keys) & whole[:, :, rows[:, 0]]

    if alibi_slopes is not None:
        offset = torch.as_tensor(kv_len - q_len if band["q_offset"] is None else band["q_offset"], device=DEVICE)
        slopes = alibi_slopes.double().view(-1, heads, 1, 1)
        options["alibi"] = lambda rows, keys: slopes * (rows + offset.view(-1, 1, 1, 1) - keys).abs()
    dropout = {name: options.pop(name, None) for name in ("dropout", "dropout_seed")}
    if dropout["dropout"]:
        keep = recovered_keep(batch, heads, q_len, kv_len, **dropout) if keep is None else keep
        options["keep"] = lambda rows, keys: keep[:, :, rows[:, 0]]
    options["descales"] = [options.pop(f"{name}_descale", None) for name in "qkv"]
    options.pop("deterministic", None)
    options.pop("plan", None)
    q, k, v, dout = (None if x is None else x.transpose(1, 2) for x in (q, k, v, dout))
    return attention_standards(q, k, v, seen, dout=dout, dlse=dlse, **options)


def verdicts(results, *problem, **options):
    standards = standards_for(*problem, **options)
    with_heads = ("out", "dq", "dk", "dv")
    return {name: standards[name].judge(x.transpose(1, 2) if name in with_heads else x) for name, x in results.items()}


def assert_accurate(results, *problem, **options):
    failed = {name: verdict for name, verdict in verdicts(results, *problem, **options).items() if not verdict.ok}
    assert not failed, failed


def check(backend, q, k, v, dout, dlse=None, **options):
    results = run(backend, q, k, v, dout, dlse, **options)
    assert_accurate(results, q, k, v, dout, dlse, **options)
    return results


def check_packed(backend, q, k, v, dout, cu_q, cu_k, hints=None, only=None, **options):
    """A packed call on `draw(batch=1)`, judged sequence by sequence. Rows outside every sequence must be 0."""

    def call(*qkv):
        out, lse = headway.attention_varlen(
            *(x[0] for x in qkv), ints(*cu_q), ints(*cu_k), return_lse=True, backend=backend, **hints or {}, **options
        )
        return out[None], lse[None]

    results = differentiate(call, q, k, v, dout)
    bounds = zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True)
    for i, (rows, keys) in enumerate((slice(*rows), slice(*keys)) for rows, keys in bounds):
        if only is None or i in only:
            part = {name: x[:, keys if name in ("dk", "dv") else rows] for name, x in results.items()}
            part["lse"] = results["lse"][..., rows]
            own = {name: x[i : i + 1] if isinstance(x, torch.Tensor) else x for name, x in options.items()}
            assert_accurate(part, q[:, rows], k[:, keys], v[:, keys], dout[:, rows], **own)
    for name, cu in (("out", cu_q), ("dq", cu_q), ("dk", cu_k), ("dv", cu_k)):
        assert not results[name][:, : cu[0]].any() and not results[name][:, cu[-1] :].any(), name
    assert (results["lse"][..., : cu_q[0]] == -torch.inf).all() and (
        results["lse"][..., cu_q[-1] :] == -torch.inf
    ).all()
    return results
