"""The training step's pre-norm transformer, but for the connections between its sublayers."""

from torch import Tensor, nn
from torch.nn import functional

from headway.bench.depth.workloads import EPS, Training
from headway.nn import AttentionResiduals


class SelfAttention(nn.Module):
    def __init__(self, dim: int, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.qkv, self.out = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(2, (3, -1, self.head_dim)).unbind(2))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        y: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return y


class Transformer(nn.Module):
    """All contenders share these weights. The queries are not zero, so that a wrong softmax shows."""

    def __init__(self, shape: Training) -> None:
        super().__init__()
        dim, count = shape.dim, 2 * shape.layers
        self.embed, self.head = nn.Embedding(shape.vocabulary, dim), nn.Linear(dim, shape.vocabulary, bias=False)
        self.norms, self.last_norm = nn.ModuleList(nn.RMSNorm(dim, EPS) for _ in range(count)), nn.RMSNorm(dim, EPS)
        self.sublayers = nn.ModuleList()
        for _ in range(shape.layers):
            up, down = nn.Linear(dim, shape.mlp_dim, bias=False), nn.Linear(shape.mlp_dim, dim, bias=False)
            self.sublayers += [SelfAttention(dim, shape.head_dim), nn.Sequential(up, nn.GELU(), down)]
        self.residuals = AttentionResiduals(dim, count, shape.block_size, EPS)
        nn.init.normal_(self.residuals.queries, std=dim**-0.5)

    def score(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, as a weighted sum over the tokens, and the logits."""
        logits = self.head(self.last_norm(hidden))
        losses = functional.cross_entropy(logits.flatten(0, 1).to(weights.dtype), targets.flatten(), reduction="none")
        return (losses * weights.flatten()).sum(), logits.detach()
