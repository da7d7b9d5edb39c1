"""The accuracy rule, which the tests and the benchmark share.

Against float64 on the same inputs, a result's largest error may be twice its baseline's (three times for a gradient),
plus 1e-5. A baseline is what careful low-precision arithmetic gives, so the limit follows the inputs: no fixed
tolerance both passes peaked rows and fails an output of zeros over a long sequence.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

Results = dict[str, Tensor]


class Verdict(NamedTuple):
    """A result's largest error, and the most that the rule allows. NaN fails."""

    error: float
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed


def _largest(x: Tensor) -> float:
    return float(x.max()) if x.numel() else 0.0


class Standard:
    """The true value of one result, and the error that its worst baseline allows."""

    def __init__(self, truth: Tensor, baselines: Iterable[Tensor], dtype: torch.dtype, *, gradient: bool) -> None:
        self.truth = truth
        one_rounding = _largest(truth.abs().nan_to_num(0, 0)) * torch.finfo(dtype).eps / 2
        # Where a baseline overflows, it says nothing about the error to expect.
        errors = [_largest((baseline.double() - truth).abs().nan_to_num(0, 0)) for baseline in baselines]
        self.allowed = (3 if gradient else 2) * max(one_rounding, *errors) + 1e-5

    def judge(self, result: Tensor) -> Verdict:
        if result.shape != self.truth.shape:
            raise ValueError(f"result has shape {tuple(result.shape)}, expected {tuple(self.truth.shape)}")
        result = result.detach().double()
        return Verdict(_largest(torch.where(result == self.truth, 0, (result - self.truth).abs())), self.allowed)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """No TF32 in float32 products."""
    before = torch.get_float32_matmul_precision()
    if before == "highest":  # setting it even to this would change the keys of Inductor's caches
        yield
        return
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _softmax(s: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """Probabilities and LSE. A row that sees nothing gets 0 and -inf, and passes no gradient."""
    live = seen.any(-1, keepdim=True)
    s = s.masked_fill(~seen, -torch.inf).masked_fill(~live, 0)
    return s.softmax(-1) * live, s.logsumexp(-1).masked_fill(~live[..., 0], -torch.inf)


def _truth(q: Tensor, k: Tensor, v: Tensor, dout: Tensor | None, dlse: Tensor, seen: Tensor, scale: float) -> Results:
    with torch.enable_grad():
        q, k, v = (x.double().requires_grad_(dout is not None) for x in (q, k, v))
        p, lse = _softmax(q @ k.mT * scale, seen)
        out = p @ v
    results = {"out": out.detach(), "lse": lse.detach()}
    if dout is not None:
        grads = torch.autograd.grad((out, lse), (q, k, v), (dout.double(), dlse.double()))
        results |= zip(("dq", "dk", "dv"), grads, strict=True)
    return results


def _plain(q: Tensor, k: Tensor, v: Tensor, dout: Tensor | None, dlse: Tensor, seen: Tensor, scale: float) -> Results:
    """Matmul, softmax, matmul, each rounded to the inputs' dtype."""
    rounded = _rounder(q.dtype)
    q, k, v = q.float(), k.float(), v.float()
    p, lse = _softmax(rounded(rounded(q @ k.mT) * scale), seen)
    p = rounded(p)
    results = {"out": p @ v, "lse": lse}
    if dout is not None:
        dp = rounded(dout.float() @ v.mT)
        ds = rounded(rounded(p * (dp - (p * dp).sum(-1, keepdim=True) + dlse[..., None])) * scale)
        results |= {"dq": ds @ k, "dk": ds.mT @ q, "dv": p.mT @ dout.float()}
    return results


def _fused(q: Tensor, k: Tensor, v: Tensor, dout: Tensor | None, dlse: Tensor, seen: Tensor, scale: float) -> Results:
    """Float32, but with P, dS and O rounded, and delta taken from the rounded O, as any fused kernel must."""
    rounded = _rounder(q.dtype)
    q, k, v = q.float(), k.float(), v.float()
    p, lse = _softmax(q @ k.mT * scale, seen)
    results = {"out": rounded(rounded(p) @ v), "lse": lse}
    if dout is not None:
        delta = (results["out"] * dout).sum(-1) - dlse
        ds = rounded(p * (dout.float() @ v.mT - delta[..., None]))
        results |= {"dq": ds @ k * scale, "dk": ds.mT @ q * scale, "dv": rounded(p).mT @ dout.float()}
    return results


def _rounder(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda x: x.to(dtype).float()


def attention_standards(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Callable[[Tensor, Tensor], Tensor],
    *,
    scale: float | None = None,
    dout: Tensor | None = None,
    dlse: Tensor | None = None,
) -> dict[str, Standard]:
    """Standards for "out" and "lse", and with `dout` for "dq", "dk" and "dv".

    Tensors are `[B, H, L, D]`, and k and v may have fewer heads. `seen(rows, keys)` takes indices `[n, 1]` and `[Lk]`,
    and gives bools that broadcast to `[B, H, n, Lk]`. Rows go in pieces, so memory is linear in length.
    """
    batch, heads, q_len, dim = q.shape
    kv_len, group = k.shape[2], heads // k.shape[1]
    scale = dim**-0.5 if scale is None else scale
    q, k, v = q.detach(), k.detach().repeat_interleave(group, 1), v.detach().repeat_interleave(group, 1)
    dlse = q.new_zeros(q.shape[:3], dtype=torch.float32) if dlse is None else dlse
    rows, keys = torch.arange(q_len, device=q.device)[:, None], torch.arange(kv_len, device=q.device)
    step = max(1, 2**26 // max(1, batch * heads * kv_len))

    def compute(method: Callable[..., Results]) -> Results:
        by_row: dict[str, list[Tensor]] = {}
        summed: Results = {}
        for start in range(0, max(q_len, 1), step):
            at = slice(start, start + step)
            visible = seen(rows[at], keys).expand(batch, heads, len(rows[at]), kv_len)
            piece = method(q[:, :, at], k, v, None if dout is None else dout[:, :, at], dlse[:, :, at], visible, scale)
            for name, x in piece.items():
                if name in ("dk", "dv"):
                    summed[name] = summed.get(name, 0) + x.unflatten(1, (heads // group, group)).sum(2)
                else:
                    by_row.setdefault(name, []).append(x)
        return {name: torch.cat(pieces, 2) for name, pieces in by_row.items()} | summed

    with full_precision(), torch.autocast(q.device.type, enabled=False):
        truth, *baselines = (compute(method) for method in (_truth, _plain, _fused))
    standards = {}
    for name, value in truth.items():
        dtype = torch.float32 if name == "lse" else q.dtype
        rounded = [baseline[name].to(dtype) for baseline in baselines]
        standards[name] = Standard(value, rounded, dtype, gradient=name.startswith("d"))
    return standards
