"""The parameters of Attention Residuals."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from headway.nn.shards import gathered, spread_like
from headway.nn.stream import Stream


class AttentionResiduals(nn.Module):
    """Replaces a model's residual sum with a softmax over earlier blocks' outputs (arXiv 2603.15031).

        stream = residuals.start(embedding)
        for norm, sublayer in sublayers:
            stream.add(sublayer(stream.read(norm)))
        hidden = stream.finish()

    Args:
        dim: the model's width.
        num_sublayers: attention and MLP sublayers, counted apart.
        block_size: sublayers whose outputs are summed into one source. The last block may be short, and 1 gives the
            full variant.
        eps: of the norm on the sources' keys.
        backend: as for `headway.depth_attention`.

    Attributes:
        queries: `[num_sublayers + 1, dim]`, zero at first. The last row gives the model's output.
        gains: the key norms' gains, likewise, and one at first.
    """

    def __init__(
        self,
        dim: int,
        num_sublayers: int,
        block_size: int,
        eps: float = 1e-6,
        *,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, n in (("dim", dim), ("num_sublayers", num_sublayers), ("block_size", block_size)):
            if not isinstance(n, int) or isinstance(n, bool) or n < 1:
                raise ValueError(f"{name} must be a positive integer, not {n!r}")
        if not isinstance(eps, int | float) or not eps >= 0:
            raise ValueError(f"eps must be a number that is not negative, not {eps!r}")
        self.dim, self.num_sublayers, self.block_size = dim, num_sublayers, block_size
        self.eps, self.backend = eps, backend
        self.queries = nn.Parameter(torch.empty(num_sublayers + 1, dim, device=device, dtype=dtype))
        self.gains = nn.Parameter(torch.empty(num_sublayers + 1, dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.queries)
        nn.init.ones_(self.gains)

    def extra_repr(self) -> str:
        return f"{self.dim}, num_sublayers={self.num_sublayers}, block_size={self.block_size}, eps={self.eps}"

    def start(self, embedding: Tensor) -> Stream:
        """Begins one pass from `embedding` `[..., dim]`, in its dtype, or under autocast in autocast's."""
        stream: Stream = self(embedding)  # through `__call__`, so that hooks run
        return stream

    def forward(self, embedding: Tensor) -> Stream:
        if not isinstance(embedding, Tensor) or not embedding.is_floating_point():
            raise TypeError("embedding must be a floating-point tensor")
        if embedding.ndim == 0 or embedding.shape[-1] != self.dim:
            raise ValueError(f"embedding must be [..., {self.dim}], not {list(embedding.shape)}")
        if embedding.device != self.queries.device:
            raise ValueError(f"embedding is on device {embedding.device}, but the module is on {self.queries.device}")
        if (
            not embedding.is_meta
            and torch.is_autocast_enabled(embedding.device.type)
            and embedding.dtype != torch.float64
        ):
            embedding = embedding.to(torch.get_autocast_dtype(embedding.device.type))
        # Copies, since FSDP may have freed the parameters when the backward comes for the product's factors.
        weights = self.queries.clone() * self.gains.clone()
        if weights.dtype != torch.float32:
            weights = weights.to(embedding.dtype)
        return Stream.begin(embedding, weights, self.block_size, self.eps, self.backend)

    def checkpoint_names(self, prefix: str = "") -> list[tuple[str, str]]:
        """What Kimi K3 style checkpoints call each row's query and gain."""
        kinds = ("self_attention", "mlp")
        stems = [f"layers.{i // 2}.{kinds[i % 2]}" for i in range(self.num_sublayers)] + ["output_attn"]
        return [(f"{prefix}{stem}_res_proj.weight", f"{prefix}{stem}_res_norm.weight") for stem in stems]

    @torch.no_grad()
    def load_checkpoint(self, weights: Mapping[str, Tensor], prefix: str = "") -> None:
        """Takes the tensors of `checkpoint_names(prefix)` from `weights`. On an error nothing is changed."""
        pairs = self.checkpoint_names(prefix)
        for name in (name for pair in pairs for name in pair):
            if name not in weights:
                raise KeyError(f"weights has no {name!r}")
            if not isinstance(weights[name], Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(weights[name]).__name__}")
            if weights[name].is_meta:
                raise ValueError(f"{name} is on the meta device, and has no values")
            if tuple(weights[name].shape) not in ((self.dim,), (1, self.dim)):
                raise ValueError(f"{name} must be [{self.dim}] or [1, {self.dim}], not {list(weights[name].shape)}")
        layer, kind = divmod(self.num_sublayers, 2)
        if (extra := f"{prefix}layers.{layer}.{'mlp' if kind else 'self_attention'}_res_proj.weight") in weights:
            raise ValueError(f"weights has {extra!r}, which lies past num_sublayers={self.num_sublayers}")
        # Through the state dict, since under FSDP the attributes may be gathered copies, which are thrown away.
        state = self.state_dict()
        for part, names in zip(("queries", "gains"), zip(*pairs, strict=True), strict=True):
            if part not in state:
                raise ValueError(f"{part} is not in the module's state dict: load before it is parametrized or pruned")
            if (old := state[part]).is_meta:
                raise ValueError("the module is on the meta device: call to_empty() before load_checkpoint()")
            rows = [gathered(weights[name]) for name in names]
            new = torch.stack([row.flatten().to(old.device, old.dtype) for row in rows])
            state[part] = spread_like(new, old)
        self.load_state_dict(state)
