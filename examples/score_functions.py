"""Three learned biases as score functions. None of them makes a tensor of all the scores.

python examples/score_functions.py
"""

import math

import torch
from torch import Tensor

import headway

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def t5(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    """A decoder's bias: `table` is `[H, buckets]`. Near distances have a bucket each, and far ones share by their log.

    The buckets are found once for each distance, so the kernel takes no logarithm.
    """
    distance, exact = torch.arange(q.shape[1], device=q.device), table.shape[1] // 2
    far = exact + (torch.log(distance / exact) / math.log(128 / exact) * exact).long()
    by_distance = table[:, torch.where(distance < exact, distance, far.clamp(max=2 * exact - 1))]
    return headway.attention(q, k, v, causal=True, scale=1.0, score_mod=lambda s, b, h, i, j: s + by_distance[h, i - j])


def swin(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    """Each batch entry is a square window, and `table` is `[H, 2 side - 1, 2 side - 1]`, by offset down and across."""
    side = math.isqrt(q.shape[1])

    def score_mod(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return s + table[h, i // side - j // side + side - 1, i % side - j % side + side - 1]

    return headway.attention(q, k, v, score_mod=score_mod)


def triangle(q: Tensor, k: Tensor, v: Tensor, pair: Tensor, by_key: Tensor) -> Tensor:
    """AlphaFold's two biases: `pair` `[H, L, L]` is shared by the batch, and `by_key` `[B, L]` by heads and rows.

    Their sum would be a copy of the pair bias for each batch entry.
    """
    return headway.attention(q, k, v, bias=pair, score_mod=lambda s, b, h, i, j: s + by_key[b, j])


if __name__ == "__main__":
    qkv = torch.randn(3, 8, 49, 4, 32, dtype=torch.bfloat16, device=DEVICE)
    shapes = {t5: [(4, 32)], swin: [(4, 13, 13)], triangle: [(4, 49, 49), (8, 49)]}
    for layer, own in shapes.items():
        learned = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in own]
        layer(*qkv, *learned).float().square().sum().backward()
        print(f"{layer.__name__}: gradients of norm", ", ".join(f"{x.grad.norm():.1f}" for x in learned))
