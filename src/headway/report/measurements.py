"""One form for a result, whichever format it came in."""

from typing import NamedTuple

PASSES = {"fwd": "Forward", "fwd_bwd": "Forward plus backward", "bwd": "Backward", "step": "Training step"}
_ITEMSIZES = {"bf16": 2, "fp16": 2, "fp32": 4}


class Dense(NamedTuple):
    """A shape of dense attention. `extras` are whatever else changes the work, as `(name, value)`."""

    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    dtype: str
    mask: str
    extras: tuple[tuple[str, str], ...] = ()

    def work(self, pass_name: str) -> tuple[float | None, float | None]:
        """Useful FLOPs and necessary bytes, for a record that has neither. Under lengths they cannot be known."""
        if self.mask not in ("none", "causal") or pass_name not in ("fwd", "fwd_bwd"):
            return None, None
        products, moves = (2, 2) if pass_name == "fwd" else (7, 6)
        pairs = self.batch * self.heads * self.kv_len * ((self.q_len + 1) / 2 if self.mask == "causal" else self.q_len)
        values = self.batch * (self.q_len * self.heads + self.kv_len * self.kv_heads) * self.head_dim
        size = _ITEMSIZES.get(self.dtype)
        return 2 * products * pairs * self.head_dim, size and moves * values * size

    def __str__(self) -> str:
        words = [f"B{self.batch} H{self.heads} {self.q_len}x{self.kv_len} D{self.head_dim}"]
        return " ".join(words + [word for word in (self.mask, self.dtype) if word not in ("none", "bf16")])


Shape = Dense | tuple[tuple[str, str], ...]


class Run(NamedTuple):
    """Times may be compared freely only within one of these. `host` is known for probjax alone."""

    name: str
    card: str
    host: str = ""

    def __str__(self) -> str:
        is_id = len(self.name) == 32 and self.name.isalnum()
        return (self.name[:8] if is_id else self.name) + (f" at {self.host}" if self.host else "")


class Measurement(NamedTuple):
    """A time or a failure. `family` is "attention", "latent", "depth", "host" or "other".

    `shape` is equal wherever the work is. `spread` is the 10th and 90th percentile. `fastest_peer` is the benchmark's
    own choice, where it made one. One that `stands_aside` did other work than its shape says, and so is no one's peer.
    """

    file: str
    run: Run
    family: str
    suite: str
    name: str
    shape: Shape
    pass_name: str
    impl: str
    ms: float | None
    failure: str | None = None
    unavailable: bool = False
    spread: tuple[float, float] | None = None
    flops: float | None = None
    bytes: float | None = None
    floor_ms: float | None = None
    fastest_peer: bool | None = None
    stands_aside: bool = False
    note: str | None = None
    peers_restricted: bool = False
    seed: str | None = None

    @property
    def tflops(self) -> float | None:
        return self.flops / self.ms / 1e9 if self.flops and self.ms and not self.stands_aside else None
