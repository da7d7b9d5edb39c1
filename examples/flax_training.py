"""Train a tiny Flax model to repeat the previous token, with headway as its attention. It runs on a CPU too.

python examples/flax_training.py
"""

import jax
import optax
from flax import nnx

from headway.integrations.jax import flax_attention

TOKENS, LENGTH, WIDTH = 16, 32, 64


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tokens, self.positions = nnx.Embed(TOKENS, WIDTH, rngs=rngs), nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            2,
            WIDTH,
            attention_fn=flax_attention,
            dropout_rate=0.1,
            broadcast_dropout=False,
            deterministic=False,
            decode=False,
            rngs=rngs,
        )
        self.head = nnx.Linear(WIDTH, TOKENS, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.head(self.attention(self.tokens(tokens) + self.positions.embedding[...], is_causal=True))


@nnx.jit
def train(model: Model, optimizer: nnx.Optimizer, step: int) -> jax.Array:
    tokens = jax.random.randint(jax.random.key(step), (16, LENGTH), 0, TOKENS)

    def loss_of(model: Model) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens)[:, 1:], tokens[:, :-1]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def main(steps: int = 60) -> list[float]:
    model = Model(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    losses = [float(train(model, optimizer, step)) for step in range(steps)]
    print(f"loss {losses[0]:.2f} at first, and {losses[-1]:.2f} after {steps} steps")
    return losses


if __name__ == "__main__":
    main()
