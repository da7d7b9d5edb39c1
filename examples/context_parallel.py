"""Causal attention over a sequence that is dealt to several processes, checked against one process.

torchrun --nproc-per-node 2 examples/context_parallel.py

It takes a GPU for each process if there are enough, and else runs on the CPU.
"""

import os

import torch
import torch.distributed as dist

import headway
from headway.integrations.distributed import context_parallel_attention, shard_sequence


def compare(device: str, length: int) -> float:
    """The largest difference, in the output and the gradients, on this rank's share."""
    torch.manual_seed(0)  # every rank makes the same sequence
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    wholes = [torch.randn(1, length, heads, 64).to(device, dtype).requires_grad_() for heads in (8, 2, 2)]
    shares = [shard_sequence(x.detach()).requires_grad_() for x in wholes]

    out = context_parallel_attention(*shares, causal=True)
    out.square().sum().backward()

    expected = headway.attention(*wholes, causal=True)
    expected.square().sum().backward()
    pairs = [(out, expected), *((share.grad, whole.grad) for share, whole in zip(shares, wholes, strict=True))]
    return max(((x - shard_sequence(y)).abs().max() / y.abs().max()).item() for x, y in pairs)


if __name__ == "__main__":
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    difference = compare("cuda" if on_gpus else "cpu", (4096 if on_gpus else 128) * dist.get_world_size())
    print(f"rank {dist.get_rank()}: differs from one process by {difference:.1e} of the largest value")
    dist.destroy_process_group()
