"""Bad input is refused before any launch, by an error that names the argument."""

import pytest
import torch

import headway
from headway.runtime.backends import warn_once
from tests.latent.harness import HALF, draw, ints, normal

Q, CACHE, LENGTHS, TABLE = normal(2, 1, 4, 576), normal(3, 8, 576), ints([3, 9]), ints([[0, 1], [1, 2]])
FP8, FP8_SCALE = headway.quantize_latents(CACHE, "fp8")
FP4, FP4_SCALE = headway.quantize_latents(CACHE, "mxfp4")
BLOCKS = headway.quantize_latents(CACHE, "fp8_blocks")[0]


def refused(*cases):
    return pytest.mark.parametrize(("change", "message"), cases, ids=[message for _, message in cases])


@refused(
    ({"cache": FP8}, "cache_scale is required.*fp8"),
    ({"cache": FP4}, "cache_scale is required.*mxfp4"),
    ({"cache_scale": FP8_SCALE}, "cache_scale was given"),
    ({"cache": FP8, "cache_scale": FP8_SCALE.double()}, "cache_scale .* float32"),
    ({"cache": FP8, "cache_scale": FP8_SCALE.expand(3)}, "cache_scale .* one value"),
    ({"cache": FP8, "cache_scale": 0.5}, "cache_scale must be a tensor"),
    ({"cache": FP4, "cache_scale": FP8_SCALE}, "cache_scale .* uint8"),
    ({"cache": FP4, "cache_scale": FP4_SCALE[..., :17]}, r"cache_scale of shape \(3, 8, 17\) is too small"),
    ({"cache": FP4, "cache_scale": FP4_SCALE.view(24, 18)[:23]}, r"cache_scale .* too small .* \(24, 18\)"),
    ({"cache": FP4, "cache_scale": FP4_SCALE.flatten()}, "cache_scale has shape"),
    ({"cache": FP8.view(torch.uint8), "cache_scale": FP8_SCALE}, r"^(?!.*mxfp4).*cache.view\(torch.float8_e4m3fn\)"),
    ({"cache": FP4[..., :256], "cache_scale": FP4_SCALE}, "cache has width 256, which is 512 values in mxfp4"),
    ({"cache": FP8[..., :288], "cache_scale": FP8_SCALE}, "cache has width 288, but q has width 576"),
    ({"cache": CACHE.float()}, "but cache is torch.float32"),
    ({"cache": CACHE.to(torch.float8_e5m2)}, "cache must be of a float dtype"),
    ({"cache": CACHE[:, :, None]}, r"cache must be \[pages"),
    ({"cache": (CACHE[..., :512], CACHE[:2, :, 512:])}, "parts of cache must agree"),
    ({"cache": CACHE.split(500, -1)}, "latent part of cache has width 500, but v_dim is 512"),
    ({"cache": CACHE.to("meta")}, "cache is on meta"),
    ({"cache": CACHE.flatten(0, 1)}, "takes kv_starts and no block_table"),
    ({"cache": CACHE[:1], "block_table": None}, "without a block_table"),
    ({"cache": CACHE.flatten(0, 1), "block_table": None, "kv_starts": ints([0])}, "kv_starts must have shape"),
    ({"kv_starts": LENGTHS}, "kv_starts is for a packed cache"),
    ({"block_table": TABLE.long()}, "block_table must be int32"),
    ({"block_table": TABLE[0]}, r"block_table must be \[batch"),
    ({"block_table": TABLE[:1]}, "q has 2 sequences, but block_table has 1 rows"),
    ({"kv_lengths": LENGTHS.float()}, "kv_lengths must be int32 or int64"),
    ({"kv_lengths": LENGTHS[:1]}, "kv_lengths must have shape"),
    ({"kv_lengths": [3, 9]}, "kv_lengths must be a tensor"),
    ({"q": Q[:, 0]}, r"q must be \[batch"),
    ({"q": Q.int()}, "q must be bfloat16"),
    ({"q": (Q, Q, Q)}, "q must be a tensor or a pair"),
    ({"q": Q.clone().requires_grad_()}, "q requires a gradient"),
    ({"v_dim": 600}, "v_dim must be between"),
    ({"v_dim": 512.0}, "v_dim must be an int"),
    ({"scale": None}, "scale must be a number"),
    ({"scale": float("nan")}, "scale must be finite"),
    ({"scale": 1e39}, "scale must be finite in float32"),
    ({"backend": "cuda"}, "backend must be None or one of"),
    ({"backend": "triton", "v_dim": 500}, "backend='triton' cannot serve this call: it needs powers of two"),
    ({"backend": "triton", "q": Q.float(), "cache": CACHE.float()}, "cannot serve .* q must be bfloat16 or float16"),
    ({"backend": "triton", "cache": CACHE.mT.contiguous().mT}, "cannot serve .* must be contiguous"),
    ({"backend": "hopper", "v_dim": 256}, "backend='hopper' cannot serve"),
    (
        {"backend": "hopper", "q": Q[:, 0], "cu_seqlens_q": ints([0, 1, 2]), "batch_invariant": True},
        "it takes no cu_seqlens_q with batch_invariant",
    ),
    ({"cu_seqlens_q": ints([0, 1, 2])}, r"q must be \[tokens, heads, width\] with cu_seqlens_q"),
    ({"q": Q[:, 0], "cu_seqlens_q": normal(3)}, "cu_seqlens_q must have dtype"),
    ({"q": Q[:, 0], "cu_seqlens_q": ints([])}, "cu_seqlens_q must have shape"),
    ({"q": Q[:, 0], "cu_seqlens_q": [0, 1, 2]}, "cu_seqlens_q must be a tensor"),
    ({"max_seqlen_q": 1}, "max_seqlen_q needs cu_seqlens_q"),
    ({"max_seqlen_q": 1.0}, "max_seqlen_q must be an int"),
    ({"sinks": normal(5)}, "sinks must have shape"),
    ({"out": Q}, "out must have shape"),
)
def test_decode(change, message):
    arguments = {"q": Q, "cache": CACHE, "kv_lengths": LENGTHS, "block_table": TABLE, "scale": 1.0}
    with pytest.raises((TypeError, ValueError), match=message):
        headway.mla_decode(**arguments | change)


@refused(
    ({"cache": FP4}, "cache_scale is required"),
    ({"new": CACHE[0, :2, :512]}, "but new has width 512"),
    ({"new": CACHE[:2]}, r"new must be \[tokens"),
    ({"new": FP8[0, :2]}, "new must be bfloat16"),
    ({"new": CACHE[0, :2].split(500, -1), "cache": CACHE.split(512, -1)}, "latent part of new has width 500"),
    ({"new": CACHE[0, :2].split(448, -1), "cache": BLOCKS}, "has width 448, but fp8_blocks needs 512"),
    ({"cache": CACHE[:1].expand(3, -1, -1)}, "cache must not be an expanded"),
    ({"cache": (CACHE[..., :512], CACHE[:, :1, 512:].expand(-1, 8, -1))}, "cache must not be an expanded tensor"),
    ({"cache": FP4, "cache_scale": FP4_SCALE[:1].expand(3, -1, -1)}, "cache_scale must not be an expanded"),
    ({"slots": LENGTHS[:1]}, "slots must have shape"),
    ({"slots": LENGTHS.float()}, "slots must be int32 or int64"),
    ({"backend": "hopper"}, "backend must be None or one of"),
)
def test_append(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        headway.append_latents(**{"cache": CACHE, "new": CACHE[0, :2], "slots": LENGTHS} | change)


@refused(
    ({"format": "int4"}, "format must be"),
    ({"format": "mxfp8"}, "width of x must be 512 for mxfp8"),
    ({"format": "fp8_v4", "x": CACHE[0, :, :512]}, r"x must be \[pages, page_size, 512\]"),
    ({"format": "fp8_blocks", "scale": 1.0}, "fp8_blocks takes each block's scale"),
    ({"x": FP8}, "x must be bfloat16"),
    ({"scale": 0.0}, "scale must be positive"),
    ({"scale": 1e-50}, "scale must be positive and finite in float32, got 1e-50"),
    ({"scale": 1e39}, "scale must be positive and finite in float32"),
    ({"scale": FP8_SCALE.expand(2)}, "scale .* one value"),
    ({"format": "mxfp4", "scale": 1.0}, "scale can be given only for fp8"),
    ({"format": "mxfp4", "x": CACHE[..., :40]}, "width of x must be a multiple of 32"),
)
def test_quantize(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        headway.quantize_latents(**{"x": CACHE, "format": "fp8"} | change)


@refused(
    ({"data": CACHE}, "data must be float8_e4m3fn"),
    ({"scale": None}, "scale must be a tensor"),
    ({"data": FP8.view(torch.uint8), "scale": FP8_SCALE}, r"data.view\(torch.float8_e4m3fn\)"),
    ({"scale": FP4_SCALE[:2]}, "scale of shape .* too small"),
    ({"dtype": torch.int32}, "dtype must be"),
)
def test_dequantize(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        headway.dequantize_latents(**{"data": FP4, "scale": FP4_SCALE, "dtype": HALF} | change)


def test_one_token_takes_its_scales_as_a_row():
    token = headway.dequantize_latents(FP4[0, 0], FP4_SCALE[0], HALF)
    assert torch.equal(token, headway.dequantize_latents(FP4, FP4_SCALE, HALF)[0, 0])


def test_a_parameter_may_be_the_query_where_no_gradient_is_recorded():
    case = draw([5])
    case.q.requires_grad_()
    with torch.no_grad():
        assert not case.check(None)[0].requires_grad


@pytest.mark.gpu
def test_falling_to_the_reference_warns_once(recwarn):
    warn_once.cache_clear()
    for length in (5, 6):
        draw([length], dtype=torch.float32, layout="contiguous").check(None)
    assert ["got torch.float32" in str(warning.message) for warning in recwarn] == [True]
