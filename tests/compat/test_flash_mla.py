import pytest
import torch

from headway.compat.flash_mla import flash_mla_with_kvcache, get_mla_metadata
from tests.latent.harness import draw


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


def test_several_key_heads_are_refused():
    case = draw([3])
    cache = case.cache[:, :, None].expand(-1, -1, 2, -1)
    with pytest.raises(ValueError, match="k_cache must be"):
        flash_mla_with_kvcache(case.q, cache, case.options["block_table"], case.lengths, 512, *get_mla_metadata())
