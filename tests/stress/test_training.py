"""A model learns with headway's attention as it does with PyTorch's."""

import functools
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

import headway
from tests.dense.harness import DEVICE, GPU

STEPS, BATCH, LENGTH, DIM, HEAD_DIM = (300, 16, 256, 256, 64) if GPU else (200, 4, 32, 32, 16)


def final_loss(attend, seed):
    """Of a two-layer transformer on bytes of Python's language reference, over the last tenth of its training."""
    text = torch.tensor(list("".join(topics.values()).encode()[:200_000]), device=DEVICE)
    torch.manual_seed(seed)
    embed, positions, head = nn.Embedding(256, DIM), nn.Embedding(LENGTH, DIM), nn.Linear(DIM, 256)
    blocks = [
        nn.ModuleList([nn.Linear(DIM, 3 * DIM), nn.Linear(DIM, DIM), nn.Linear(DIM, 4 * DIM), nn.Linear(4 * DIM, DIM)])
        for _ in range(2)
    ]
    optimizer = torch.optim.AdamW(nn.ModuleList([embed, positions, head, *blocks]).to(DEVICE).parameters(), 2e-3)
    norm, losses = functools.partial(functional.rms_norm, normalized_shape=[DIM]), []
    for starts in torch.randint(len(text) - LENGTH, (STEPS, BATCH, 1)):
        windows = text[(starts + torch.arange(LENGTH + 1)).to(DEVICE)]
        with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
            x = embed(windows[:, :-1]) + positions.weight
            for qkv, out, up, down in blocks:
                q, k, v = qkv(norm(x)).unflatten(2, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
                x = x + out(attend(q, k, v).transpose(1, 2).flatten(2))
                x = x + down(functional.gelu(up(norm(x))))
            loss = functional.cross_entropy(head(norm(x)).flatten(0, 1), windows[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return float(torch.stack(losses[-STEPS // 10 :]).mean())


def test_losses_agree_within_the_spread_between_seeds():
    sdpa = functools.partial(functional.scaled_dot_product_attention, is_causal=True)
    theirs = [final_loss(sdpa, seed) for seed in range(3)]
    backend = None if GPU else "reference"  # Triton's interpreter would take hours
    ours = final_loss(functools.partial(headway.attention, causal=True, layout="bhsd", backend=backend), 0)
    assert abs(ours - theirs[0]) < max(theirs) - min(theirs) and ours < 3, (ours, theirs)
