"""Train a small transformer with MeanFlow, which learns to turn noise into data in one step.

    python examples/meanflow.py

The model `u(z, r, t)` is the mean velocity from time `r` to time `t`, on the line from data at 0 to noise at 1. Its
target holds its own derivative along that line. One `jvp` gives both, and the loss is differentiated through `u` alone.
"""

import argparse

import torch
from torch import Tensor, nn

import headway

LENGTH, WIDTH, HEADS = 16, 32, 2


class Model(nn.Module):
    def __init__(self, backend: str | None) -> None:
        super().__init__()
        self.backend, self.places = backend, nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.embed, self.qkv, self.mix = nn.Linear(3, WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, 1))

    def forward(self, z: Tensor, r: Tensor, t: Tensor) -> Tensor:
        x = self.embed(torch.stack(torch.broadcast_tensors(z, t, t - r), -1)) + self.places
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
        x = x + self.mix(headway.attention(q, k, v, backend=self.backend).flatten(2))
        return self.head(x)[..., 0]


def waves(count: int, device: str) -> Tensor:
    """The data: one period of a sine, with some height and phase."""
    height, phase = torch.rand(2, count, 1, device=device)
    return (1 + height) * (torch.arange(LENGTH, device=device) * 2 * torch.pi / LENGTH + phase).sin()


def loss_of(model: Model, data: Tensor) -> Tensor:
    r, t = torch.rand(2, len(data), 1, device=data.device).sort(0).values
    velocity = torch.randn_like(data) - data
    u, dudt = torch.func.jvp(model, (data + t * velocity, r, t), (velocity, torch.zeros_like(r), torch.ones_like(t)))
    return (u - (velocity - (t - r) * dudt).detach()).square().mean()


@torch.no_grad()
def miss(model: Model, device: str) -> float:
    """How far one-step samples lie from the data: the mean square of each one's distance from the nearest wave."""
    noise, times = torch.randn(64, LENGTH, device=device), torch.ones(64, 1, device=device)
    samples = noise - model(noise, 0 * times, times)
    return float(torch.cdist(samples, waves(1024, device)).amin(1).square().mean() / LENGTH)


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--backend")
    args, device = parser.parse_args(argv), "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Model(args.backend).to(device)
    optimizer, misses = torch.optim.Adam(model.parameters(), 5e-3), [miss(model, device)]
    for step in range(1, args.steps + 1):
        optimizer.zero_grad()
        loss_of(model, waves(32, device)).backward()
        optimizer.step()
        if step % 50 == 0 or step == args.steps:
            misses.append(miss(model, device))
            print(f"step {step}: one-step samples miss the data by {misses[-1]:.3f}, from {misses[0]:.3f}")
    return misses


if __name__ == "__main__":
    main()
