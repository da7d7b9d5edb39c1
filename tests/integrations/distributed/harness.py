import torch

REFERENCE = {"backend": "reference"}


def only_on(ranks):
    def mark(check):
        check.ranks = (ranks,)
        return check

    return mark


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def leaf(x):
    return x.detach().clone().requires_grad_()


def loss(out, lse=None):
    """A sum over rows, so that the shares' losses add up to the whole's."""
    return out.sin().sum() + (0 if lse is None else lse.clamp(min=-99).cos().sum())


def assert_close(ours, theirs, what, tolerance=1e-9):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, msg=lambda text: f"{what}: {text}")
