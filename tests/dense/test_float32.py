"""Float32 on the tensor cores, as products of bfloat16 pieces."""

import pytest
import torch

import headway
from tests.dense.harness import DEVICE, check, check_packed, draw, every_kernel, ints, on_hopper, run

F32 = torch.float32


@every_kernel
@pytest.mark.parametrize(("dim", "v_dim"), [(7, 7), (64, 64), (72, 40), (128, 128)])
def test_head_sizes_and_lengths(backend, dim, v_dim):
    problem = draw(2, 150, 170, heads=2, kv_heads=1, dim=dim, v_dim=v_dim, dtype=F32)
    check(backend, *problem, causal=True, q_offset=20, kv_lengths=ints(170, 99), q_lengths=ints(3, 150))


@on_hopper
@pytest.mark.parametrize("splits", [1, 3])
def test_every_option(backend, splits):
    problem = draw(2, 140, heads=4, kv_heads=2, dim=32, dtype=F32)
    kernels = (f"hopper_float32_{x}/{splits}" for x in ("forward:128x64", "dkdv:64x64", "dq:64x64"))
    options = {"bias": torch.randn(4, 140, 140, device=DEVICE), "mask": torch.rand(2, 4, 140, 140, device=DEVICE) < 0.7}
    options |= {"sinks": torch.ones(4, device=DEVICE), "alibi_slopes": torch.rand(4, device=DEVICE), "softcap": 4.0}
    options |= {"dropout": 0.2, "dropout_seed": ints(5, dtype=torch.int64)[0], "window": (90, 9)}
    check(backend, *problem, torch.randn(2, 4, 140, device=DEVICE), plan="+".join(kernels), **options)


@on_hopper
def test_packed_sequences_and_documents(backend):
    problem = draw(1, 300, dim=32, dtype=F32)
    check_packed(backend, *problem, (3, 70, 70, 290), (0, 9, 20, 300), causal=True)
    ids = (torch.arange(300, device=DEVICE) // 170)[None]
    by_ranges, by_bools = (run(backend, *problem, mask=x) for x in (headway.Mask.from_segments(ids, ids), ids == ids.T))
    torch.testing.assert_close(by_ranges, by_bools)


@every_kernel
@pytest.mark.parametrize(
    "powers",
    [(120, -120, 0, 0), (-120, 120, 0, 0), (0, 0, 118, -118), (0, 0, -100, 100), ("columns", "columns", 0, 0)],
    ids=str,
)
def test_the_whole_range(backend, powers):
    """Powers of two that cancel in the scores leave every result as it was, but for its own power."""
    problem = draw(1, 70, heads=1, dim=32, dtype=F32)
    factors = [2.0**power for power in powers if power != "columns"]
    if len(factors) == 2:
        by_column = 2.0 ** torch.linspace(-100, 100, 32, device=DEVICE).round()
        factors = [by_column, 1 / by_column, *factors]
    plain, scaled = run(backend, *problem), run(backend, *(x * f for x, f in zip(problem, factors, strict=True)))
    q, k, v, dout = factors
    for name, factor in {"out": v, "lse": 1, "dq": k * v * dout, "dk": q * v * dout, "dv": dout}.items():
        torch.testing.assert_close(scaled[name] / factor, plain[name], rtol=0, atol=2e-6)


@every_kernel
def test_the_largest_and_infinite_values(backend):
    q, k, v, _ = draw(1, 5, 1, heads=1, dim=16, dtype=F32)
    v[0, 0, 0, :4] = torch.tensor([torch.finfo(F32).max, -torch.finfo(F32).max, torch.inf, torch.nan])
    out = headway.attention(q, k, v, backend=backend)
    torch.testing.assert_close(out, v.expand_as(out), rtol=0, atol=0, equal_nan=True)


@on_hopper
@pytest.mark.parametrize("dim", [32, 128])
def test_sums_that_are_settled_on_the_way(backend, dim):
    """Each of the three kernels meets over 512 keys or rows."""
    check(backend, *draw(1, 600, heads=1, dim=dim, dtype=F32), causal=True)
