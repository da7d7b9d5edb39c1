import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate

import headway
from headway.integrations.distributed import agreement, context_parallel_attention, gather_sequence, shard_sequence
from headway.testing.accuracy import attention_standards
from tests.integrations.distributed.dtensors import spread
from tests.integrations.distributed.harness import REFERENCE, assert_close, leaf, loss, only_on, randn


def compare(q, k, v, group=None, **options):
    dim = 2 if options.get("layout") == "bhsd" else 1
    ours, theirs = dict(options), dict(options)
    if (ids := theirs.pop("segment_ids", None)) is not None:
        theirs["mask"] = ids[:, None, :, None] == ids[:, None, None, :]
    if "sinks" in options:
        ours["sinks"], theirs["sinks"] = leaf(options["sinks"]), leaf(options["sinks"])
    wholes, shares = [leaf(x) for x in (q, k, v)], [leaf(shard_sequence(x, dim, group=group)) for x in (q, k, v)]
    expected = headway.attention(*wholes, return_lse=True, **theirs, **REFERENCE)
    out, lse = context_parallel_attention(*shares, group=group, return_lse=True, **ours, **REFERENCE)
    (loss(*expected) + loss(out, lse)).backward()
    assert_close(lse, shard_sequence(expected[1], 2, group=group), f"lse with {options}")
    assert_close(gather_sequence(out.detach(), dim, group=group), expected[0], f"out with {options}")
    for name, share, whole in zip("qkv", shares, wholes, strict=True):
        assert_close(share.grad, shard_sequence(whole.grad, dim, group=group), f"d{name} with {options}")
    if "sinks" in options:
        dist.all_reduce(ours["sinks"].grad, group=group)
        assert_close(ours["sinks"].grad, theirs["sinks"].grad, f"dsinks with {options}")


def check_ring_options():
    q, k, v = randn(2, 24, 4, 8), randn(2, 24, 2, 8), randn(2, 24, 2, 5)
    ids = torch.tensor([[7] * 5 + [2] * 14 + [3] * 5, [0] * 24])
    lengths = {"q_lengths": torch.tensor([24, 13]), "kv_lengths": torch.tensor([17, 0], dtype=torch.int32)}
    for options in (
        {},
        {"causal": True, "scale": 0.7, "softcap": 2.0},
        {"causal": True, "segment_ids": ids, "sinks": randn(4), **lengths},
        {"causal": True, "window": (7, None), "sinks": randn(4), "segment_ids": ids[:1]},
        {"window": (2, 7), **lengths},
        {"alibi_slopes": randn(2, 4).abs()},
    ):
        compare(q, k, v, **options)
    compare(*(x.transpose(1, 2) for x in (q, k, v)), causal=True, layout="bhsd")
    compare(q[:, :8], k, v, kv_lengths=torch.tensor([5, 19]))
    compare(q[:0], k[:0], v[:0], causal=True)
    k[0, 17:], v[0, 17:], q[1, 13:] = torch.nan, torch.inf, torch.nan
    compare(q, k, v, causal=True, **lengths)


def check_ring_refuses_a_second_derivative():
    q, k, v = (leaf(x) for x in randn(3, 1, 4, 2, 8))
    (dq,) = torch.autograd.grad(context_parallel_attention(q, k, v, **REFERENCE).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad((dq * q).sum(), q)


@only_on(4)
def check_rings_within_a_mesh():
    for shape in ((2, 2), (4, 1)):
        mesh = init_device_mesh("cpu", shape).get_group
        compare(*randn(3, 1, 8, 2, 8), group=mesh(0 if shape == (2, 2) else 1), causal=True)


def check_ring_dropout():
    """With the identity for values, the output is the weights."""
    length, chunk = 16 * dist.get_world_size(), 8
    q, k, v = randn(3, 1, length, 1, length)
    eye, options = torch.eye(length).double()[None, :, None], {"dropout": 0.5, "dropout_seed": torch.tensor([3])}
    weights = context_parallel_attention(*map(shard_sequence, (q, k, eye)), **options, **REFERENCE)
    kept = gather_sequence(weights) != 0
    tiles = kept.view(-1, chunk, length // chunk, chunk).transpose(1, 2).flatten(0, 1)
    assert len(tiles.unique(dim=0)) == len(tiles) and 0.4 < kept.double().mean() < 0.6

    wholes = [leaf(x) for x in (q, k, v)]
    shares = [leaf(shard_sequence(x)) for x in wholes]
    expected = ((2 * kept * headway.attention(*wholes[:2], eye, **REFERENCE))[:, :, 0] @ wholes[2][:, :, 0])[:, :, None]
    (loss(expected) + loss(context_parallel_attention(*shares, **options, **REFERENCE))).backward()
    assert_close([x.grad for x in shares], [shard_sequence(x.grad) for x in wholes], "gradients under dropout")


@only_on(2)
def check_the_ring_on_the_portable_kernels_under_autocast():
    q, k, v, dout = torch.randn(4, 1, 40, 1, 16).half()
    shares = [leaf(shard_sequence(x).float()) for x in (q, k, v)]
    with torch.autocast("cpu", torch.float16):
        out = context_parallel_attention(*shares, causal=True, backend="triton")
    out.backward(shard_sequence(dout))
    assert out.dtype == torch.float16
    standards = attention_standards(
        *(x.transpose(1, 2) for x in (q, k, v)), lambda i, j: j <= i, dout=dout.transpose(1, 2)
    )
    for name, x in zip(("out", "dq", "dk", "dv"), (out.detach(), *(x.grad for x in shares)), strict=True):
        assert standards[name].judge(gather_sequence(x).transpose(1, 2)).ok, name


@only_on(2)
def check_the_ring_refuses_before_it_sends():
    q = randn(1, 4, 2, 8)
    for change, words in (
        ({"q": q[:, :3]}, "even lengths"),
        ({"q": q[:, :2], "causal": True}, "of one length"),
        ({"k": q[0]}, "k must have 4 axes"),
        ({"v": q.float()}, "v must have dtype"),
        ({"window": (-1, 0)}, "window"),
        ({"kv_lengths": torch.tensor([1, 2])}, "kv_lengths must have shape"),
        ({"segment_ids": torch.zeros(1, 4).long()}, "segment_ids must cover the whole sequence"),
        ({"alibi_slopes": leaf(randn(2))}, "alibi_slopes has no gradient"),
        ({"sinks": spread(randn(2), Replicate())}, "sinks must be a plain tensor"),
        ({"segment_ids": spread(torch.zeros(1, 8).long(), Replicate())}, "segment_ids must be a plain tensor"),
        ({"bias": q}, "bias"),
        ({"group": "cp"}, "group must be a ProcessGroup"),
        ({"backend": "hopper"}, "hopper"),
    ):
        with pytest.raises((TypeError, ValueError, NotImplementedError), match=words):
            context_parallel_attention(**{"q": q, "k": q, "v": q} | REFERENCE | change)
    with pytest.raises(ValueError, match="multiple of 4"):
        shard_sequence(q[:, :2])
    with pytest.raises(ValueError, match="detach it"):
        gather_sequence(leaf(q))
    with pytest.raises(TypeError, match="x must be this rank's share"):
        gather_sequence(spread(q, Replicate()))
    for call in (shard_sequence, gather_sequence):
        with pytest.raises(ValueError, match=r"dim must be an axis of x, which has shape \(8,\)"):
            call(torch.arange(8))
        with pytest.raises(TypeError, match="x must be"):
            call([0, 1, 2, 3])
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.grad(lambda q: context_parallel_attention(q, q, q, **REFERENCE).sum())(q)


def check_ranks_start_afresh_beside_what_earlier_workers_left_in_the_store():
    """One rank has died within a call that the others had begun, and all have been started again."""
    x = torch.full((1, 2), float(dist.get_rank()))
    whole = gather_sequence(x)
    if dist.get_rank():
        with pytest.raises(RuntimeError), agreement.agreeing("gather_sequence", None, x):
            raise RuntimeError("lost")
    agreement._turns.clear()
    assert torch.equal(gather_sequence(x), whole)


def check_ranks_that_disagree_all_get_an_error():
    q, last = randn(2, 4, 2, 8), dist.get_rank() == dist.get_world_size() - 1
    usual = {"q": q, "k": q, "v": q, "window": (3, 0)} | REFERENCE
    for change, words in (
        (dict.fromkeys("qkv", q[:1]), r"has q=\(1, 4, 2, 8\)"),
        (dict.fromkeys("qkv", q.float()), "float32"),
        ({"causal": True}, "has causal=True"),
        ({"scale": 2}, "has scale=2"),
        ({"sinks": randn(2)}, "has sinks=None"),
        ({"v": leaf(q)}, "has requires_grad=True"),
        ({"q": q[:, :3]}, "even lengths"),
    ):
        with pytest.raises(ValueError, match=words):
            context_parallel_attention(**usual | (change if last else {}))
    with pytest.raises(ValueError, match="all ranks must call gather_sequence alike"):
        gather_sequence(q[:1] if last else q)
    compare(*randn(3, 1, 8, 2, 8), window=[3, 0] if last else (3, 0))
