"""Masks from lists of blocks."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import headway
from tests.dense.harness import DEVICE, GPU, HALF, assert_accurate, draw, every_kernel, every_plain_kernel, ints, run


def lists_and_bools(size, rows, keys, heads=2, count=3):
    shape, generator = (1, heads, -(-rows // size), count), torch.Generator(DEVICE).manual_seed(0)
    indices = torch.randint(-1, -(-keys // size), shape, generator=generator, device=DEVICE)
    indices[0, 0, -1] = -1
    by_row = indices[:, :, ints(*range(rows)) // size]
    return indices, (by_row[..., None] == ints(*range(keys)) // size).any(-2)


@pytest.mark.parametrize("size", [64, 128, 192, 256])
def test_the_mask_is_that_of_its_lists(size):
    indices, bools = lists_and_bools(size, 450, 700)
    assert torch.equal(headway.Mask.from_blocks(indices, 450, 700, block_size=size).to_dense(), bools)


@every_plain_kernel
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("band", [{}, {"window": (150, 0), "kv_lengths": (300,), "q_offset": 100}], ids=str)
def test_attention_over_blocks(backend, size, band):
    (indices, bools), problem = lists_and_bools(size, 270, 400, count=5), draw(1, 270, 400, kv_heads=1)
    mask = headway.Mask.from_blocks(indices.int(), 270, 400, block_size=size)
    band = band and band | {"kv_lengths": ints(*band["kv_lengths"])}
    assert_accurate(run(backend, *problem, mask=mask, **band), *problem, mask=bools, **band)


@every_kernel
@pytest.mark.parametrize(
    ("size", "dim", "dtype"), [(64, 32, torch.float32), (128, 320, HALF), (64, 128, HALF)], ids=str
)
def test_beside_a_bias(backend, size, dim, dtype):
    (indices, bools), problem = lists_and_bools(size, 130, 270, 1), draw(1, 130, 270, 1, dim=dim, dtype=dtype)
    bias = {"bias": torch.randn(130, 270, device=DEVICE)}
    mask = headway.Mask.from_blocks(indices, 130, 270, block_size=size)
    assert_accurate(run(backend, *problem, mask=mask, **bias), *problem, mask=bools, **bias)


@every_plain_kernel
def test_a_block_of_64_that_is_not_listed_is_never_read(backend):
    (q, k, v, dout), indices = draw(1, 128, 256), ints([[[0, 2], [2, -1]]]).view(1, 1, 2, 2)
    for x in (k, v):
        x[:, 64:128] = x[:, 192:] = torch.nan
    results = run(backend, q, k, v, dout, mask=headway.Mask.from_blocks(indices, 128, 256, block_size=64))
    assert all(x.isfinite().all() for x in results.values())


def test_its_tables_are_in_proportion_to_its_lists():
    indices = torch.randint(4096, (1, 1, 4096, 2), device=DEVICE)
    mask = headway.Mask.from_blocks(indices, 2**18, 2**18, block_size=64)
    assert sum(x.numel() for x in tree_leaves(mask)) < 4 * indices.numel()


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
