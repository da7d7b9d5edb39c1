"""Train an unchanged `nn.TransformerEncoder` on headway, and compare its gradients with PyTorch's own.

python examples/sdpa_patch.py
"""

import torch
from torch import nn

import headway.compat.sdpa


def main() -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 2, 128, dropout=0.0, batch_first=True, device=device)
    model = nn.TransformerEncoder(layer, 2)
    x, target = torch.randn(2, 2, 24, 64, device=device)
    padded = torch.arange(24, device=device) >= torch.tensor([[24], [15]], device=device)

    def gradients() -> torch.Tensor:
        loss = nn.functional.mse_loss(model(x, src_key_padding_mask=padded), target)
        return nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))

    expected = gradients()
    with headway.compat.sdpa.patch():
        found = gradients()

    error = float((found - expected).norm() / expected.norm())
    print(f"relative difference of the gradients: {error:.1e}")
    return error


if __name__ == "__main__":
    main()
