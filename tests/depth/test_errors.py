import pytest
import torch

from headway import depth_attention
from headway.depth import Norm, attend_block, merge_running_sum, normalize
from tests.depth.checks import DEVICE

X, W = torch.ones(3, 8, device=DEVICE), torch.ones(2, 8, device=DEVICE)


def merge(**changes):
    return merge_running_sum(**{"out": X, "lse": X[:, 0], "running": X, "query": W[0]} | changes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: depth_attention([], W), "sources is empty"),
        (lambda: depth_attention(X[:0], W), "sources is empty"),
        (lambda: depth_attention(X[0], W), r"sources must be \[S, ..., D\]"),
        (lambda: depth_attention(iter([X]), W), "sources must be a tensor or a sequence"),
        (lambda: depth_attention([X, None], W), r"sources\[1\] must be a tensor"),
        (lambda: depth_attention([X, X[:2]], W), r"sources\[1\] has shape \[2, 8\], but sources\[0\] has \[3, 8\]"),
        (lambda: depth_attention([X, X, X.half()], W), r"sources\[2\] has dtype torch.float16"),
        (lambda: depth_attention([X, X.to("meta")], W), r"sources\[1\] is on device meta"),
        (lambda: depth_attention([X.long()], W), r"sources\[0\] must be float16"),
        (lambda: depth_attention([X[:, :0]], W[:, :0]), "D at least 1"),
        (lambda: depth_attention([X], W[:, :7]), r"queries must be \[Q, 8\], the width of sources, not \[2, 7\]"),
        (lambda: depth_attention([X], W[0]), r"queries must be \[Q, 8\]"),
        (lambda: depth_attention([X], W[:0]), "queries is empty"),
        (lambda: depth_attention([X], W.half()), "queries must be float32"),
        (lambda: depth_attention([X], W.to("meta")), "queries is on device meta"),
        (lambda: depth_attention([X], W, eps=-1), "eps must be"),
        (lambda: depth_attention([X], W, eps=float("nan")), "eps must be"),
        (lambda: depth_attention([X], W, return_lse="no"), "return_lse must be a bool"),
        (lambda: depth_attention([X], W, backend="hopper"), "backend must be"),
        (lambda: depth_attention([X] * 65, W, backend="triton"), "at most 64 sources, not 65"),
        (lambda: depth_attention([X], W.repeat(33, 1), backend="triton"), "at most 64 queries, not 66"),
        (lambda: depth_attention([X.repeat(1, 2049)], W.repeat(1, 2049), backend="triton"), "at most 16384 values"),
        (lambda: depth_attention([X.double()], W, backend="triton"), "not torch.float64"),
        (lambda: depth_attention([X.to("meta")], W.to("meta"), backend="triton"), "needs an NVIDIA GPU"),
        (lambda: attend_block(X, W), "sources must be a sequence"),
        (lambda: merge(lse=X), r"lse must be \[3\]"),
        (lambda: merge(lse=X[:, 0].half()), "lse must be"),
        (lambda: merge(running=X[:2]), "running has shape"),
        (lambda: merge(update=X.half()), "update has dtype"),
        (lambda: merge(query=W), r"query must be \[8\]"),
        (lambda: merge(norm=torch.nn.RMSNorm(8)), "norm must be a headway.depth.Norm"),
        (lambda: normalize(X, Norm(W[0, :7], 1e-6)), r"norm.gain must be \[8\]"),
        (lambda: normalize(X, Norm(None, -1)), "norm.eps must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
