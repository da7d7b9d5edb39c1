"""The FlexAttention drop-in, beside PyTorch's own unfused `flex_attention` in float64."""

import pytest
import torch
from torch.nn.attention import flex_attention as theirs

from headway.compat.flex_attention import create_block_mask, flex_attention
from tests.dense.harness import DEVICE, ints
from tests.paged.harness import normal

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")
ROWS, KEYS = 150, 200
DOCUMENTS, SLOPES = ints(*range(KEYS)) // 70, normal(4).abs() / 50


def inputs(batch=2):
    return normal(2, 4, ROWS, 16), normal(batch, 2, KEYS, 16, seed=1), normal(batch, 2, KEYS, 16, seed=2)


def sloped(score, b, h, i, j):
    return 5 * torch.tanh(score / 5) - SLOPES[h] * (i - j).abs() * (b + 1)


def documents(b, h, i, j):
    return (DOCUMENTS[i] == DOCUMENTS[j]) & (i - j >= h)


def assert_like_theirs(ours, qkv, score_mod, mask_mod, **options):
    def hidden(score, *at):
        return torch.where(mask_mod(*at), score_mod(score, *at), -torch.inf)

    truth = theirs.flex_attention(*(x.double() for x in qkv), hidden, enable_gqa=True, **options)
    torch.testing.assert_close(ours, truth, rtol=1e-5, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize("make", [create_block_mask, theirs.create_block_mask])
@pytest.mark.parametrize("size", [128, (64, 128), 48])
def test_either_librarys_mask(make, size):
    mask, qkv = make(documents, None, 4, ROWS, KEYS, DEVICE, size), inputs()
    ours = flex_attention(*qkv, sloped, mask, 0.3, True, True, {"BLOCK_M": 64})
    assert_like_theirs(ours, qkv, sloped, documents, scale=0.3, return_lse=True)


def test_auxiliary_results_and_keys_that_the_batch_shares():
    qkv, request = inputs(batch=1), theirs.AuxRequest(lse=True, max_scores=True)
    out, aux = flex_attention(*qkv, enable_gqa=True, return_aux=request)
    q, k, v = (x.expand(2, -1, -1, -1) for x in qkv)
    assert_like_theirs((out, aux.lse), (q, k, v), lambda s, *_: s, lambda b, h, i, j: i >= 0, return_lse=True)
    torch.testing.assert_close(aux.max_scores, (q @ k.repeat_interleave(2, 1).mT).amax(-1) / 4)


def test_a_block_masks_function_reads_its_tensors_as_they_are_now():
    reach, qkv = ints(9), inputs()
    mask = theirs.create_block_mask(lambda b, h, i, j: (i - j).abs() < reach[0] + b, None, None, ROWS, KEYS, DEVICE)
    for reach[0] in (9, 2):
        assert_like_theirs(flex_attention(*qkv, block_mask=mask, enable_gqa=True), qkv, lambda s, *_: s, mask.mask_mod)


@pytest.mark.parametrize("compiled", [False, True])
def test_only_listed_blocks_are_seen_and_full_ones_skip_the_function(compiled):
    torch.compiler.reset()
    counts, partial, full = ints([[1, 1, 0]])[None], *(ints([x]).expand(1, 1, 3, 4) for x in (0, 2))
    mask = theirs.BlockMask.from_kv_blocks(
        counts[0], partial, counts[0], full, 64, lambda b, h, i, j: j % 2 == 0, (ROWS, KEYS)
    )
    attend, qkv = torch.compile(flex_attention, fullgraph=True, backend="aot_eager", disable=not compiled), inputs()
    ours = attend(*qkv, sloped, mask, enable_gqa=True)
    assert_like_theirs(ours, qkv, sloped, lambda b, h, i, j: (i < 128) & ((j < 64) & (j % 2 == 0) | (j // 64 == 2)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"enable_gqa": False}, ValueError, "needs enable_gqa=True"),
        ({"key": normal(2, KEYS, 16)}, ValueError, "key must have 4 axes"),
        ({"block_mask": normal(ROWS, KEYS) > 0}, TypeError, "block_mask must be a BlockMask"),
        (
            {"block_mask": theirs.create_block_mask(documents, 1, 1, 9, 9, DEVICE)},
            ValueError,
            "block_mask was made for",
        ),
        (
            {"block_mask": theirs.create_block_mask(lambda b, h, i, j: i > j, 3, 1, ROWS, KEYS, DEVICE)},
            ValueError,
            r"block_mask was made for \[B, H\] = \(3, 1\)",
        ),
        ({"return_lse": True, "return_aux": theirs.AuxRequest()}, ValueError, "return_lse and return_aux"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        flex_attention(**dict(zip(("query", "key", "value"), inputs(), strict=True), enable_gqa=True) | changes)
