"""The accuracy rule, which the tests and the benchmark share.

Against float64 on the same inputs, a result's largest error may be twice its baseline's (three times for a gradient),
plus 1e-5. A baseline is what careful low-precision arithmetic gives, so the limit follows the inputs: no fixed
tolerance both passes peaked rows and fails an output of zeros over a long sequence.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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


class _Rows(NamedTuple):
    """Some rows of a problem. `distances` are ALiBi's times its slopes, and `keep` multiplies the probabilities."""

    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor | None
    dlse: Tensor
    seen: Tensor
    scale: float
    softcap: float | None
    bias: Tensor | None
    distances: Tensor | None
    sinks: Tensor | None
    keep: Tensor | float
    dtype: torch.dtype
    out_dtype: torch.dtype


def _rounder(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda x: x.to(dtype).float()


def _scores(x: _Rows, s: Tensor, rounded: Callable[[Tensor], Tensor] = lambda s: s) -> tuple[Tensor, Tensor | float]:
    """From scaled products: the scores, and the cap's derivative."""
    gain: Tensor | float = 1.0
    if x.softcap is not None:
        s = (s / x.softcap).tanh()
        s, gain = rounded(s * x.softcap), 1 - s * s
    if x.bias is not None:
        s = rounded(s + x.bias.to(s.dtype))
    return s if x.distances is None else rounded(s - x.distances.to(s.dtype)), gain


def _softmax(x: _Rows, s: Tensor) -> tuple[Tensor, Tensor]:
    """Probabilities and LSE. A row that sees nothing gets 0 and -inf, and passes no gradient."""
    keys, s = s.shape[-1], s.masked_fill(~x.seen, -torch.inf)
    if x.sinks is not None:
        s = torch.cat([s, x.sinks.to(s.dtype)[:, None, None].expand(*s.shape[:-1], 1)], -1)
    live = (s != -torch.inf).any(-1, keepdim=True)
    s = s.masked_fill(~live, 0)
    return s.softmax(-1)[..., :keys] * live, s.logsumexp(-1).masked_fill(~live[..., 0], -torch.inf)


def _truth(x: _Rows) -> Results:
    given = {name: getattr(x, name) for name in ("q", "k", "v", "bias", "sinks")}
    with torch.enable_grad():
        leaves = {name: y.double().requires_grad_(x.dout is not None) for name, y in given.items() if y is not None}
        x = x._replace(**leaves)
        p, lse = _softmax(x, _scores(x, x.q @ x.k.mT * x.scale)[0])
        out = p * x.keep @ x.v
    results = {"out": out.detach(), "lse": lse.detach()}
    if x.dout is not None:
        with warnings.catch_warnings():  # PyTorch tells of the context that it gives to autograd's new thread
            warnings.filterwarnings("ignore", "Attempting to run cuBLAS")
            grads = torch.autograd.grad((out, lse), list(leaves.values()), (x.dout.double(), x.dlse.double()))
        results |= zip((f"d{name}" for name in leaves), grads, strict=True)
    return results


def _learned(x: _Rows, ds: Tensor, lse: Tensor, delta: Tensor) -> Results:
    results = {} if x.bias is None else {"dbias": ds.sum_to_size(x.bias.shape)}
    if x.sinks is not None:
        results["dsinks"] = -((x.sinks.float()[:, None] - lse).exp() * delta).nan_to_num().sum((0, 2))
    return results


def _plain(x: _Rows) -> Results:
    """Matmul, softmax, matmul, each rounded to the inputs' dtype."""
    rounded = _rounder(x.dtype)
    q, k, v = x.q.float(), x.k.float(), x.v.float()
    s, gain = _scores(x, rounded(rounded(q @ k.mT) * x.scale), rounded)
    p, lse = _softmax(x, s)
    p = rounded(p)
    results = {"out": rounded(p * x.keep) @ v, "lse": lse}
    if x.dout is not None:
        dp = rounded(rounded(x.dout.float() @ v.mT) * x.keep)
        delta = (p * dp).sum(-1) - x.dlse
        ds = rounded(p * (dp - delta[..., None]))
        results |= _learned(x, ds, lse, delta)
        ds = rounded(ds * gain * x.scale)
        results |= {"dq": ds @ k, "dk": ds.mT @ q, "dv": rounded(p * x.keep).mT @ x.dout.float()}
    return results


def _fused(x: _Rows) -> Results:
    """Float32, but with P, dS and O rounded, and delta taken from the rounded O, as any fused kernel must."""
    rounded = _rounder(x.dtype)
    q, k, v = x.q.float(), x.k.float(), x.v.float()
    s, gain = _scores(x, q @ k.mT * x.scale)
    p, lse = _softmax(x, s)
    # Over many keys all probabilities would round to 0 in fp8, and allow any error. So a row's largest is made 256.
    unit = p.amax(-1, keepdim=True).clamp(min=1e-30) / 256 if x.dtype.itemsize == 1 and p.shape[-1] else 1.0
    kept = rounded(p / unit) * unit * x.keep if x.dtype.itemsize == 1 else rounded(p * x.keep)
    results = {"out": (kept @ v).to(x.out_dtype).float(), "lse": lse}
    if x.dout is not None:
        delta = (results["out"] * x.dout).sum(-1) - x.dlse
        ds = p * (x.dout.float() @ v.mT * x.keep - delta[..., None])
        results |= _learned(x, rounded(ds), lse, delta)
        ds = rounded(ds * gain)
        results |= {"dq": ds @ k * x.scale, "dk": ds.mT @ q * x.scale, "dv": rounded(p * x.keep).mT @ x.dout.float()}
    return results


def attention_standards(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Callable[[Tensor, Tensor], Tensor],
    *,
    scale: float | None = None,
    dout: Tensor | None = None,
    dlse: Tensor | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    alibi: Callable[[Tensor, Tensor], Tensor] | None = None,
    sinks: Tensor | None = None,
    keep: Callable[[Tensor, Tensor], Tensor] | None = None,
    descales: Sequence[Tensor | None] = (None, None, None),
    out_dtype: torch.dtype | None = None,
    from_dbias: Mapping[str, Callable[[Tensor], Tensor]] = {},
) -> dict[str, Standard]:
    """Standards for "out" and "lse", and with `dout` for "dq", "dk", "dv" and any "dbias" and "dsinks".

    Tensors are `[B, H, L, D]`, and k and v may have fewer heads. `seen(rows, keys)` takes indices `[n, 1]` and `[Lk]`,
    and gives bools that broadcast to `[B, H, n, Lk]`. In the same way `alibi` gives what each score loses, and `keep`
    dropout's factor for each weight. `descales` are those of q, k and v. `from_dbias` adds the gradients of what the
    bias was made from. Rows go in pieces, so memory is linear in length.
    """
    (batch, heads, q_len, dim), dtype = q.shape, q.dtype
    kv_len, group = k.shape[2], heads // k.shape[1]
    scale = dim**-0.5 if scale is None else scale
    out_dtype = out_dtype or (torch.bfloat16 if dtype.itemsize == 1 else dtype)

    def by_head(x: Tensor, descale: Tensor | None) -> Tensor:
        x = (x.double() if dtype.itemsize == 1 else x.detach()).repeat_interleave(heads // x.shape[1], 1)
        if descale is None:
            return x
        return x * descale.expand(batch, heads // group).repeat_interleave(group, 1)[..., None, None]

    q, k, v = map(by_head, (q, k, v), descales)
    dlse = q.new_zeros(q.shape[:3], dtype=torch.float32) if dlse is None else dlse
    rows, keys = torch.arange(q_len, device=q.device)[:, None], torch.arange(kv_len, device=q.device)
    step = max(1, 2**26 // max(1, batch * heads * kv_len))
    whole_bias = None if bias is None else bias.detach()[(None,) * (4 - bias.ndim)]
    by_rows = {"out", "lse", "dq"} | ({"dbias"} if whole_bias is not None and whole_bias.shape[2] != 1 else set())

    def cut(at: slice) -> _Rows:
        visible, own_bias = seen(rows[at], keys).expand(batch, heads, len(rows[at]), kv_len), whole_bias
        if own_bias is not None:
            own_bias = own_bias[:, :, at] if "dbias" in by_rows else own_bias
            visible = visible & (own_bias > torch.finfo(own_bias.dtype).min)
        distances, factors = (
            None if alibi is None else alibi(rows[at], keys),
            1.0 if keep is None else keep(rows[at], keys),
        )
        tensors = (q[:, :, at], k, v, None if dout is None else dout[:, :, at], dlse[:, :, at], visible)
        own_sinks = None if sinks is None else sinks.detach()
        return _Rows(*tensors, scale, softcap, own_bias, distances, own_sinks, factors, dtype, out_dtype)

    def compute(method: Callable[[_Rows], Results]) -> Results:
        pieces: dict[str, list[Tensor]] = {}
        summed: Results = {}
        for start in range(0, max(q_len, 1), step):
            for name, x in method(cut(slice(start, start + step))).items():
                if name in by_rows:
                    pieces.setdefault(name, []).append(x)
                else:
                    x = x.unflatten(1, (heads // group, group)).sum(2) if name in ("dk", "dv") else x
                    summed[name] = summed.get(name, 0) + x
        results = {name: torch.cat(parts, 2) for name, parts in pieces.items()} | summed
        if "dbias" in results and bias is not None:
            results["dbias"] = results["dbias"].view(bias.shape)
            results |= {name: derive(results["dbias"]) for name, derive in from_dbias.items()}
        return results

    with full_precision(), torch.autocast(q.device.type, enabled=False):
        truth, *baselines = map(compute, (_truth, _fused) if dtype.itemsize == 1 else (_truth, _plain, _fused))
    dtypes = {"lse": torch.float32, "out": out_dtype}
    standards = {}
    for name, value in truth.items():
        rounded = [baseline[name].to(dtypes.get(name, dtype)) for baseline in baselines]
        standards[name] = Standard(value, rounded, dtypes.get(name, dtype), gradient=name.startswith("d"))
    return standards


def decoding_standards(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, causal: bool = True, window: int | None = None
) -> dict[str, Standard]:
    """For "out" `[Lq, H, Dv]` and "lse" `[H, Lq]` of one sequence, from q `[Lq, H, D]`, and k and v `[Hkv, Lk, D]`.

    A query sees at most `window` keys, with its own.
    """
    queries, length, group = len(q), k.shape[1], q.shape[1] // len(k)

    def seen(rows: Tensor, keys: Tensor) -> Tensor:
        behind = length - 1 - (queries - 1 - rows // group) * causal - keys
        return (behind >= 0) & (behind < (window or length))

    # A KV head's query heads are rows of one head, so that its keys are not copied for each.
    rows = q.unflatten(1, (len(k), group)).transpose(0, 1).flatten(1, 2)
    standards = attention_standards(rows[None], k[None], v[None], seen, scale=scale)
    for standard in standards.values():
        standard.truth = standard.truth[0].unflatten(1, (queries, group)).transpose(0, 1).flatten(1, 2)
    standards["lse"].truth = standards["lse"].truth.T
    return standards
