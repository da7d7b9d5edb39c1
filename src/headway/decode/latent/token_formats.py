"""The formats whose scales lie in the cache itself, in plain PyTorch. Their bytes are those that FlashMLA reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from headway.decode.latent.formats import E4M3_MAX, pieces_of, powers_of, widened

DTYPES = (torch.uint8, torch.float8_e4m3fn)
LEAST_EXPONENT, MOST_EXPONENT = -13, 119
"""Of a scale that is written: FlashMLA's least, and the most at which the largest code is a finite float32."""


class Token(NamedTuple):
    """`coded` e4m3 values, `scale_bytes` of scales for their blocks, and `tail` more values in bfloat16.

    Scales are E8M0 `exponents`, or else float32. If they lie `apart`, they follow the values of all the page's tokens.
    """

    coded: int
    block: int
    scale_bytes: int
    tail: int
    exponents: bool = True
    apart: bool = False

    @property
    def width(self) -> int:
        return self.coded + self.tail

    @property
    def size(self) -> int:
        return self.coded + self.scale_bytes + 2 * self.tail


TOKENS = {
    "fp8_blocks": Token(512, 128, 16, 64, exponents=False),
    "fp8_v4": Token(448, 64, 8, 64, apart=True),
    "mxfp8": Token(512, 32, 16, 0),
}


def format_of(dtype: torch.dtype, size: int) -> str | None:
    """The format whose tokens have so many bytes, if there is one."""
    return next((name for name, token in TOKENS.items() if dtype in DTYPES and token.size == size), None)


def check_axes(name: str, shape: tuple[int, ...], format: str) -> None:
    if TOKENS[format].apart and len(shape) != 3:
        raise ValueError(
            f"{name} must be [pages, page_size, {shape[-1]}], since {format} keeps its scales at the end of each page, "
            f"got {tuple(shape)}"
        )


def fields(data: Tensor, token: Token) -> tuple[Tensor, ...]:
    """Views of the bytes of each token's codes, scales and tail."""
    data = data.view(torch.uint8)
    if not token.apart:
        return tuple(torch.split(data, [token.coded, token.scale_bytes, 2 * token.tail], -1))
    rows, sizes = data.shape[1], (token.size - token.scale_bytes, token.scale_bytes)
    halves = torch.split(data.flatten(1), [rows * size for size in sizes], 1)
    values, scales = (torch.unflatten(half, 1, (rows, size)) for half, size in zip(halves, sizes, strict=True))
    return values[..., : token.coded], scales, values[..., token.coded :]


def encode(x: Tensor, token: Token) -> tuple[Tensor, ...]:
    """The `fields` of `[tokens, width]`. A scale is the least power of two that brings its block within e4m3."""
    blocks = torch.unflatten(widened(x[:, : token.coded]), 1, (token.coded // token.block, token.block))
    amax = blocks.float().abs().nan_to_num(0).amax(-1, keepdim=True)
    # 448 is 1.75 * 2 ** 8, so a greater significand than 1.75 must carry into the exponent.
    exponents = ((amax.view(torch.int32) + 0x1FFFFF >> 23) - 8).clamp(127 + LEAST_EXPONENT, 127 + MOST_EXPONENT)
    codes = (blocks * powers_of(254 - exponents)).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    scales = exponents.to(torch.uint8) if token.exponents else powers_of(exponents).view(torch.uint8)
    scales = torch.nn.functional.pad(scales.flatten(1), (0, token.scale_bytes - scales.shape[1] * scales.shape[2]))
    # Which NaN a conversion gives depends on the device.
    tail = x[:, token.coded :, None]
    tail = tail.to(torch.bfloat16).view(torch.int16).masked_fill(tail.isnan(), 0x7FC0)
    tail = torch.cat([tail & 255, tail >> 8 & 255], -1).to(torch.uint8)
    return codes.masked_fill(blocks.isnan(), 0x7F).flatten(1), scales, tail.flatten(1)


def _read_as(raw: Tensor, dtype: torch.dtype) -> Tensor:
    """Through a copy, since the bytes may begin anywhere."""
    return raw.clone(memory_format=torch.contiguous_format).view(dtype)


def decode(codes: Tensor, scales: Tensor, tail: Tensor, token: Token, dtype: torch.dtype) -> Tensor:
    count, wide = token.coded // token.block, torch.promote_types(dtype, torch.float32)
    factors = powers_of(scales[..., :count]) if token.exponents else _read_as(scales, torch.float32)
    blocks = torch.unflatten(codes.view(torch.float8_e4m3fn).to(wide), -1, (count, token.block))
    values = (blocks * factors[..., None]).flatten(-2).to(dtype)
    return torch.cat([values, _read_as(tail, torch.bfloat16).to(dtype)], -1) if token.tail else values


def to_tokens(x: Tensor, token: Token) -> Tensor:
    codes, scales, tail = (torch.cat(each) for each in zip(*(encode(y, token) for y in pieces_of(x)), strict=True))
    if not token.apart:
        return torch.cat([codes, scales, tail], 1).view(*x.shape[:-1], token.size)
    pages = (torch.unflatten(y, 0, x.shape[:2]).flatten(1) for y in (torch.cat([codes, tail], 1), scales))
    return torch.cat(list(pages), 1).view(*x.shape[:-1], token.size)
