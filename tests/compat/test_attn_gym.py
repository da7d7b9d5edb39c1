"""The masks and score functions of the `attn-gym` package, unchanged, beside PyTorch's own eager FlexAttention."""

import pytest
import torch
from torch.nn.attention import flex_attention as theirs

from headway.compat import flex_attention as ours
from tests.dense.harness import DEVICE, draw, ints

gym = pytest.importorskip("attn_gym")
masks, mods = gym.masks, gym.mods
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

HEADS, LENGTH = 2, 64
CAUSAL, OFFSETS = masks.causal.causal_mask, ints(0, 10, 40, 64)


def whole(limit, *shape):
    return torch.randint(limit, shape, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(0))


def table(*shape):
    return whole(100, *shape) / 50


ROWS = table(LENGTH, 3)


def short_vectors(score, b, h, i, j):
    return score + (ROWS[i] * ROWS[j] - 1).sum(-1) + (ROWS[i] > ROWS[j]).sum() + (ROWS[i] < 1.5).all(dim=0)


SCORE_MODS = {
    "activation": mods.generate_activation_score_mod,
    "alibi": lambda: mods.generate_alibi_bias(HEADS),
    "edges": lambda: mods.generate_graphormer_edge_bias(
        table(HEADS, 2, 5), whole(5, 1, 64, 64, 2), whole(3, 1, 64, 64)
    ),
    "distances": lambda: mods.generate_graphormer_spatial_bias(table(HEADS, 5), whole(5, 1, 64, 64)),
    "rope": lambda: mods.generate_mla_rope_score_mod(table(1, HEADS, 64, 4), table(1, 1, 64, 4), HEADS),
    "short vectors": lambda: short_vectors,
    "sandwich": lambda: mods.generate_sandwich_bias(HEADS, LENGTH, 16, DEVICE),
    "softcap": lambda: mods.generate_tanh_softcap(2),
    "quick softcap": lambda: mods.generate_tanh_softcap(2, approx=True),
}
MASK_MODS = {
    "batchify": lambda: masks.batchify.batchify_mask_mod(CAUSAL, 20),
    "block diffusion": lambda: masks.block_diffusion.generate_block_diffusion_mask(32, 4),
    "causal": lambda: CAUSAL,
    "dilated": lambda: masks.dilated_sliding_window.generate_dilated_sliding_window(9, 3),
    "documents": lambda: masks.document_mask.generate_doc_mask_mod(CAUSAL, OFFSETS),
    "packed": lambda: masks.document_mask.generate_packed_causal_doc_mask_mod(OFFSETS),
    "flamingo": lambda: masks.flamingo.generate_vision_cross_attention_mask_mod(ints(0, 40, 30, 64).view(2, 2), 32),
    "global": lambda: masks.global_sliding_window.generate_global_sliding_window(4, whole(9, LENGTH) == 0),
    "tree": lambda: masks.jetspec.generate_jetspec_tree_causal_mask_mod(8, whole(2, 64, 64) == 0),
    "jetspec": lambda: masks.jetspec.generate_jetspec_training_mask_mod(16, 8),
    "natten": lambda: masks.natten.generate_natten(8, 8, 3, 3),
    "tiled natten": lambda: masks.natten.generate_tiled_natten(8, 8, 3, 3, 4, 4),
    "morton natten": lambda: masks.natten.generate_morton_natten(8, 8, 3, 3),
    "prefix": lambda: masks.prefix_lm.generate_prefix_lm_mask(20),
    "shared prefix": lambda: masks.shared_prefix.generate_shared_prefix_mask_mod(OFFSETS, ints(0, 0, 0)),
    "window": lambda: masks.sliding_window.generate_sliding_window(9),
    "sta 2d": lambda: masks.sta.generate_sta_mask_mod_2d((8, 8), (6, 6), (2, 2)),
    "sta 3d": lambda: masks.sta.generate_sta_mask_mod_3d((4, 4, 4), (2, 2, 2), (2, 2, 2)),
    "spatial": lambda: masks.svg.generate_spatial_head_mask_mod(4, 6, 10, 2, True, 8),
    "temporal": lambda: masks.svg.generate_temporal_head_mask_mod(4, 6, 10, 2),
    "vsa": lambda: masks.vsa.generate_vsa_mask_mod(whole(4, 1, HEADS, 4, 2), 16),
    "vsa padding": lambda: masks.vsa.generate_vsa_padding_mask_mod(ints(16, 9, 16, 3), 16),
}


def inputs():
    return [x.transpose(1, 2) for x in draw(1, LENGTH, heads=HEADS, dtype=torch.float32)[:3]]


@pytest.mark.parametrize("name", SCORE_MODS)
def test_score_function(name):
    score_mod = SCORE_MODS[name]()
    wanted = theirs.flex_attention(*inputs(), SCORE_MODS[name.removeprefix("quick ")]())
    torch.testing.assert_close(ours.flex_attention(*inputs(), score_mod), wanted, rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", MASK_MODS)
def test_mask_made_by_either_library(name):
    arguments = MASK_MODS[name](), 1, HEADS, LENGTH, LENGTH, DEVICE
    wanted = theirs.flex_attention(*inputs(), block_mask=theirs.create_block_mask(*arguments))
    for library in (ours, theirs):
        out = ours.flex_attention(*inputs(), block_mask=library.create_block_mask(*arguments))
        torch.testing.assert_close(out, wanted, rtol=0, atol=2e-5)
