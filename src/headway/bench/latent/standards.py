"""The accuracy rule for one sequence of latent decoding."""

from torch import Tensor

from headway.bench.accuracy import Standard, attention_standards


def sequence_standards(q: Tensor, keys: Tensor, scale: float, v_dim: int, causal: bool = True) -> dict[str, Standard]:
    """Standards for "out" `[Lq, H, v_dim]` and "lse" `[H, Lq]`, from q `[Lq, H, D]` and dequantised keys `[Lk, D]`."""
    queries, heads, _ = q.shape

    def seen(rows: Tensor, columns: Tensor) -> Tensor:
        return columns < len(keys) - (queries - 1 - rows // heads) * causal

    # All heads share the keys, so they are rows of one head.
    k = keys[None, None]
    standards = attention_standards(q.flatten(0, 1)[None, None], k, k[..., :v_dim], seen, scale=scale)
    standards["out"].truth = standards["out"].truth.view(queries, heads, v_dim)
    standards["lse"].truth = standards["lse"].truth.view(queries, heads).T
    return standards
