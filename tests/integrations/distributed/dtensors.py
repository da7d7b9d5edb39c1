import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import headway
from headway.integrations.distributed import dtensor
from tests.integrations.distributed.harness import REFERENCE, assert_close, leaf, loss, only_on, randn


@functools.cache
def mesh_of(ndim):
    return init_device_mesh("cpu", (dist.get_world_size(),) if ndim == 1 else (2, 2))


def spread(x, *placements):
    return distribute_tensor(x.detach(), mesh_of(len(placements)), placements, src_data_rank=None)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def compare(given, placements, call=headway.attention, **options):
    """Those of the `given` tensors that have `placements` become DTensors. Returns the output's placements."""
    learned = [name for name in ("q", "k", "v", "bias", "sinks") if name in given]
    theirs = given | {name: leaf(given[name]) for name in learned}
    ours = {name: spread(x, *placements[name]) if name in placements else x for name, x in given.items()}
    ours |= {name: leaf(ours[name]) for name in learned}
    expected, results = (call(**tensors, **options, return_lse=True, **REFERENCE) for tensors in (theirs, ours))
    gathered = tuple(map(whole, results))
    (loss(*expected) + loss(*gathered)).backward()
    what = f"{placements} with {[*given, *options]}"
    assert_close(gathered, expected, what)
    for name in learned:
        assert isinstance(ours[name].grad, DTensor) == (name in placements)
        assert_close(whole(ours[name].grad), theirs[name].grad, f"d{name}, {what}")
    return results[0].placements


def operands(batch=5, heads=8, kv_heads=4):
    return {"q": randn(batch, 6, heads, 8), "k": randn(batch, 7, kv_heads, 8), "v": randn(batch, 7, kv_heads, 4)}


def alike(*placements):
    return dict.fromkeys("qkv", placements)


def check_every_option_follows_the_shards():
    """A batch of 5 divides unevenly, and leaves the last of four ranks with nothing."""
    per_entry = {name: torch.randint(2, 7, (5,)) for name in ("q_lengths", "kv_lengths", "q_offset")}
    full = {"bias": randn(5, 8, 6, 7), "mask": randn(5, 8, 6, 7) > -1, "alibi_slopes": randn(5, 8), "sinks": randn(8)}
    broadcast = {"bias": randn(8, 1, 7), "mask": randn(5, 1, 1, 7) > -1, "alibi_slopes": randn(8)}
    ids = torch.randint(2, (5, 7))
    for axis in (0, 2):
        shard = Shard(axis)
        assert compare(operands() | per_entry | full, alike(shard), causal=True) == (shard,)
        others = {"bias": (Replicate(),), "alibi_slopes": (Shard(0),), "mask": (Shard(0),)}
        assert compare(operands() | broadcast, alike(shard) | others, softcap=3.0) == (shard,)
        for mask in (headway.Mask.from_dense(full["mask"]), headway.Mask.from_segments(ids[:, :6], ids)):
            compare(operands(), alike(shard), mask=mask)
    swapped = {name: x.transpose(1, 2) for name, x in operands().items()}
    assert compare(swapped, alike(Shard(1)), layout="bhsd") == (Shard(1),)
    packed = {name: x[0] for name, x in operands().items()} | {"sinks": randn(8)}
    bounds = {"cu_seqlens_q": torch.tensor([0, 2, 6]), "cu_seqlens_k": torch.tensor([0, 4, 7])}
    assert compare(packed | bounds, alike(Shard(1)), headway.attention_varlen, causal=True) == (Shard(1),)


def check_heads_that_do_not_divide():
    shared = {"q": (Shard(2),), "k": (Replicate(),), "v": (Replicate(),)}
    for kv_heads in (1, 2):
        assert compare(operands(kv_heads=kv_heads), shared) == (Shard(2),)
    assert compare(operands(heads=12, kv_heads=3), alike(Shard(2))) == (Replicate(),)
    assert compare(operands(batch=1), alike(Shard(1)), causal=True) == (Shard(2),)


@only_on(4)
def check_a_mesh_of_two_dimensions():
    extras = {"bias": randn(1, 8, 6, 7), "sinks": randn(8), "kv_lengths": torch.randint(7, (5,))}
    for placements in ((Shard(0), Shard(2)), (Shard(0), Shard(0)), (Shard(2), Shard(2)), (Replicate(), Shard(2))):
        given = alike(*placements) | {"sinks": (Replicate(), Shard(0))}
        assert compare(operands(kv_heads=2) | extras, given) == placements


@only_on(2)
def check_fp8_descales_follow_the_kv_heads():
    for kv_heads in (1, 4):
        given = {name: x.to(torch.float8_e4m3fn) for name, x in operands(kv_heads=kv_heads).items()}
        options = {"q_descale": torch.rand(5, kv_heads), "v_descale": torch.rand(kv_heads), **REFERENCE}
        q, k, v = (DTensor.from_local(x, mesh_of(1), [Replicate()]) for x in given.values())
        q = DTensor.from_local(given["q"].chunk(2, 2)[dist.get_rank()], mesh_of(1), [Shard(2)])
        expected = headway.attention(**given, **options).chunk(2, 2)[dist.get_rank()]
        assert_close(headway.attention(q, k, v, **options).to_local(), expected, "fp8", 1e-2)


@only_on(2)
def check_shards_that_fit_send_nothing():
    for axis in (0, 2):
        q, k, v = (leaf(spread(x, Shard(axis))) for x in operands().values())
        with CommDebugMode() as sent:
            headway.attention(q, k, v, dropout=0.1, **REFERENCE).to_local().sum().backward()
        assert sent.get_total_counts() == 0 and k.grad.placements == k.placements


def check_dropout_differs_between_shards_and_not_between_replicas():
    q, k = randn(2, 4, 8, 4, 8)
    eye = torch.eye(8).double()[:, None].expand(4, 8, 4, 8)  # so the output is the weights
    ways = [(Shard(0),), (Shard(2),)] if dist.get_world_size() == 2 else [(Shard(0), Shard(2)), (Replicate(), Shard(0))]
    for placements in ways:
        torch.manual_seed(dist.get_rank() * (Replicate() in placements))
        v = leaf(spread(eye, *placements))
        out = headway.attention(spread(q, *placements), spread(k, *placements), v, dropout=0.5, **REFERENCE)
        weights = out.full_tensor()
        weights.sum().backward()
        assert len((weights != 0).transpose(1, 2).flatten(0, 1).unique(dim=0)) == 16
        assert_close(v.grad.full_tensor()[..., 0], weights.sum(1).mT, "dv under dropout")
        first = weights.detach().clone()
        dist.broadcast(first, 0)
        assert torch.equal(weights, first)


@only_on(2)
def check_dtensors_compile():
    attend = torch.compile(headway.attention, fullgraph=True, backend="aot_eager", dynamic=False)

    def call(q, **options):
        return (attend if isinstance(q, DTensor) else headway.attention)(q, **options)

    compare(operands() | {"sinks": randn(8)}, alike(Shard(2)) | {"sinks": (Shard(0),)}, call, causal=True)


@only_on(2)
def check_what_has_no_rule_is_named():
    q, k, v = (leaf(spread(x, Shard(2))) for x in operands().values())
    for name, value in (("score_mod", lambda score, b, h, i, j: score * h), ("return_max_score", True)):
        with pytest.raises(NotImplementedError, match=name):
            headway.attention(q, k, v, **{name: value}, **REFERENCE)
    (dq,) = torch.autograd.grad(loss(headway.attention(q, k, v, **REFERENCE).full_tensor()), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dq.full_tensor().square().sum().backward()


@only_on(2)
def check_every_tensor_argument_has_a_rule():
    arguments = torch.ops.headway.attention_backward.default._schema.arguments
    assert {a.name for a in arguments if "Tensor" in str(a.type)} == {*dtensor._OPERANDS, *dtensor._AXES}
    q, k, v = operands().values()
    with pytest.raises(TypeError, match="k must be a DTensor"):
        headway.attention(spread(q, Shard(0)), k, v)
