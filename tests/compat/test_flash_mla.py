import pytest
import torch

from headway.compat.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache, get_mla_metadata
from headway.decode.latent import ops
from tests.latent.harness import HALF, SCALE, Case, draw, ints, normal
from tests.latent.lists import Sparse, draw_source, wrong_tokens


def call(case, **options):
    metadata = get_mla_metadata(case.lengths, 32, 1)
    cache, table = case.cache[:, :, None], case.options["block_table"]
    return flash_mla_with_kvcache(case.q, cache, table, case.lengths, 512, *metadata, **options)


def test_it_is_not_causal_by_default_and_scales_by_the_width():
    case = draw([100, 7], queries=2)
    case.judge(*call(case), scale=576**-0.5, causal=False)


def test_an_empty_row_has_flashmlas_lse():
    case = draw([100, 0, 1], queries=2)
    out, lse = call(case, causal=True, softmax_scale=0.07)
    assert lse[1].isposinf().all() and lse[2, :, 0].isposinf().all()
    case.judge(out, torch.where(lse.isposinf(), -lse, lse), scale=0.07)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"is_fp8_kvcache": True}, "is_fp8_kvcache is True, but k_cache is"),
        ({"attn_sink": normal(16)}, "attn_sink .* needs indices"),
        ({"topk_length": ints([1])}, "topk_length .* needs indices"),
        ({"indices": ints([0])}, "indices must have shape"),
        ({"indices": ints([[[0]]]), "causal": True}, "causal must be False"),
        ({"indices": ints([[[0]]]), "attn_sink": normal(3).float()}, "attn_sink must have shape"),
        ({"indices": ints([[[0]]]), "topk_length": ints([1, 1])}, "topk_length must have shape"),
        ({"indices": ints([[[0]]]), "extra_topk_length": ints([1])}, "extra_topk_length needs extra_k_cache"),
        ({"indices": ints([[[0]]]), "extra_k_cache": normal(1, 4, 1, 576)}, "extra_indices_in_kvcache must be a"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call(draw([3]), **options)


def test_dense_decoding_needs_its_lengths():
    with pytest.raises(ValueError, match="cache_seqlens are required"):
        flash_mla_with_kvcache(normal(1, 1, 2, 576), normal(1, 4, 1, 576), ints([[0]]), None, 512, None)


@pytest.fixture(params=["triton", "reference"])
def either_backend(request, monkeypatch):
    """The drop-in has no argument for one."""
    prepare = ops._prepare
    monkeypatch.setattr(ops, "_prepare", lambda _, *rest: prepare(request.param, *rest))


def judge_sparse(case, out, lse):
    """The output has the sinks, and the LSE has not. Head 0's sink is +inf, and the first token has no keys."""
    assert lse.mT.flatten(0, -2)[0].isposinf().all() and not out[..., 0, :].any()
    lse, keys = lse.where(~lse.isposinf(), -torch.inf), case.keys()
    assert all(name == "out" for _, name in wrong_tokens(case.q, keys, out, lse))
    others = wrong_tokens(case.q[..., 1:, :], keys, out[..., 1:, :], lse[..., 1:, :], sinks=case.sinks[1:])
    assert all(name == "lse" for _, name in others) and others


def sinks():
    return torch.tensor([torch.inf, -torch.inf, 2.0, 5.0]).to(normal(1).device)


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("invariant", [False, True])
def test_sparse_decoding_over_two_caches(invariant):
    window = draw_source((2, 2), 40, "fp8_v4", 512, counts=[0, 0, 35, 35])
    extra = draw_source((2, 2), 70, "fp8_v4", 512, (30, 2), counts=[0, 0, 69, 69], seed=1)
    case, out = Sparse(window, extra, sinks=sinks()), normal(2, 2, 4, 512)
    options = {"indices": window.indices, "topk_length": window.counts[:, 0], "attn_sink": case.sinks, "out": out}
    options |= {"extra_k_cache": extra.cache[:, :, None].view(torch.int8), "enable_batch_invariant": invariant}
    options |= {"extra_indices_in_kvcache": extra.indices, "extra_topk_length": extra.counts[:, 0]}
    cache = window.cache[:, :, None].view(torch.float8_e4m3fn)
    results = flash_mla_with_kvcache(case.q, cache, None, None, 512, *get_mla_metadata(), SCALE, False, True, **options)
    assert results[0] is out
    judge_sparse(case, *results)


@pytest.mark.usefixtures("either_backend")
def test_sparse_prefill():
    source = draw_source((3,), 130, pages=(150,), counts=[0, 130, 7])
    case, indices = Sparse(source, sinks=sinks()), source.indices.where(source.indices >= 0, 150)[:, None]
    out, peaks, lse = flash_mla_sparse_fwd(
        case.q, source.cache[:, None], indices, SCALE, 512, case.sinks, source.counts
    )
    assert peaks.shape == lse.shape == (3, 4) and peaks[0].isneginf().all()
    judge_sparse(case, out, lse.T)
    for token, keys in list(enumerate(case.keys()))[1:]:
        torch.testing.assert_close(peaks[token], (case.q[token].double() @ keys.double().T * SCALE).amax(1).float())


def test_sparse_prefill_compiles():
    source = draw_source((3,), 9, pages=(20,))
    case = Sparse(source)
    compiled = torch.compile(flash_mla_sparse_fwd, fullgraph=True, backend="aot_eager")
    out, _, lse = compiled(case.q, source.cache[:, None], source.indices[:, None], SCALE)
    assert not case.wrong(out, lse.T)


def test_dense_decoding_reads_a_cache_that_holds_its_scales():
    case, out = draw([100, 7], "fp8_blocks"), normal(2, 1, 16, 512)
    case.judge(out, call(case, is_fp8_kvcache=True, softmax_scale=SCALE, out=out)[1])


@pytest.mark.parametrize("kv_heads", [2, 3, 8])
def test_each_key_head_serves_its_group_of_query_heads(kv_heads):
    lengths, table = ints([100, 7]), ints([[2, 0], [1, -1]])
    q, cache = normal(2, 2, 4 * kv_heads, 576), normal(3, 64, kv_heads, 576, seed=1)
    out, lse = flash_mla_with_kvcache(q, cache, table, lengths, 512, *get_mla_metadata(), causal=True)
    for head, keys in enumerate(cache.unbind(2)):
        group = slice(4 * head, 4 * head + 4)
        case = Case(q[:, :, group], keys, lengths, [torch.cat([keys[2], keys[0, :36]]), keys[1, :7]], {})
        case.judge(out[:, :, group], lse[:, group], scale=576**-0.5)


@pytest.mark.parametrize(
    ("kv_heads", "dtype", "words"),
    [
        (3, HALF, "q's 16 heads must be a multiple of the 3 heads of k_cache"),
        (1, torch.uint8, r"^(?!.*mxfp4).*\.view\(torch.float8_e4m3fn\) to headway.mla_decode"),
        (1, torch.float8_e4m3fn, "headway.mla_decode, with its cache_scale"),
    ],
)
def test_a_cache_that_it_cannot_read_is_refused(kv_heads, dtype, words):
    cache = normal(1, 64, kv_heads, 576, dtype=dtype)
    with pytest.raises((TypeError, ValueError), match=words):
        flash_mla_with_kvcache(normal(1, 1, 16, 576), cache, ints([[0]]), ints([3]), 512, *get_mla_metadata())


def test_a_query_that_is_no_tensor_is_named():
    with pytest.raises(TypeError, match="q must be a tensor"):
        flash_mla_with_kvcache([], torch.zeros(1, 64, 1, 576), None, None, 512, get_mla_metadata()[0])
