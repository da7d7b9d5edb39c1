import pytest
import torch

from headway.compat.flash_mla import flash_mla_with_kvcache, get_mla_metadata
from tests.latent.harness import HALF, Case, draw, ints, normal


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
    "option", [{"is_fp8_kvcache": True}, {"indices": torch.zeros(1)}, {"attn_sink": torch.zeros(1)}]
)
def test_sparse_options_are_refused(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        call(draw([3]), **option)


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
