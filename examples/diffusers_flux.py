"""Switch a small random Flux transformer to headway, and compare one denoising step with diffusers' own attention.

python examples/diffusers_flux.py
"""

import torch
from diffusers import FluxTransformer2DModel

import headway.integrations.diffusers


@torch.no_grad()
def main() -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, num_attention_heads=1, joint_attention_dim=32, pooled_projection_dim=32
    ).to(device)
    with torch.device(device):
        inputs = {
            "hidden_states": torch.randn(1, 16, 64),
            "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0)),
            "encoder_hidden_states": torch.randn(1, 8, 32),
            "txt_ids": torch.zeros(8, 3),
            "pooled_projections": torch.randn(1, 32),
            "timestep": torch.tensor([0.5]),
        }

    expected = model(**inputs).sample
    headway.integrations.diffusers.enable(model)
    error = float((model(**inputs).sample - expected).norm() / expected.norm())
    print(f"relative difference from diffusers' own attention: {error:.1e}")
    return error


if __name__ == "__main__":
    main()
