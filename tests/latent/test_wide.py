"""The wide kernel lets a row's level lag behind its scores, and unpacks tiles ahead of their turn."""

import pytest
import torch

import headway
from headway.decode.latent.api import attend_to_lists
from tests.dense.harness import on_hopper
from tests.latent.harness import DEVICE, GPU, SCALE, draw, normal
from tests.latent.lists import Sparse, draw_source

pytestmark = on_hopper
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def decode_whole(backend, latents, sizes, format="plain", **fp8):
    """As one part of eight tiles. A head's scores are the last value of each key, times that head's size."""
    case = draw([512], format, heads=64, dtype=latents.dtype, latents=latents, **fp8)
    case.q.zero_()
    case.q[..., 575] = sizes
    return case.check(backend, scale=1.0, batch_invariant=True)


@both_dtypes
@pytest.mark.parametrize("format", ["plain", "fp8"])
@pytest.mark.parametrize("rise", [2, 6, 400])
def test_one_key_of_one_head_rises_above_the_rest(backend, dtype, format, rise):
    """By a little, by more than float16 has room for, and by more than float32 has."""
    latents, sizes = normal(512, 576, dtype=dtype), torch.zeros(64, device=DEVICE)
    latents[:, 575], latents[300, 575], sizes[37] = 0, 1, rise
    decode_whole(backend, latents, sizes, format)


@both_dtypes
def test_scores_that_climb_at_another_rate_in_each_head(backend, dtype):
    latents = normal(512, 576, dtype=dtype)
    latents[:, 575] = torch.arange(512, device=DEVICE) / 64
    decode_whole(backend, latents, torch.linspace(-3, 3, 64, device=DEVICE))


@both_dtypes
def test_huge_equal_scores_have_equal_weights_in_every_tile(backend, dtype):
    latents = normal(512, 576, dtype=dtype)
    latents[:, 575] = 1000
    out, _ = decode_whole(backend, latents, torch.logspace(0, 4.5, 64, device=DEVICE))
    mean = latents[:, :512].float().mean(0).expand(out.shape)
    torch.testing.assert_close(out.float(), mean, rtol=torch.finfo(dtype).eps, atol=1e-5)


@both_dtypes
@pytest.mark.parametrize("format", ["plain", "fp8"])
def test_a_repeated_token_comes_back_exactly(backend, dtype, format):
    latents = normal(1, 576).to(torch.float8_e4m3fn).to(dtype).repeat(512, 1)
    latents[:, 575] = torch.arange(512, device=DEVICE) >= 128
    scale = {"scale": 1.0} if format == "fp8" else {}
    out, _ = decode_whole(backend, latents, torch.linspace(0.01, 1.2, 64, device=DEVICE), format, **scale)
    assert torch.equal(out[0, 0], latents[:1, :512].expand(64, 512))


@pytest.mark.parametrize("format", ["plain", "fp8", "mxfp4", "fp8_blocks"])
def test_a_nan_in_a_middle_tile_shows(backend, format):
    latents = normal(512, 576, dtype=torch.bfloat16)
    latents[200, 3] = torch.nan
    case = draw([512], format, heads=64, dtype=latents.dtype, latents=latents)
    assert all(x.isnan().all() for x in case.decode(backend, batch_invariant=True))


@both_dtypes
@pytest.mark.parametrize("format", ["fp8", "mxfp4", "fp8_blocks"])
def test_short_sequences_are_unpacked_while_earlier_ones_are_summed(backend, dtype, format):
    lengths = [1, 64, 0, 3, 200, 65, 2, 5, 130] * (30 if GPU else 1)
    sizes = 2.0 ** torch.randint(-2, 2, (sum(lengths), 18), generator=torch.Generator().manual_seed(0))
    latents = normal(sum(lengths), 576, dtype=dtype) * sizes.repeat_interleave(32, 1).to(DEVICE, dtype)
    draw(lengths, format, heads=40, dtype=dtype, latents=latents).check(backend)


def test_fp8_blocks_with_scales_that_are_no_powers_of_two(backend):
    case = draw([300], "fp8_blocks", "contiguous", heads=40, dtype=torch.bfloat16)
    scales = case.cache[..., 512:528].view(torch.float32)
    scales *= 1 + normal(*scales.shape, dtype=torch.float32).sigmoid()
    case.keys = [headway.dequantize_latents(case.cache[0, :300], None, torch.float32)]
    case.check(backend, batch_invariant=True)


def test_the_largest_score_of_lists_without_gaps(backend):
    tokens, top_k = 300 if GPU else 3, 256
    q, keys = normal(tokens, 64, 576, dtype=torch.bfloat16), normal(999, 576, dtype=torch.bfloat16, seed=1)
    indices = torch.randint(999, (tokens, top_k), generator=torch.Generator().manual_seed(0)).int().to(DEVICE)
    source = keys, indices, None, None
    lse, peaks = attend_to_lists(q, source, None, None, SCALE, 512, None, keys_only=True, backend=backend)[1].mT
    scores = q.double() @ keys[indices].double().mT * SCALE
    torch.testing.assert_close(peaks, scores.amax(2).float())
    torch.testing.assert_close(lse, scores.logsumexp(2).float())


@pytest.mark.parametrize("column", [5, 200, 300, 570])
def test_bf16_queries_fit_float16_wherever_their_largest_value_is(backend, column):
    """Part of q is held in registers, and the rest in shared memory."""
    case = draw([130], "fp8", heads=40, dtype=torch.bfloat16)
    case.q[..., column] = 2.0**30
    case.check(backend, scale=2.0**-30)


@both_dtypes
def test_a_row_keeps_its_bits_when_its_neighbours_scores_rise(backend, dtype):
    latents, sizes = normal(512, 576, dtype=dtype), torch.full((64,), 0.7, device=DEVICE)
    latents[:, 575] = torch.arange(512, device=DEVICE) / 200
    calm, _ = decode_whole(backend, latents, sizes)
    sizes[1::2] = 40
    assert torch.equal(decode_whole(backend, latents, sizes)[0][:, :, ::2], calm[:, :, ::2])


@pytest.mark.parametrize("scale", [0.0, -SCALE, 2.0**-140])
@pytest.mark.parametrize("format", ["plain", "fp8"])
def test_hidden_keys_stay_hidden_under_any_scale(backend, format, scale):
    draw([130, 2], format, heads=16, queries=3, dtype=torch.bfloat16).check(backend, scale=scale)
    Sparse(draw_source((3,), 150, format, 576)).check(backend, scale=scale)


@both_dtypes
def test_equal_scores_keep_equal_weights_after_small_ones(backend, dtype):
    """Up to some level the weights are found in one way, and beyond it in another."""
    latents = normal(512, 576, dtype=dtype)
    latents[:, 575], latents[:64, 575] = 1000, 0.01
    out, _ = decode_whole(backend, latents, torch.logspace(-1, 4.5, 64, device=DEVICE))
    mean = latents[64:, :512].float().mean(0).expand(out.shape)
    torch.testing.assert_close(out.float(), mean, rtol=torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize("top_k", [128, 256, 1000])
def test_the_parts_of_a_list_are_joined_with_its_sink(backend, top_k):
    Sparse(draw_source((1,), top_k, "plain", 576), sinks=normal(4)).check(backend)
