"""FlashAttention 4's functions, held to the accuracy rule. Their routes are version 3's, whose tests cover them."""

import collections

import pytest
import torch

from headway.compat.flash_attn_4 import TensorwiseScales, flash_attn_func, flash_attn_varlen_func
from tests.compat.harness import ints, normal
from tests.compat.sequences import Batch, bounds, pack, scatter, spelt


def test_signatures():
    scores = "softmax_scale=None causal=False window_size=(None,None) learnable_sink=None softcap=0.0 num_splits=1"
    scores += " pack_gqa=None deterministic=False score_mod=None score_mod_bwd=None mask_mod=None"
    tail = "gather_bwd_recompute_p=False gather_bwd_token_chunk=None config=None scales=None"
    assert spelt(flash_attn_func) == (
        f"q k v qv=None gather_kv_indices=None {scores} aux_tensors=None aux_scalars=None block_sparse_tensors=None"
        f" block_sparse_tensors_bwd=None return_lse=False {tail}"
    )
    assert spelt(flash_attn_varlen_func) == (
        "q k v qv=None cu_seqlens_q=None cu_seqlens_k=None max_seqlen_q=None max_seqlen_k=None min_seqlen_k=None"
        f" seqused_q=None seqused_k=None gather_kv_indices=None page_table=None {scores} block_sparse_tensors=None"
        " aux_tensors=None aux_scalars=None return_lse=False scheduler_metadata=None seqlen_k_per_split=None"
        f" disable_scheduler_metadata=False {tail}"
    )


def test_padded_with_sinks():
    batch, options = Batch([5], [7], torch.float16), {"softmax_scale": 0.3, "window_size": (2, None), "softcap": 2.0}
    batch.check_training(
        lambda q, k, v, sinks: flash_attn_func(q, k, v, causal=True, learnable_sink=sinks, **options),
        causal=True,
        sinks=normal(4, dtype=torch.float16),
        **options,
    )


def test_packed():
    batch = Batch([4, 1], [3, 6], kv_heads=1)

    def call(q, k, v):
        q, k, v = pack(q, batch.rows), pack(k, batch.keys), pack(v, batch.keys)
        return flash_attn_varlen_func(q, k, v, None, bounds(batch.rows), bounds(batch.keys), window_size=(-1, 1))

    batch.check_training(call, window_size=(None, 1))


def test_the_lse_comes_when_it_is_asked_for_or_an_input_has_a_gradient():
    q = normal(1, 2, 1, 16)
    assert flash_attn_func(q, q, q)[1] is None
    assert not flash_attn_func(q.requires_grad_(), q, q)[1].requires_grad
    assert flash_attn_func(q, q, q, return_lse=True)[1].requires_grad


@pytest.mark.parametrize("packed", [False, True])
def test_pages(packed):
    batch, sinks = Batch([1, 0, 5], [9, 2, 7], kv_heads=1), normal(4, seed=5)
    (k, table), (v, _) = (scatter(x, batch.keys, 4) for x in (batch.k, batch.v))
    q = pack(batch.q, batch.rows) if packed else batch.q
    given = (
        {"cu_seqlens_q": bounds(batch.rows), "seqlen_k_per_split": 64} if packed else {"seqused_q": ints(*batch.rows)}
    )
    given |= {"seqused_k": ints(*batch.keys), "page_table": table, "causal": True, "return_lse": True}
    batch.check(*flash_attn_varlen_func(q, k, v, learnable_sink=sinks, **given), causal=True, sinks=sinks)
    with pytest.raises(ValueError, match="learnable_sink requires a gradient, but a call with a page_table"):
        flash_attn_varlen_func(q, k, v, learnable_sink=sinks.requires_grad_(), **given)


@pytest.mark.parametrize("with_sinks", [False, True])
def test_packed_qv_over_pages(with_sinks):
    batch = Batch([1, 0, 5], [9, 2, 7], kv_heads=1)
    (k, table), (v, _) = (scatter(x, batch.keys, 4) for x in (batch.k, batch.v))
    q, qv, sinks = pack(batch.q, batch.rows), pack(batch.qv, batch.rows), normal(4, seed=5) if with_sinks else None
    given = {"cu_seqlens_q": bounds(batch.rows), "seqused_k": ints(*batch.keys), "page_table": table, "causal": True}
    out, lse = flash_attn_varlen_func(q, k, v, qv, learnable_sink=sinks, return_lse=True, **given)
    batch.check(out, lse.T, causal=True, qv=True, sinks=sinks)


def test_fp8():
    batch = Batch([3], [7], torch.float8_e4m3fn, dim=32, v_dim=32)
    scales = TensorwiseScales(q=normal(1, 2).abs(), v=normal(1, 2, seed=1).abs())
    batch.check(*flash_attn_func(batch.q, batch.k, batch.v, scales=scales, return_lse=True), descales=scales)


def test_with_qv_the_heads_are_the_last_axis_of_the_lse():
    batch = Batch([3], [7])
    out, lse = flash_attn_func(batch.q, batch.k, batch.v, batch.qv, causal=True, return_lse=True)
    batch.check(out, lse.mT, causal=True, qv=True)


@pytest.mark.parametrize("form", ["no q", "k is v"])
def test_latents_with_no_rotary_part(form):
    batch = Batch([2], [5], torch.float16, kv_heads=1, dim=512, v_dim=512)
    batch.k = batch.v
    tensors = (None, None, batch.v, batch.q) if form == "no q" else (batch.q, batch.v, batch.v)
    out, lse = flash_attn_func(*tensors, return_lse=True)
    batch.check(out, lse.mT)
    with pytest.raises(ValueError, match="q must be None beside qv"):
        flash_attn_func(batch.q, batch.v, batch.v, batch.q)


@pytest.mark.parametrize(
    "name",
    [
        *("score_mod", "score_mod_bwd", "mask_mod", "aux_tensors", "aux_scalars", "gather_kv_indices"),
        *("block_sparse_tensors", "block_sparse_tensors_bwd"),
    ],
)
def test_what_cannot_be_honoured_is_refused(name):
    with pytest.raises(NotImplementedError, match=f"honour {name}:"):
        flash_attn_func(*normal(3, 1, 2, 1, 16), **{name: [normal(1)]})


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"scales": collections.namedtuple("BlockScales", "q k")(1, 1)}, NotImplementedError, "scales .* BlockScales"),
        ({"seqlen_k_per_split": 64}, NotImplementedError, "seqlen_k_per_split"),
        ({"learnable_sink": normal(2)}, ValueError, "learnable_sink must have shape"),
        ({"seqused_k": ints(1, 1)}, ValueError, "seqused_k must have shape"),
        ({"page_table": ints([0]), "cu_seqlens_k": ints(0, 1)}, ValueError, "page_table cannot be combined"),
        ({"k": None}, TypeError, "k must be a tensor"),
        ({"num_splits": 1.5}, ValueError, "num_splits"),
    ],
)
def test_bad_input(change, error, words):
    with pytest.raises(error, match=words):
        flash_attn_varlen_func(**dict(zip("qkv", normal(3, 1, 2, 1, 16), strict=True)) | change)
