"""Fill a paged cache and decode from it with flash-attn's functions, then compare with one causal call.

python examples/flash_attn_decoding.py
"""

import torch

from headway.compat.flash_attn import flash_attn_func, flash_attn_with_kvcache


def main() -> float:
    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    torch.manual_seed(0)
    batch, prompt, length, page_size = 2, 29, 32, 16
    q, k, v = torch.randn(batch, length, 4, 64, device=device, dtype=dtype).split([2, 1, 1], 2)

    table = torch.randperm(batch * length // page_size, device=device).int().view(batch, -1)
    k_cache, v_cache = torch.empty(2, table.numel(), page_size, 1, 64, device=device, dtype=dtype)
    lengths, outs = torch.zeros(batch, dtype=torch.int32, device=device), []
    for new in [slice(0, prompt), *(slice(i, i + 1) for i in range(prompt, length))]:
        step = q[:, new], k_cache, v_cache, k[:, new], v[:, new]
        outs.append(flash_attn_with_kvcache(*step, cache_seqlens=lengths, block_table=table, causal=True))
        lengths += new.stop - new.start

    error = float((torch.cat(outs, 1) - flash_attn_func(q, k, v, causal=True)).abs().max())
    print(f"largest difference from one causal call: {error:.1e}")
    return error


if __name__ == "__main__":
    main()
