"""Each row's largest seen score, as QK-clip needs it."""

import pytest
import torch

import headway
from tests.dense.harness import DEVICE, HALF, assert_accurate, differentiate, draw, every_backend, ints, visibility
from tests.paged.harness import normal


def scores(q, k, **band):
    q, k = (x.double().transpose(1, 2) for x in (q, k))
    seen = visibility(q.shape[2], k.shape[2], **band)(ints(*range(q.shape[2]))[:, None], ints(*range(k.shape[2])))
    return (q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT / q.shape[-1] ** 0.5).where(seen, -torch.inf)


def assert_largest(largest, s):
    assert largest.dtype == torch.float32 and not largest.requires_grad
    torch.testing.assert_close(largest.double(), s.amax(-1), rtol=1e-5, atol=1e-5, equal_nan=True)


@every_backend
@pytest.mark.parametrize("rows", [70, 1])
def test_beside_the_output_and_its_gradients(backend, rows):
    problem, found = draw(2, rows, 150, heads=4, kv_heads=2, dim=32), []
    band = {"kv_lengths": ints(150, 0)} | (
        {"window": (30, 0), "q_offset": -3, "q_lengths": ints(50, 9)} if rows > 1 else {}
    )

    def attend(*qkv):
        *results, largest = headway.attention(*qkv, return_lse=True, return_max_score=True, backend=backend, **band)
        found.append(largest)
        return results

    assert_accurate(differentiate(attend, *problem), *problem, **band)
    assert_largest(found[0], scores(*problem[:2], **band))


@every_backend
def test_it_follows_the_options_but_not_the_sinks(backend):
    (q, k, v, _), bias, mask = draw(1, 20, dim=32), normal(20, 20), normal(20, 20, seed=1) > 0
    bias[3], q[0, 5, 0, 0] = torch.finfo(bias.dtype).min, torch.nan
    options = {"bias": bias, "mask": mask, "sinks": normal(2) + 50, "return_max_score": True, "backend": backend}
    s = (scores(q, k) + bias).where(mask & (bias > -1e30), -torch.inf)
    assert_largest(headway.attention(q, k, v, **options)[1], s)
    assert_largest(headway.attention(q, k, v, score_mod=lambda s, *_: -s, **options)[1], (-s).where(s != -torch.inf, s))


@pytest.mark.parametrize("backend", [None, "triton", "reference"])
def test_packed_and_fp8(backend):
    """The fp8 tensor cores would be too coarse."""
    (q, k, v), bounds = (x.to(torch.float8_e4m3fn) for x in draw(1, 30, dim=64)[:3]), ints(0, 9, 28)
    options = {"q_descale": torch.tensor(3.0, device=DEVICE), "out_dtype": HALF, "backend": backend}
    _, largest = headway.attention_varlen(q[0], k[0], v[0], bounds, bounds, return_max_score=True, **options)
    ids = ints(*[0] * 9, *[1] * 19, 2, 2)
    assert_largest(largest, 3 * scores(q, k)[0].where((ids[:, None] == ids) & (ids < 2), -torch.inf))


def test_it_compiles_whole_and_takes_only_a_bool():
    q, k, v, _ = draw(1, 9, dim=16)
    compiled = torch.compile(headway.attention, fullgraph=True, backend="aot_eager")
    assert_largest(compiled(q.requires_grad_(), k, v, return_max_score=True)[1], scores(q.detach(), k))
    with pytest.raises(TypeError, match="return_max_score must be a bool"):
        headway.attention(q, k, v, return_max_score=1)
