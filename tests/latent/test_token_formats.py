"""The tokens of DeepSeek-V3.2, V4 and V4.1, against their bytes as NumPy lays them out."""

import ml_dtypes
import numpy as np
import pytest
import torch

import headway
from tests.latent.harness import DEVICE, HALF, TOKEN_WIDTHS, ints, normal, same_bits
from tests.latent.lists import Source, Sparse, draw_source

every_format = pytest.mark.parametrize(("format", "width"), TOKEN_WIDTHS.items())
appenders = pytest.mark.parametrize("backend", ["triton", "reference"])


def awkward(width):
    """Blocks of every size, and some whose largest value lies at or just over a scale's limit."""
    x = normal(3, 4, width, dtype=torch.float32)
    x *= 2.0 ** (normal(3, 4, width // 32, dtype=torch.float32, seed=1) * 8).round().repeat_interleave(32, -1)
    x[0, :3] = 0
    x[0, 1, 0], x[0, 1, 128], x[0, 1, 256], x[0, 2, :8] = 448, 448.0001, -7, 1e-6
    x[0, 1, -2], x[0, 1, -1] = 1 + 2**-8, 1 + 3 * 2**-8
    return x


def defined(x, format):
    """The cache's bytes, and the values that they stand for."""
    coded, block = {"fp8_blocks": (512, 128), "fp8_v4": (448, 64), "mxfp8": (512, 32)}[format]
    x = x.cpu().numpy()
    blocks, tail = x[..., :coded].reshape(3, 4, -1, block).astype(np.float64), x[..., coded:].astype(ml_dtypes.bfloat16)
    scales = 2.0 ** np.ceil(np.log2(np.maximum(np.abs(blocks).max(-1) / 448, 1e-4)))
    codes = (blocks / scales[..., None]).astype(np.float32).astype(ml_dtypes.float8_e4m3fn)
    values = [(codes.astype(np.float64) * scales[..., None]).reshape(3, 4, -1), tail.astype(np.float64)]
    stored = scales.astype("<f4" if format == "fp8_blocks" else ml_dtypes.float8_e8m0fnu)
    pages = []
    for page in zip(codes, stored, tail, strict=True):
        tokens = [[field.tobytes() for field in token] for token in zip(*page, strict=True)]
        if format == "fp8_v4":
            pages += [c + t for c, _, t in tokens] + [s + b"\0" for _, s, _ in tokens]
        else:
            pages += [c + s + t for c, s, t in tokens]
    return b"".join(pages), np.concatenate(values, -1)


@every_format
def test_the_bytes_are_flashmlas(format, width):
    x = awkward(width)
    (data, scale), (expected, values) = headway.quantize_latents(x, format), defined(x, format)
    size = {"fp8_blocks": 656, "fp8_v4": 584, "mxfp8": 528}[format]
    assert (data.shape, data.dtype, scale) == ((3, 4, size), torch.uint8, None)
    assert data.cpu().numpy().tobytes() == expected
    for view in (data, data.view(torch.float8_e4m3fn)):
        assert np.array_equal(headway.dequantize_latents(view, None, torch.float64).cpu(), values)


@every_format
def test_an_infinity_saturates_and_nan_stays_where_it_is(format, width):
    x = torch.ones(1, 2, width, device=DEVICE)
    x[0, 0, 0], x[0, 1, 0], x[0, 1, -1] = -torch.inf, torch.nan, torch.nan
    values = headway.dequantize_latents(*headway.quantize_latents(x, format), torch.float32)
    assert values[0, 0, 0] == -448 * 2.0**119 and torch.equal(values.isnan(), x.isnan())
    assert headway.dequantize_latents(*headway.quantize_latents(x[:0], format), HALF).shape == (0, 2, width)


@appenders
@every_format
@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_append_gives_the_bits_of_quantize_in_its_slots_and_no_others(backend, format, width, paired):
    x, old = awkward(width), normal(3, 4, width, dtype=torch.float32, seed=3)
    x[2, 0, 0], x[2, 0, 200], x[2, 1, -1], x[2, 2, -1] = torch.inf, -torch.nan, torch.nan, 3.4e38
    slots, before = ints([11, 10, 9, 8, -1, 6, 5, -2, 3, 2, 1, 0]), headway.quantize_latents(old, format)[0]
    memory = torch.full((3, before[0].numel() + 32), 0x55, dtype=torch.uint8, device=DEVICE)  # with padded pages
    cache, new = memory[:, :-32].view(before.shape).copy_(before), x.flatten(0, 1)
    old.view(12, width)[slots[slots >= 0]] = new[slots >= 0]
    if paired and format != "mxfp8":
        new = [part.contiguous() for part in new.split(width - 64, -1)]
    headway.append_latents(cache.view(torch.float8_e4m3fn) if paired else cache, new, slots, backend=backend)
    assert same_bits(cache, headway.quantize_latents(old, format)[0]) and (memory[:, -32:] == 0x55).all()


@appenders
def test_scales_need_not_be_powers_of_two(backend):
    x = draw_source((2,), 40, "fp8_blocks")
    x.cache[..., 512:528].view(torch.float32).mul_(normal(25, 6, 4).abs() + 0.1)
    values = headway.dequantize_latents(x.cache, None, torch.float32).flatten(0, 1)
    assert not torch.equal(values.nan_to_num(), x.values.nan_to_num())
    Sparse(Source(x.cache, x.indices, None, None, values)).check(backend)


@appenders
def test_pages_of_an_odd_size_are_read(backend):
    Sparse(draw_source((2,), 9, "fp8_v4", 512, (5, 3))).check(backend)


def test_a_cache_whose_scales_are_not_aligned_is_left_to_the_reference():
    x = draw_source((2,), 9, "fp8_blocks")
    x.cache = torch.nn.functional.pad(x.cache, (1, 0))[..., 1:]
    Sparse(x).check("reference")
    with pytest.raises(ValueError, match="every row of cache must begin on a multiple of 4 bytes"):
        Sparse(x).attend("triton")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_key_beyond_float16_gives_nan_in_the_kernel():
    cache = headway.quantize_latents(torch.tensor([[1e5] + [1.0] * 575, [1.0] * 576], device=DEVICE), "fp8_blocks")[0]
    q = -torch.ones(2, 1, 576, dtype=torch.float16, device=DEVICE)
    out = headway.sparse_mla(q, cache, ints([[0, 1], [1, -1]]), scale=1.0, backend="triton")
    assert out[0].isnan().all() and (out[1] == 1).all()
