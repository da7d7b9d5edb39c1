"""Train a small byte-level language model with plain residuals and with Attention Residuals, and plot both losses.

    python examples/attention_residuals.py --plot losses.png

It needs matplotlib. The default text is the language reference that ships with Python (by the Python Software
Foundation), so nothing is downloaded. Without a GPU, add `--dim 64 --layers 4 --steps 200`.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

import headway

BATCH, LENGTH, HEAD_DIM, EVALUATIONS = 32, 128, 32, 20
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class SelfAttention(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
        return self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Plain(nn.Module):
    def __init__(self, dim: int, layers: int) -> None:
        super().__init__()
        self.embed, self.positions = nn.Embedding(256, dim), nn.Parameter(torch.randn(LENGTH, dim))
        self.norms, self.sublayers = nn.ModuleList(nn.RMSNorm(dim) for _ in range(2 * layers)), nn.ModuleList()
        for _ in range(layers):
            mlp = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))
            self.sublayers += [SelfAttention(dim), mlp]
        self.last_norm, self.head = nn.RMSNorm(dim), nn.Linear(dim, 256)

    def body(self, x: Tensor) -> Tensor:
        for norm, sublayer in zip(self.norms, self.sublayers, strict=True):
            x = x + sublayer(norm(x))
        return x

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each byte of `windows` `[batch, LENGTH + 1]` from those before it."""
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
            hidden = self.body(self.embed(windows[:, :-1]) + self.positions)
            logits = self.head(self.last_norm(hidden.float()))
            return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class WithAttentionResiduals(Plain):
    """The same model from the same weights. Only the three lines of its loop differ."""

    def __init__(self, dim: int, layers: int, block_size: int) -> None:
        super().__init__(dim, layers)
        self.residuals = headway.nn.AttentionResiduals(dim, 2 * layers, block_size)

    def body(self, x: Tensor) -> Tensor:
        stream = self.residuals.start(x)
        for norm, sublayer in zip(self.norms, self.sublayers, strict=True):
            stream.add(sublayer(stream.read(norm)))
        return stream.finish()


def train(model: nn.Module, text: Tensor, steps: int) -> dict[int, float]:
    """The loss on the text's last tenth, which is never trained on, by step."""
    split = len(text) * 9 // 10
    seen, held_out = text[:split].unfold(0, LENGTH + 1, 1), text[split:].unfold(0, LENGTH + 1, LENGTH)[: 8 * BATCH]
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    batches = torch.randint(len(seen), (steps, BATCH), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    losses = {}
    for step, batch in enumerate(batches, 1):
        optimizer.param_groups[0]["lr"] = 3e-3 * min(10 * step / steps, 1.1 - step / steps)
        model(seen[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % max(1, steps // EVALUATIONS) == 0 or step == steps:
            with torch.no_grad():
                losses[step] = float(model(held_out))
    return losses


def plot(curves: dict[str, dict[int, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="held-out loss, nats a byte")
    for name, losses in curves.items():
        axes.plot(list(losses), list(losses.values()), label=name)
    axes.legend()
    figure.savefig(path)


def main(argv: list[str] | None = None) -> dict[str, dict[int, float]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, help="a file to train on")
    parser.add_argument("--plot", type=Path, help="where to save the plot")
    for name, default in (("dim", 256), ("layers", 8), ("block-size", 4), ("steps", 600)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args(argv)
    data = args.text.read_bytes() if args.text else "\n".join(dict.fromkeys(topics.values())).encode()
    if len(data) < 20 * LENGTH:
        parser.error(f"--text needs at least {20 * LENGTH} bytes")
    if args.dim % HEAD_DIM:
        parser.error(f"--dim must be a multiple of {HEAD_DIM}")
    text = torch.tensor(list(data), device=DEVICE)

    curves = {}
    for name, build in {
        "plain residuals": lambda: Plain(args.dim, args.layers),
        "Attention Residuals": lambda: WithAttentionResiduals(args.dim, args.layers, args.block_size),
    }.items():
        torch.manual_seed(0)
        curves[name] = train(build().to(DEVICE), text, args.steps)
        print(f"{name}: held-out loss {curves[name][args.steps]:.3f} after {args.steps} steps", flush=True)
    if args.plot:
        plot(curves, args.plot)
    return curves


if __name__ == "__main__":
    main()
