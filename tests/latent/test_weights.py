"""Keys keep their true weights: beside huge scores, beside a dominant key, and where they repeat."""

import pytest
import torch

from tests.latent.harness import DEVICE, GPU, HALF, draw, every_backend, normal

# On a GPU, enough rows for each of the Hopper kernels.
both_kernels = pytest.mark.parametrize("heads", [16, 64] if GPU else [4])


@every_backend
@both_kernels
def test_huge_equal_scores_give_the_mean_across_parts(backend, heads):
    """Each sequence's last part is short. On a GPU the sequences take every path of the merge."""
    lengths = [65, 193, 961, 5953] if GPU else [129]
    latents = normal(sum(lengths), 576)
    latents[:, 512:] = 1024
    latents[torch.tensor(lengths).cumsum(0) - 1, :512] = 32
    case = draw(lengths, heads=heads, latents=latents)
    case.q.zero_()
    case.q[:, :, 0::3, 512:], case.q[:, :, 1::3, 512:] = 1024, -1024
    out, lse = case.decode(backend, scale=1.0)
    for b, keys in enumerate(case.keys):
        mean = keys[:, :512].float().mean(0).expand(1, heads, 512)
        torch.testing.assert_close(out[b].float(), mean, rtol=0, atol=torch.finfo(HALF).eps)
    scores = case.q.float().sum(-1).mT * 1024
    torch.testing.assert_close(lse, scores + case.lengths.log()[:, None, None], rtol=1e-6, atol=1e-5)


@every_backend
@both_kernels
def test_a_repeated_token_comes_back_exactly(backend, heads):
    """All keys have one value, and the last 384 score a little above the rest: by another amount in each head."""
    latents = normal(1, 576).repeat(512, 1)
    latents[:, 575] = torch.arange(512, device=DEVICE) >= 128
    case = draw([512], heads=heads, latents=latents)
    case.q.zero_()
    case.q[..., 575] = gaps = torch.linspace(0.1, 2.7, heads, device=DEVICE).to(HALF)
    out, lse = case.decode(backend, scale=1.0, batch_invariant=True)  # under which 512 keys are one part
    assert torch.equal(out[0, 0], latents[:1, :512].expand(heads, 512))
    torch.testing.assert_close(lse[0, :, 0], (128 + 384 * gaps.float().exp()).log(), rtol=0, atol=2e-5)


@every_backend
@both_kernels
@pytest.mark.parametrize(("format", "dtype"), [("plain", torch.float16), ("fp8", HALF)])
def test_a_tail_keeps_its_weight_beside_a_dominant_key(backend, heads, format, dtype):
    """Only the tail has values. In float16 its weights are subnormal, or would be 0."""
    latents = torch.full((2, 256, 576), 256, dtype=dtype, device=DEVICE)
    latents[..., 512:] = latents[0, 0] = latents[1, 100] = 0
    latents[0, 0, 575] = latents[1, 100, 575] = 1
    scale = {"scale": 1.0} if format == "fp8" else {}
    case = draw([256, 256], format, heads=heads, dtype=dtype, latents=latents.flatten(0, 1), **scale)
    case.q.zero_()
    case.q[..., 575] = gaps = torch.linspace(12, 18, heads, device=DEVICE).to(dtype)
    out, _ = case.decode(backend, scale=1.0, batch_invariant=True)
    tail = 255 * (-gaps.float()).exp()
    expected = (256 * tail / (1 + tail))[:, None].expand(out.shape)
    torch.testing.assert_close(out.float(), expected, rtol=2 * torch.finfo(dtype).eps, atol=0)
