"""Bad input gets an error that names it."""

import pytest
import torch

import headway
from headway.decode.paged import ops
from headway.decode.paged.plan import refusal
from headway.runtime.backends import warn_once
from headway.runtime.card import A100
from tests.dense.harness import DEVICE
from tests.paged.harness import E4M3, E5M2, draw, ints, normal
from tests.paged.test_plans import problem


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def caches(*shape, dtype=torch.float16):
    return {"k_cache": zeros(*shape, dtype=dtype), "v_cache": zeros(*shape, dtype=dtype)}


FP8_CACHES = caches(6, 4, 2, 16, dtype=E4M3)
PACKED = {"q": zeros(3, 4, 16), "cu_seqlens_q": ints([0, 1, 2, 3])}
F32, F64 = torch.float32, torch.float64


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": None}, TypeError, "q must be a tensor, got NoneType"),
        ({"kv_lengths": [1, 2, 3]}, TypeError, "kv_lengths must be a tensor, got list"),
        ({"k_descale": 0.5}, TypeError, "k_descale must be a tensor or None, got float"),
        ({"q": zeros(3, 4, 16)}, ValueError, r"q must have 4 axes, \[B, Lq, H, D\]"),
        ({"k_cache": zeros(6, 4, 16), "layout": "bhsd"}, ValueError, r"k_cache .* \[pages, Hkv, page_size, D\]"),
        ({"q": zeros(3, 1, 4, 16, dtype=torch.int8)}, TypeError, "q must have dtype"),
        ({"k_cache": zeros(6, 4, 2, 16, dtype=F32)}, TypeError, "k_cache must have dtype torch.float16 or"),
        (FP8_CACHES | {"v_cache": zeros(6, 4, 2, 16, dtype=E5M2)}, TypeError, "v_cache must have dtype"),
        ({"v_cache": zeros(5, 4, 2, 16)}, ValueError, r"v_cache must have shape \(6, 4, 2, 16\)"),
        (caches(6, 4, 2, 8), ValueError, r"k_cache must have shape \(6, 4, 2, 16\) to match q"),
        (caches(6, 4, 3, 16), ValueError, "q's 4 heads must be a multiple of the 3"),
        ({"v_cache": zeros(6, 4, 2, 513)}, ValueError, "v_cache must have a head size of 1 to 512, got 513"),
        ({"block_table": ints([[0], [1]])}, ValueError, r"block_table must have shape \(3, max_pages\), got \(2, 1\)"),
        ({"block_table": ints([0, 1, 2])}, ValueError, r"block_table must have shape \(3, max_pages\), got \(3,\)"),
        ({"block_table": zeros(3, 2)}, TypeError, "block_table must have dtype"),
        (caches(2, 4, 2, 16) | {"block_table": None}, ValueError, "3 sequences need as many pages in k_cache, got 2"),
        ({"kv_lengths": ints([1, 2])}, ValueError, r"kv_lengths must have shape \(3,\)"),
        ({"kv_lengths": ints([1, 2, 3]).to("meta")}, ValueError, "kv_lengths must be on device .*, got meta"),
        ({"q_lengths": zeros(3)}, TypeError, "q_lengths must have dtype"),
        ({"q_offset": 1.5}, TypeError, "q_offset must be an int"),
        ({"q_offset": 0, "causal": False}, ValueError, "q_offset places the diagonal"),
        ({"causal": 1}, TypeError, "causal must be a bool"),
        ({"return_lse": "yes"}, TypeError, "return_lse must be a bool"),
        ({"window": 5}, TypeError, "window must be a pair"),
        ({"window": (-1, 0)}, ValueError, r"window\[0\] must be 0 or more"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"softcap": 0.0}, ValueError, "softcap must be positive"),
        ({"alibi_slopes": zeros(2)}, ValueError, r"alibi_slopes must have shape \(4,\) or \(3, 4\)"),
        ({"sinks": zeros(4, dtype=F64)}, TypeError, "sinks must have dtype"),
        ({"v_descale": zeros(1, dtype=F32)}, ValueError, "v_descale is for fp8 .* v_cache has dtype torch.float16"),
        (FP8_CACHES | {"k_descale": zeros(1)}, TypeError, "k_descale must have dtype torch.float32"),
        (FP8_CACHES | {"k_descale": zeros(3, dtype=F32)}, ValueError, r"k_descale must broadcast to \[B, Hkv\]"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype must be"),
        ({"cu_seqlens_q": ints([0, 1, 2, 3])}, ValueError, r"q must have 3 axes, \[T, H, D\], with cu_seqlens_q"),
        ({"max_seqlen_q": 1}, ValueError, "max_seqlen_q needs cu_seqlens_q"),
        (PACKED | {"max_seqlen_q": -1}, ValueError, "max_seqlen_q must be 0 or more"),
        (PACKED | {"cu_seqlens_q": [0, 1, 2, 3]}, TypeError, "cu_seqlens_q must be a tensor"),
        (PACKED | {"cu_seqlens_q": zeros(4)}, TypeError, "cu_seqlens_q must have dtype"),
        (PACKED | {"cu_seqlens_q": ints([])}, ValueError, r"cu_seqlens_q must have shape \(sequences \+ 1,\)"),
        (PACKED | {"cu_seqlens_q": ints([0, 3])}, ValueError, r"kv_lengths must have shape \(1,\)"),
        (PACKED | {"draft_mask": zeros(3, 65, 65) > 0}, ValueError, "draft_mask must have shape .* at most 64"),
        (PACKED | {"draft_mask": zeros(3, 2, 3) > 0}, ValueError, r"draft_mask must have shape \[B, n, n\]"),
        ({"draft_mask": zeros(3, 2, 2) > 0}, ValueError, "draft_mask must have shape .* with Lq = 1"),
        ({"draft_mask": zeros(1, 1) > 0}, ValueError, r"draft_mask must have shape \(3, n, n\)"),
        ({"draft_mask": zeros(3, 1, 1)}, TypeError, "draft_mask must have dtype torch.bool"),
        ({"batch_invariant": 1}, TypeError, "batch_invariant must be a bool"),
        ({"out": 0}, TypeError, "out must be a tensor"),
        ({"out": zeros(3, 4, 16)}, ValueError, r"out must have shape \(3, 1, 4, 16\)"),
        ({"out": zeros(3, 1, 4, 64)[..., ::2]}, ValueError, r"out must have shape \(3, 1, 4, 16\)"),
        ({"out": zeros(3, 1, 4, 16, dtype=F32)}, TypeError, "out must have dtype torch.float16"),
        ({"out": zeros(1, 1, 4, 16).expand(3, -1, -1, -1)}, ValueError, "out must not be an expanded tensor"),
        ({"out": zeros(3, 1, 40).unfold(-1, 16, 8)}, ValueError, "out must not have axes that overlap"),
        ({"out": zeros(3, 1, 19).unfold(-1, 4, 1).mT}, ValueError, "out must not have axes that overlap"),
        ({"layout": "thd"}, ValueError, "layout must be"),
        ({"backend": "cuda"}, ValueError, "backend must be"),
        ({"backend": "hopper", "out_dtype": F64}, ValueError, "backend='hopper' cannot serve"),
        ({"backend": "triton", "out_dtype": F64}, ValueError, "backend='triton' cannot serve.*float64"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    good = {"q": zeros(3, 1, 4, 16), "kv_lengths": ints([1, 2, 3]), "block_table": ints([[0], [1], [2]])}
    with pytest.raises(error, match=message):
        headway.paged_attention(**good | caches(6, 4, 2, 16) | changes)


def test_the_kernel_says_what_it_cannot_serve():
    assert "sm_80 or later" in refusal(problem(), A100._replace(arch=75))
    assert "NVIDIA GPU" in refusal(problem(), None)
    assert "2 ** 30" in refusal(problem(length=2**31), A100)


def test_a_gpu_call_that_falls_to_the_reference_warns_once(monkeypatch):
    monkeypatch.setattr("headway.runtime.backends.card_of", lambda device: A100)
    warn_once.cache_clear()
    with pytest.warns(UserWarning, match="slow reference.*float64") as caught:
        call = problem(q=F64)
        names, tensors = zip(*call.extras, strict=True)
        for _ in range(2):
            assert ops._prepare.__wrapped__(call.options, False, None, True, names, *tensors).chain is None
    assert len(caught) == 1


@pytest.mark.parametrize("positions", [{}, {"window": (3, None)}, {"alibi_slopes": normal(4)}])
def test_several_queries_with_lengths_need_an_offset(positions):
    case, lengths = draw([9, 5], queries=3), ints([3, 1])
    options = {"q_lengths": lengths, "causal": not positions} | positions
    with pytest.raises(ValueError, match=r"q_offset is required with q_lengths.*kv_lengths - q_lengths"):
        case.attend(None, **options)
    case.check(None, **options, q_offset=case.lengths - lengths)
    case.check(None, q_lengths=lengths, causal=False)
    draw([9, 5]).check(None, **options)
