"""vmap, torch.func, batched gradients and derivatives beyond the first."""

import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.func import grad, vmap
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import headway
from headway import Mask
from headway.compat.sdpa import scaled_dot_product_attention as sdpa
from headway.dense import higher, passes, reference
from headway.testing import accuracy
from tests.dense.harness import DEVICE, GPU, HALF, draw, ints, on_hopper, recovered_keep, visibility
from tests.dense.test_masks import bools
from tests.transforms import PROGRAMS, assert_accurate, loss_of, pattern, peak_bytes, per_sample, samples_of, verdicts

every_backend = pytest.mark.parametrize("backend", [None] * GPU + ["triton", "reference"])
B, LQ, LK, H = 2, 7, 10, 4
BAND = ("causal", "window", "q_offset", "q_lengths", "kv_lengths")
second = PROGRAMS["second"]


@pytest.fixture(autouse=True)
def several_pieces(monkeypatch, request):
    if "memory" not in request.node.name:
        monkeypatch.setattr(higher, "_SCORES", 1)
        monkeypatch.setattr(higher, "_ROWS", 4)


def define(q, k, v, *, mask=None, bias=None, sinks=None, softcap=None, alibi_slopes=None, keep=None, **options):
    """The accuracy rule's definition, in the inputs' dtype."""
    q, k, v = (x.transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    q_len, kv_len = q.shape[2], k.shape[2]
    rows, keys = torch.arange(q_len, device=DEVICE)[:, None], torch.arange(kv_len, device=DEVICE)
    seen = visibility(q_len, kv_len, **{name: options[name] for name in BAND if name in options})(rows, keys)
    seen = seen if mask is None else seen & mask
    distances = None if alibi_slopes is None else alibi_slopes[..., None, None] * (rows + kv_len - q_len - keys).abs()
    x = SimpleNamespace(seen=seen, softcap=softcap, bias=bias, distances=distances, sinks=sinks)
    p, lse = accuracy._softmax(x, accuracy._scores(x, q @ k.mT * options.get("scale", q.shape[-1] ** -0.5))[0])
    return ((p if keep is None else p * keep.to(p.dtype)) @ v).transpose(1, 2), lse


def defined(**options):
    return lambda inputs: define(**inputs, **options)


def ours(backend, **options):
    return lambda inputs: headway.attention(**inputs, **options, return_lse=True, backend=backend)


def problem(batch=B, dtype=torch.float32, heads=H, **shapes):
    inputs = dict(zip("qkv", draw(batch, LQ, LK, heads, heads // 2, 16, 8, dtype), strict=False))
    return inputs | {name: pattern(torch.zeros(shape, dtype=dtype, device=DEVICE)) for name, shape in shapes.items()}


def dropping(batch=B, heads=H):
    options = {"dropout": 0.25, "dropout_seed": ints(5, dtype=torch.int64)}
    return options, {
        "keep": recovered_keep(batch, heads, LQ, LK, **options).double().bool() / torch.tensor(0.75).double()
    }


def with_blind_rows():
    mask = bools(B, 1, LQ, LK)
    mask[:, :, 2] = False
    return mask


@every_backend
@pytest.mark.parametrize("program", PROGRAMS)
def test_every_program_with_every_option(backend, program):
    options = {"causal": True, "softcap": 2.0, "alibi_slopes": ints(1, 2) / 8, "mask": with_blind_rows()[:1]}
    (given, known), inputs = dropping(1, 2), problem(1, heads=2, bias=(2, LQ, LK), sinks=(2,))
    assert_accurate(PROGRAMS[program], ours(backend, **options, **given), defined(**options, **known), inputs)


@every_backend
@pytest.mark.parametrize("program", PROGRAMS)
def test_every_program_with_samples_in_one_call(backend, program):
    inputs = problem(1, heads=2, bias=(2, LQ, LK), sinks=(2,))
    assert_accurate(PROGRAMS[program], ours(backend, causal=True), defined(causal=True), inputs)


OPTIONS = {
    "plain": lambda: ({}, {}),
    "window": lambda: ({"window": (2, 1), "q_offset": -3, "scale": 0.4}, {}),
    "lengths": lambda: (
        {"q_lengths": ints(5, 7), "kv_lengths": ints(10, 0), "causal": True, "q_offset": ints(1, 3)},
        {},
    ),
    "mask": lambda: ({"mask": with_blind_rows()}, {}),
    "bias of keys": lambda: ({"alibi_slopes": ints(*range(B * H)).view(B, H) / 16}, {"bias": (B, 1, 1, LK)}),
    "sinks": lambda: ({"kv_lengths": ints(0, 6), "softcap": 1.5}, {"sinks": (H,), "bias": (LQ, LK)}),
}


@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize("case", OPTIONS)
def test_second_derivatives(backend, dtype, case):
    options, shapes = OPTIONS[case]()
    assert_accurate(second, ours(backend, **options), defined(**options), problem(dtype=dtype, **shapes))


@pytest.mark.parametrize("program", ["second", "batched gradients"])
def test_the_check_fails_on_zeros_and_on_a_mask_that_is_off_by_one(program):
    def zeros(function, inputs):
        return tree_map(lambda x: x * (function is definition), PROGRAMS[program](function, inputs))

    definition, inputs = defined(causal=True), problem(dtype=HALF)
    for run, options in ((zeros, {}), (PROGRAMS[program], {"q_offset": LK - LQ + 1})):
        assert not any(
            x.ok for x in verdicts(run, ours("reference", causal=True, **options), definition, inputs).values()
        )


@every_backend
@pytest.mark.parametrize("program", ["second", "batched gradients", "vmap of vjp"])
@pytest.mark.parametrize("result", [0, 1], ids=["out", "lse"])
def test_one_result_alone(backend, program, result):
    def only(function):
        return lambda inputs: (function(inputs)[result] + 0 * inputs["v"].square().sum(),)

    assert_accurate(PROGRAMS[program], only(ours(backend)), only(defined()), problem(1, heads=2))


@pytest.mark.parametrize("program", ["second", "batched gradients", "jacrev of jacrev"])
def test_the_drop_in(program):
    def function(inputs):
        return (sdpa(*(inputs[name].transpose(1, 2) for name in "qkv"), enable_gqa=True).transpose(1, 2),)

    assert_accurate(PROGRAMS[program], function, lambda inputs: define(**inputs)[:1], problem())


def launches(program, function, inputs):
    with (
        mock.patch.object(passes, "forward", wraps=passes.forward) as forwards,
        mock.patch.object(passes, "backward", wraps=passes.backward) as backwards,
    ):
        program(function, inputs)
    return forwards.call_count, backwards.call_count


@every_backend
@pytest.mark.parametrize(
    ("batch", "shapes", "others", "mapped", "calls"),
    [
        (B, {}, "", "q k v", (1, 1)),
        (B, {}, "kv_lengths", "q", (1, 1)),
        (B, {}, "kv_lengths mask", "kv_lengths mask", (1, 1)),
        (B, {}, "mask", "k", (1, 1)),
        (1, {"bias": (LQ, LK)}, "mask", "q", (1, 1)),
        (B, {"bias": (H, LQ, LK), "sinks": (H,)}, "kv_lengths", "q bias sinks", (1, 1)),
        (B, {"bias": (B, 1, 1, LK)}, "", "bias", (1, 1)),
        (B, {"bias": (LQ, LK)}, "", "v", (1, 2)),
        (B, {"sinks": (H,)}, "kv_lengths", "sinks kv_lengths", (2, 2)),
    ],
    ids=str,
)
def test_per_sample_gradients(backend, batch, shapes, others, mapped, calls):
    extras = {"kv_lengths": ints(0, 8)[-batch:], "mask": with_blind_rows()[:batch]}
    inputs, axes = samples_of(problem(batch, **shapes) | {x: extras[x] for x in others.split()}, mapped.split())
    assert_accurate(per_sample(axes), ours(backend), defined(), inputs)
    assert launches(per_sample(axes), ours("reference"), inputs) == calls


@on_hopper
@pytest.mark.parametrize("shapes", [{}, {"sinks": (2,)}], ids=["sequences", "heads"])
def test_hopper_takes_keys_that_the_samples_share(backend, shapes):
    inputs, axes = samples_of(problem(1, HALF, 2, **shapes), ["q"])
    assert_accurate(per_sample(axes), ours(backend, causal=True), defined(causal=True), inputs)


def test_batched_gradients_take_one_call():
    assert launches(PROGRAMS["batched gradients"], ours("reference"), problem()) == (1, 1)


@every_backend
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_nested_vmaps_under_autograd(backend, layout):
    def attend(q, k, v, **others):
        turn = (lambda x: x) if layout == "bshd" else lambda x: x.transpose(1, 2)
        out, lse = headway.attention(*map(turn, (q, k, v)), **others, layout=layout, return_lse=True, backend=backend)
        assert out.is_contiguous()
        return turn(out), lse

    def mapped(function):
        def one(x, slopes):
            return function(**x, alibi_slopes=slopes)

        return lambda x: vmap(vmap(one, (inner[0], None)), (outer[0], 0))(x, ints(1, 2, 3, 4).view(2, 2) / 8)

    inputs, inner = samples_of(problem(1, heads=2, sinks=(2,)), ["q", "sinks"])
    inputs, outer = samples_of(inputs, ["q", "k"])
    assert_accurate(second, mapped(attend), mapped(define), inputs)


def test_no_samples():
    inputs = problem()
    for options in ({}, dropping()[0]):
        out, lse = vmap(ours("reference", **options))(tree_map(lambda x: x[None][:0], inputs))
        assert (out.shape, lse.shape) == ((0, B, LQ, H, 8), (0, B, H, LQ))


def test_fp8_under_vmap():
    inputs = {name: x.to(torch.float8_e4m3fn) for name, x in problem().items()}
    descales = ints(1, 2, 3) / 4
    results = vmap(lambda x: headway.attention(**inputs, k_descale=x))(descales)
    torch.testing.assert_close(results, torch.stack([headway.attention(**inputs, k_descale=x) for x in descales]))


CU_Q, CU_K = (1, 3, 3, 6), (0, 4, 6, 9)


def packed(backend, **options):
    def function(inputs):
        given = {"cu_seqlens_q": ints(*CU_Q), "cu_seqlens_k": ints(*CU_K)} | inputs | {x: inputs[x][0] for x in "qkv"}
        out, lse = headway.attention_varlen(**given, **options, return_lse=True, backend=backend)
        return out[CU_Q[0] : CU_Q[-1]], lse[:, CU_Q[0] : CU_Q[-1]]

    return function


def packed_definition(inputs):
    parts = []
    for rows, keys in zip(itertools.pairwise(CU_Q), itertools.pairwise(CU_K), strict=True):
        q, k, v = (inputs[name][:, slice(*at)] for name, at in zip("qkv", (rows, keys, keys), strict=True))
        bias = inputs["bias"][:, : q.shape[1], : k.shape[1]]
        parts.append(define(q, k, v, bias=bias, sinks=inputs["sinks"], causal=True))
    return torch.cat([out[0] for out, _ in parts]), torch.cat([lse[0] for _, lse in parts], 1)


@every_backend
@pytest.mark.parametrize("program", ["second", "batched gradients", "jacrev of jacrev", "per sample"])
def test_packed(backend, program):
    inputs, run = problem(1, heads=2, bias=(2, 3, 4), sinks=(2,)), PROGRAMS.get(program)
    if run is None:
        inputs, axes = samples_of(inputs, ["q", "v", "bias"])
        run = per_sample(axes)
        assert launches(run, packed("reference"), inputs) == (1, 1)
    assert_accurate(run, packed(backend, causal=True), packed_definition, inputs)


def test_packed_samples_with_boundaries_of_their_own():
    inputs, boundaries = problem(1), torch.stack([ints(*CU_K), ints(1, 2, 2, 10)])
    function = lambda cu: packed("reference")(inputs | {"cu_seqlens_k": cu})[0]  # noqa: E731
    assert torch.equal(vmap(function)(boundaries), torch.stack([*map(function, boundaries)]))


@every_backend
@pytest.mark.parametrize("kind", ["segments", "ranges", "dense", "stacked", "shared"])
def test_a_mask_for_each_sample(backend, kind):
    def truth(ids):
        keys = torch.arange(LK, device=DEVICE)
        seen = (ids[:, :LQ, None] <= keys) & (keys < 3 * ids[:, :LQ, None])
        return (seen if kind == "ranges" else ids[:, :LQ, None] == ids[:, None])[:, None]

    def make(ids):
        if kind == "ranges":
            return Mask.from_ranges(ids[:, :LQ], 3 * ids[:, :LQ])
        return Mask.from_dense(truth(ids)) if kind in ("dense", "shared") else Mask.from_segments(ids[:, :LQ], ids)

    def function(inputs):
        given = {name: inputs[name] for name in "qkv"}
        if kind == "stacked":
            return ours(backend, mask=tree_map(lambda x: x[inputs["index"]], stack))(given)
        return ours(backend, mask=make(ids if kind == "shared" else inputs["ids"]))(given)

    def definition(inputs):
        return define(*(inputs[name] for name in "qkv"), mask=truth(ids if kind == "shared" else inputs["ids"]))

    ids = torch.arange(B * LK, device=DEVICE).view(B, LK) // 3 % 3
    inputs, axes = samples_of(problem(heads=2) | {"ids": ids}, ["q", "ids"])
    stack = tree_map(lambda *x: torch.stack(x), *map(make, inputs["ids"].unbind(-1)))
    assert_accurate(per_sample((axes[0] | {"index": 0},)), function, definition, inputs | {"index": ints(0, 1).long()})


def test_a_mask_that_served_a_transform_serves_a_plain_call():
    start, inputs = torch.arange(LQ, device=DEVICE)[None], problem(1, heads=2)
    function = ours("triton", mask=Mask.from_ranges(start, start + 2))
    for program in (PROGRAMS["grad"], second):
        assert_accurate(program, function, defined(window=(0, 1), q_offset=0), inputs)


@every_backend
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_the_randomness(backend, randomness):
    """With equal scores and the identity for V, the output is the weights that were kept, and dV follows from it."""
    q, v = torch.zeros(1, 16, 1, 16, device=DEVICE), torch.eye(16, device=DEVICE)[None, :, None]

    def one(v):
        out, pull = torch.func.vjp(lambda v: headway.attention(q, q, v, dropout=0.5, backend=backend), v)
        return out[0, :, 0], pull(pattern(out))[0][0, :, 0]

    for outs, dvs in (
        vmap(one, randomness=randomness)(v.expand(3, *v.shape)),
        vmap(lambda _: one(v), randomness=randomness)(ints(0, 0, 0)),
    ):
        assert len(outs.unique(dim=0)) == (1 if randomness == "same" else 3) and 0.3 < (outs == 0).float().mean() < 0.7
        torch.testing.assert_close(dvs, outs.mT @ pattern(outs[0]))
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(one)(v[None])


@every_backend
def test_hidden_data_has_zeros_in_every_derivative(backend):
    options = {"q_lengths": ints(5, 7), "kv_lengths": ints(6, 0), "softcap": 3.0}
    clean, spoiled = problem(heads=2), problem(heads=2)
    hidden = {"q": (0, slice(5, None)), "k": (0, slice(6, None)), "v": (0, slice(6, None))}
    for name, at in hidden.items():
        spoiled[name][at], spoiled[name][1] = torch.nan, 1e30
    for program in ("second", "third", "hvp"):
        expected, results = (tree_leaves(PROGRAMS[program](ours(backend, **options), x)) for x in (clean, spoiled))
        torch.testing.assert_close(results, expected)
        assert not any(x[1].any() or x[at].any() for x, at in zip(results, hidden.values(), strict=True))


def test_a_nan_spoils_its_own_sequence_and_no_other():
    def penalty(inputs):
        function = packed("reference")
        return grad(lambda x: sum(y.square().sum() for y in grad(loss_of(function))(x).values()))(inputs)

    clean, spoiled = problem(1), problem(1)
    spoiled["k"][0, CU_K[0]] = torch.nan
    expected, results = penalty(clean), penalty(spoiled)
    for name, cu in zip("qkv", (CU_Q, CU_K, CU_K), strict=True):
        torch.testing.assert_close(results[name][0, cu[1] :], expected[name][0, cu[1] :])
        assert results[name][0, cu[0] : cu[1]].isnan().all()


def test_a_bias_that_hides_rows_or_is_huge():
    """Row 0 sees nothing. Row 1's scores round to its bias, so it is a mean of V, as it is with a query of zeros."""
    inputs, bias = problem(), torch.zeros(LQ, LK, device=DEVICE)
    inputs["q"][:, 1], bias[0], bias[1] = 0, -torch.inf, -1e9

    def lse_as_it_is(function):
        return lambda x: (function(x)[0], function(x)[1][..., 2:])

    definition = defined(mask=bias > -torch.inf)
    assert_accurate(second, lse_as_it_is(ours("reference", bias=bias)), lse_as_it_is(definition), inputs)


@pytest.mark.parametrize(("q_len", "kv_len"), [(0, 3), (3, 0)])
def test_no_rows_or_no_keys(q_len, kv_len):
    inputs = dict(zip("qkv", draw(1, q_len, kv_len, dim=8, dtype=torch.float32), strict=False))
    assert_accurate(second, ours(None), defined(), inputs | {"sinks": ints(1, 2) / 4})


def test_against_finite_differences():
    inputs = problem(1, torch.float64, 2, bias=(LK,), sinks=(2,))

    def function(*tensors):
        return ours("reference", causal=True, softcap=2.0)(dict(zip(inputs, tensors, strict=True)))

    leaves = [x.requires_grad_() for x in inputs.values()]
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True, check_batched_grad=True)


def test_second_derivatives_under_autocast_and_checkpointing():
    def program(function, inputs):
        with torch.autocast(DEVICE, HALF, enabled=function is not definition):
            return second(lambda x: checkpoint(function, x, use_reentrant=False), inputs)

    definition = defined()
    assert_accurate(program, ours("triton"), definition, problem(1, HALF, 2))


@pytest.mark.parametrize("program", ["per sample", "grad of grad"])
def test_compiled(program):
    inputs, axes = samples_of(problem(sinks=(H,)), ["q"] * (program == "per sample"))
    run = PROGRAMS.get(program) or per_sample(axes)
    torch.compiler.reset()
    compiled, definition = torch.compile(run, fullgraph=True, backend="aot_eager"), defined(causal=True)
    assert_accurate(
        lambda f, x: (run if f is definition else compiled)(f, x), ours(None, causal=True), definition, inputs
    )


def test_what_has_no_gradient_is_an_error_under_vmap():
    slopes, inputs = torch.ones(3, H, device=DEVICE, requires_grad=True), problem()
    with pytest.raises(NotImplementedError, match="alibi_slopes has no gradient"):
        vmap(lambda x: headway.attention(**inputs, alibi_slopes=x))(slopes)
    with pytest.raises(NotImplementedError, match="no backward for fp8"):
        vmap(lambda x: headway.attention(x, x, x))(inputs["q"][None].requires_grad_().to(torch.float8_e5m2))


@pytest.mark.parametrize("program", ["second", "batched gradients", "per sample"])
def test_memory_is_linear_in_length(program, monkeypatch):
    monkeypatch.setattr(higher, "_SCORES", 2**15)
    monkeypatch.setattr(reference, "_PIECE", 2**15)
    backend = None if GPU else "reference"  # the interpreter would take minutes

    def peak(length):
        inputs = dict(zip("qkv", draw(1, length, heads=1, dim=16, dtype=torch.float32), strict=False))
        ids = torch.arange(length, device=DEVICE)[None] // 1000
        function, run = ours(backend, mask=Mask.from_segments(ids, ids), softcap=5.0), PROGRAMS.get(program)
        if run is None:
            inputs, axes = samples_of(inputs, ["q"])
            run = per_sample(axes)
        return peak_bytes(lambda: run(function, inputs))

    short, long = peak(1024), peak(2048)
    assert long < 2.2 * short and long < 2048**2 * 4
