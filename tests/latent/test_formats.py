"""The formats against the OCP Microscaling specification and `ml_dtypes`, and appending against the formats."""

import ml_dtypes
import numpy as np
import pytest
import torch

import headway
from tests.latent.harness import DEVICE, HALF, every_format, ints, normal, same_bits

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
appenders = pytest.mark.parametrize("backend", ["triton", "reference"])


def block(*values):
    return torch.tensor([*values, *[0.0] * (32 - len(values))], device=DEVICE)


def nibbles(data):
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def awkward():
    """Rows with every finite float16, so every tie, and rows of blocks at all of float32's magnitudes."""
    halves = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.float16).float()
    halves = halves[halves.isfinite()][:: 1 if DEVICE == "cuda" else 16]
    powers = torch.arange(-146, 124, device=DEVICE).double().exp2()[:, None]
    scaled = (normal(270, 32, dtype=torch.float64) * powers).float()
    ties = torch.arange(576, device=DEVICE) % 32 / 4 * powers[::15].float().repeat_interleave(32)
    return torch.cat([torch.nn.functional.pad(halves, (0, -len(halves) % 576)), scaled.flatten(), ties]).view(-1, 576)


def test_every_code_has_the_specifications_value():
    data = torch.tensor([[low | (low + 1) << 4 for low in range(0, 16, 2)] * 2] * 256, dtype=torch.uint8)
    values = headway.dequantize_latents(data, torch.arange(256).byte()[:, None], torch.float64)
    for byte in range(255):
        assert values[byte, :16].tolist() == [sign * x * 2.0 ** (byte - 127) for sign in (1, -1) for x in E2M1]
    assert values[255].isnan().all()


def test_ties_go_to_even_and_large_values_saturate():
    data, scale = headway.quantize_latents(block(0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7.9, -7, -0.1, 0.26), "mxfp4")
    assert scale.tolist() == [127]
    assert nibbles(data)[:11].tolist() == [0, 2, 2, 4, 4, 6, 6, 7, 15, 8, 1]
    assert data[0] == 0x20


@pytest.mark.parametrize(("amax", "byte"), [(4, 127), (3.999, 126), (7.999, 127), (8, 128), (1, 125), (1e-40, 0)])
def test_a_blocks_scale(amax, byte):
    assert headway.quantize_latents(block(0, -amax), "mxfp4")[1].tolist() == [byte]


def test_mxfp4_matches_ml_dtypes():
    x = awkward()
    data, scale = (tensor.cpu() for tensor in headway.quantize_latents(x, "mxfp4"))
    blocks = x.cpu().double().numpy().reshape(-1, 18, 32)
    powers = 2.0 ** (np.floor(np.log2(np.abs(blocks).max(-1).clip(2.0**-125))) - 2)
    codes = (blocks / powers[..., None]).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
    assert np.array_equal(nibbles(data), codes.view(np.uint8).reshape(-1, 576))
    assert np.array_equal(scale.numpy().view(ml_dtypes.float8_e8m0fnu).astype(np.float64), powers)
    expected = codes.astype(np.float64) * powers[..., None]
    assert np.array_equal(headway.dequantize_latents(data, scale, torch.float64), expected.reshape(-1, 576))


def test_fp8_matches_ml_dtypes():
    x = normal(50, 576)
    data, scale = headway.quantize_latents(x, "fp8")
    assert (scale.dtype, scale.shape) == (torch.float32, (1,))
    assert scale.item() == pytest.approx(x.abs().max().item() / 448, rel=2e-7)
    expected = (x.float().cpu().numpy() / scale.cpu().numpy()).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    assert np.array_equal(data.view(torch.uint8).cpu(), expected.view(np.uint8))
    values = headway.dequantize_latents(data, scale, torch.float64).cpu()
    assert np.array_equal(values, expected.astype(np.float64) * scale.item())


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
@pytest.mark.parametrize("shape", [(3, 576), (0, 576), (2, 3, 1, 64)])
def test_zeros_stay_zeros(format, shape):
    zeros = torch.zeros(shape, dtype=HALF, device=DEVICE)
    assert torch.equal(headway.dequantize_latents(*headway.quantize_latents(zeros, format), HALF), zeros)


def test_outliers_saturate():
    x = block(torch.inf, -torch.inf, 1e30, -1000, 2)
    given = headway.dequantize_latents(*headway.quantize_latents(x, "fp8", scale=0.5), torch.float32)
    assert given[:5].tolist() == [224, -224, 224, -224, 2]
    for format, largest in (("fp8", 1e30), ("mxfp4", 6 * 2.0**125)):
        values = headway.dequantize_latents(*headway.quantize_latents(x, format), torch.float32)
        assert values[:2].tolist() == pytest.approx([largest, -largest])


def blank_cache(format, *leading):
    """A cache of a pattern that shows any stray write, and its scale."""
    if format == "plain":
        return torch.full((*leading, 576), 7, dtype=HALF, device=DEVICE), None
    data = torch.full((*leading, 576 if format == "fp8" else 288), 0x55, dtype=torch.uint8, device=DEVICE)
    if format == "fp8":
        return data.view(torch.float8_e4m3fn), torch.tensor([0.013], device=DEVICE)
    return data, torch.full((*leading, 24), 0x55, dtype=torch.uint8, device=DEVICE)


@appenders
@every_format
@pytest.mark.parametrize("paired", ["", "cache", "new", "cache and new"])
def test_append_writes_its_slots_and_no_others(backend, format, paired):
    (guarded, scale), (expected, expected_scale) = blank_cache(format, 5, 5), blank_cache(format, 25)
    new, kept = normal(6, 576), [0, 2, 5]
    if format == "plain":
        expected[[19, 5, 11]] = new[kept]
    elif format == "fp8":
        expected.view(torch.uint8)[[19, 5, 11]] = headway.quantize_latents(new, "fp8", scale=scale)[0].view(
            torch.uint8
        )[kept]
    else:
        expected[[19, 5, 11]], expected_scale[[19, 5, 11], :18] = headway.quantize_latents(new[kept], "mxfp4")
    headway.append_latents(
        guarded[1:4].split(guarded.shape[-1] * 8 // 9, -1) if "cache" in paired else guarded[1:4],
        [part.contiguous() for part in new.split(512, -1)] if "new" in paired else new,
        ints([14, -1, 0, -15, -4, 6]),
        cache_scale=scale[1:4] if format == "mxfp4" else scale,
        backend=backend,
    )
    assert same_bits(guarded.flatten(0, 1), expected)
    assert scale is None or same_bits(scale.flatten(), expected_scale.flatten())


@appenders
@pytest.mark.parametrize(("format", "fp8_scale"), [("fp8", 1.0), ("fp8", 0.013), ("mxfp4", None)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_append_gives_the_bits_of_quantize(backend, format, fp8_scale):
    x = awkward()
    x[0, 0], x[0, 40], x[0, 80] = torch.inf, -torch.inf, torch.nan
    data, scale = headway.quantize_latents(x, format, scale=fp8_scale)
    cache, cache_scale = torch.zeros_like(data), scale if format == "fp8" else torch.zeros_like(scale)
    headway.append_latents(cache, x, torch.arange(len(x), device=DEVICE), cache_scale=cache_scale, backend=backend)
    assert same_bits(cache, data) and same_bits(cache_scale, scale)
    assert headway.dequantize_latents(cache, cache_scale, torch.float32)[0, 80].isnan()
