"""The quantised formats of a cache, in plain PyTorch."""

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
FP4_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu)

E4M3_MAX = 448.0
BLOCK = 32
"""The values that share one mxfp4 scale."""


def pieces_of(x: Tensor) -> tuple[Tensor, ...]:
    """Whole rows, few enough that their float32 temporaries stay small beside a cache."""
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    return torch.split(rows, max(1, (1 << 25) // max(1, x.shape[-1])))


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def fp8_scale(x: Tensor) -> Tensor:
    """The largest finite magnitude over 448, or 1 where that would be 0."""
    if x.numel() == 0:
        return torch.ones(1, device=x.device)
    amax = torch.stack([piece.nan_to_num(0, 0, 0).abs_().max() for piece in pieces_of(x)]).max()
    scale = amax.float().reshape(1) / E4M3_MAX
    return torch.where(scale > 0, scale, 1).clamp(max=torch.finfo(torch.float32).max)


def to_fp8(x: Tensor, scale: Tensor) -> Tensor:
    quotients = (torch.where(piece == 0, piece, widened(piece) / scale.reshape(1)) for piece in pieces_of(x))
    return torch.cat([piece.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn) for piece in quotients]).view(x.shape)


def to_mxfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes of two E2M1 codes, and E8M0 scales. An infinity counts as the largest float32; a NaN spoils its block."""
    data, scales = (torch.cat(pieces) for pieces in zip(*map(_encode_blocks, pieces_of(x)), strict=True))
    return data.view(*x.shape[:-1], data.shape[1]), scales.view(*x.shape[:-1], scales.shape[1])


def _encode_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    largest = torch.finfo(torch.float32).max
    blocks = widened(x).unflatten(-1, (x.shape[-1] // BLOCK, BLOCK)).clamp(-largest, largest)
    amax = blocks.abs().amax(-1, keepdim=True)
    # frexp's exponent is floor(log2(amax)) + 1.
    exponent = torch.where(amax > 0, torch.frexp(amax).exponent - 3, -127).clamp(min=-127)
    size = blocks.abs() * powers_of(127 - exponent)
    # The grid's step is 0.5 below 2, 1 below 4, and 2 above. `round` takes a tie to the even code.
    codes = torch.where(size < 2, size * 2, torch.where(size < 4, size, size / 2)).round()
    codes = (codes + 2 * (size >= 2) + 2 * (size >= 4)).clamp(max=7) + 8 * blocks.signbit()
    codes = torch.where(amax.isnan(), 0, codes).to(torch.uint8).flatten(-2)
    scales = torch.where(amax.isnan(), 255, exponent + 127).to(torch.uint8).squeeze(-1)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales


def powers_of(codes: Tensor) -> Tensor:
    """E8M0 as float32: the code is the exponent field, but that 0 is the subnormal 2 ** -127 and 255 is NaN."""
    codes = codes.int()
    return (codes << 23 | ((codes == 0) | (codes == 255)).int() << 22).view(torch.float32)


def from_fp8(data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (data.to(torch.promote_types(dtype, torch.float32)) * scale.reshape(1)).to(dtype)


def from_mxfp4(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`scales` must have no padding."""
    data = data.view(torch.uint8)
    codes = torch.stack((data & 15, data >> 4), -1).flatten(-2).to(torch.int16)
    # Moved into a float16's fields, the bits read as the value over 2 ** 14.
    values = ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16) * 16384
    blocks = torch.unflatten(values.to(torch.promote_types(dtype, torch.float32)), -1, (scales.shape[-1], BLOCK))
    return (blocks * powers_of(scales.view(torch.uint8))[..., None]).flatten(-2).to(dtype)


def unpadded(scales: Tensor, leading: tuple[int, ...], blocks: int) -> Tensor:
    """A view `[*leading, blocks]` of mxfp4 scales that may be padded, or have one row for each token."""
    scales = scales.view(torch.uint8)
    if scales.ndim != len(leading) + 1:
        return scales[: torch.Size(leading).numel(), :blocks].view(*leading, blocks)
    return scales[tuple(slice(size) for size in (*leading, blocks))]
