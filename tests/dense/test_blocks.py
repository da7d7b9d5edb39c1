"""Masks from lists of blocks."""

import pytest
import torch

import headway
from tests.dense.harness import DEVICE, GPU, assert_accurate, draw, every_kernel, ints, run


def lists_and_bools(size, rows, keys, heads=2):
    shape, generator = (1, heads, -(-rows // size), 3), torch.Generator(DEVICE).manual_seed(0)
    indices = torch.randint(-1, -(-keys // size), shape, generator=generator, device=DEVICE)
    indices[0, 0, -1] = -1
    by_row = indices[:, :, ints(*range(rows)) // size]
    return indices, (by_row[..., None] == ints(*range(keys)) // size).any(-2)


@pytest.mark.parametrize("size", [64, 128, 192, 256])
def test_the_mask_is_that_of_its_lists(size):
    indices, bools = lists_and_bools(size, 450, 700)
    assert torch.equal(headway.Mask.from_blocks(indices, 450, 700, block_size=size).to_dense(), bools)


@every_kernel
@pytest.mark.parametrize("size", [64, 128])
def test_attention_over_blocks(backend, size):
    (indices, bools), problem = lists_and_bools(size, 200, 270), draw(1, 200, 270, dim=32)
    mask = headway.Mask.from_blocks(indices.int(), 200, 270, block_size=size)
    assert_accurate(run(backend, *problem, mask=mask), *problem, mask=bools)


def test_it_is_made_inside_a_graph():
    (indices, bools), (q, k, v, _) = lists_and_bools(64, 200, 270), draw(1, 200, 270, dim=16, dtype=torch.float32)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def attend(indices):
        return headway.attention(q, k, v, mask=headway.Mask.from_blocks(indices, 200, 270, block_size=64))

    torch.testing.assert_close(attend(indices), headway.attention(q, k, v, mask=bools))


@pytest.mark.parametrize(
    ("indices", "size", "error", "message"),
    [
        (ints([[[0], [1]]]), 96, ValueError, "block_size must be a positive multiple of 64"),
        (ints([[[0]]]), 128, ValueError, r"indices must have shape \(B, H, 2, n\) to match q_len"),
        (ints([[[0], [1]]]).float(), 128, TypeError, "indices must have dtype"),
        *[(ints([[[0], [x]]]), 128, ValueError, "indices must each be -1, or one of") for x in (-2, 2) if not GPU],
    ],
)
def test_bad_input_is_named(indices, size, error, message):
    with pytest.raises(error, match=message):
        headway.Mask.from_blocks(indices, 200, 256, block_size=size)
