"""A score function in every kernel, beside the other options, and the gradients of what it reads."""

import pytest
import torch

import headway
from tests.custom.harness import check, failures, run
from tests.dense.harness import (
    DEVICE,
    GPU,
    HALF,
    assert_accurate,
    draw,
    every_backend,
    every_kernel,
    ints,
    recovered_keep,
)
from tests.paged import harness as paged
from tests.paged.harness import normal

LENGTH = 700 if GPU else 70


def relative(table, gate):
    """It reads one table by the distance, and one value for each head."""
    return lambda s, b, h, i, j: s * gate[h] + table[h, (i - j).clamp(-8, 8)]


def relative_tensors(heads=2):
    return {"table": normal(heads, 17, seed=1), "gate": 1 + normal(heads, seed=2) / 4}


@every_backend
@pytest.mark.parametrize("deterministic", [False, True])
def test_learned_tables(backend, deterministic):
    problem = draw(2, LENGTH, LENGTH + 70, kv_heads=1, dim=32)
    results = check(backend, relative, problem, relative_tensors(), causal=True, deterministic=deterministic)
    if deterministic and GPU:
        again = run(backend, relative, problem, relative_tensors(), causal=True, deterministic=True)
        assert all(torch.equal(x, again[name]) for name, x in results.items())


@every_backend
def test_tensors_of_every_rank_dtype_and_stride(backend):
    def make(scalar, by_key, by_row, pair, labels, unused):
        def score_mod(s, b, h, i, j):
            return (
                s * scalar + by_key[b, j] + by_row[i] * s + pair[h, i, j] * (labels[i] != labels[j]) + (unused[h] > 0)
            )

        return score_mod

    tensors = {
        "scalar": normal() / 9 + 1,
        "by_key": normal(2, 40, dtype=HALF),
        "by_row": normal(30, dtype=torch.float64) / 9,
    }
    tensors |= {"pair": normal(40, 2, 30, seed=1).permute(1, 2, 0), "labels": (ints(*range(80)) % 6)[::2].byte()}
    results = check(backend, make, draw(2, 30, 40, dim=32), tensors | {"unused": normal(2)})
    assert not results["dunused"].any()


@every_backend
def test_it_comes_after_the_cap_and_the_bias(backend):
    """The bias hides keys, and a whole row, that the function would bring back."""
    bias = normal(2, 40, 48, dtype=HALF)
    bias[:, 7] = bias[..., 5::3] = torch.finfo(HALF).min
    options = {"bias": bias, "softcap": 3.0, "sinks": normal(2), "mask": normal(40, 48, seed=3) > -1, "window": (30, 4)}
    options |= {"q_lengths": ints(40, 9), "kv_lengths": ints(31, 48), "q_offset": 3}
    check(backend, lambda: lambda s, *_: 4 * torch.sin(s), draw(2, 40, 48, dim=32), **options)


@every_backend
def test_what_it_gives_at_hidden_keys_does_not_matter(backend):
    """There it is NaN, and so is its derivative, and its index is out of range."""

    def make(table):
        return lambda s, b, h, i, j: s * torch.sqrt(i - j + 0.5) / 4 + table[i - j] + (LENGTH - 0.5 - i).log()

    check(backend, make, draw(1, LENGTH, dim=32), {"table": normal(9)}, window=(8, 0))


@every_backend
def test_rows_that_it_hides_or_sinks_far(backend):
    def make():
        return lambda s, b, h, i, j: torch.where(i == 3, -torch.inf, torch.where(i == 5, -(2.0**30), s))

    results = run(backend, make, problem := draw(1, 20, dim=32))
    assert not results["out"][:, 3].any() and (results["lse"][..., 3] == -torch.inf).all()
    level = lambda: lambda s, b, h, i, j: torch.where(i == 3, -torch.inf, torch.where(i == 5, 0, s))  # noqa: E731
    del results["lse"]
    assert not failures(results, level, problem)


@every_kernel
def test_splits(backend):
    problem, plan = draw(1, 20, 300, dim=32), headway.explain
    whole = plan(*problem[:3], score_mod=relative(**relative_tensors()), backend=backend)
    pinned = "+".join(tiling._replace(splits=2, rounds=1).name for tiling in (whole.forward, *whole.backward))
    assert not failures(
        run(backend, relative, problem, relative_tensors(), plan=pinned), relative, problem, relative_tensors()
    )


@every_backend
def test_packed_rows_and_keys_count_within_their_sequence(backend):
    def make(table):
        return lambda s, b, h, i, j: s + table[b, i, j]

    def attend(*qkv, q_lengths, kv_lengths, **options):
        rows, keys = (
            torch.arange(x.shape[1], device=DEVICE) < n[:, None]
            for x, n in zip(qkv, (q_lengths, kv_lengths), strict=False)
        )
        q, k, v = (torch.cat([x[0, :2], x[live]]) for x, live in zip(qkv, (rows, keys, keys), strict=True))
        out, lse = headway.attention_varlen(q, k, v, ints(2, 11, 31), ints(2, 32, 37), **options)
        padded = out.new_zeros(qkv[0].shape).index_put((rows,), out[2:])
        return padded, lse.new_full(padded.shape[:3], -torch.inf).index_put((rows,), lse.T[2:]).mT

    lengths = {"q_lengths": ints(9, 20), "kv_lengths": ints(30, 5)}
    check(backend, make, draw(2, 20, 30, dim=32), {"table": normal(2, 20, 30)}, attend, **lengths)


@every_backend
def test_dropout_and_slopes_are_those_of_the_built_in_options(backend):
    problem, slopes = draw(1, 40, dim=32), normal(2).abs() / 9
    dropout = {"dropout": 0.3, "dropout_seed": ints(5, dtype=torch.int64)}
    results = run(backend, lambda: lambda s, *_: 2 * s, problem, alibi_slopes=slopes, **dropout)
    keep = recovered_keep(1, 2, 40, 40, **dropout)
    assert_accurate(results, *problem, scale=2 * 32**-0.5, alibi_slopes=2 * slopes, keep=keep, **dropout)


@every_backend
def test_fp8(backend):
    q, k, v = (x.to(torch.float8_e4m3fn) for x in draw(1, 40, dim=64)[:3])
    out = headway.attention(q, k, v, score_mod=lambda s, *_: s / 2, out_dtype=HALF, backend=backend)
    assert_accurate({"out": out}, q, k, v, None, scale=1 / 16, out_dtype=HALF)


@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_an_index_outside_a_tensor_gives_nan_only_where_it_is_used(backend, dtype):
    q, k, v, _ = draw(1, 20, dim=32)
    table = normal(100).to(dtype)[40:55]

    def spoilt_rows(score_mod, **options):
        out = headway.attention(q, k, v, score_mod=score_mod, backend=backend, **options)
        return out[0, :, 0, 0].isnan().nonzero().flatten().tolist()

    assert spoilt_rows(lambda s, b, h, i, j: s + (table[j] > 0), causal=True) == [15, 16, 17, 18, 19]
    assert spoilt_rows(lambda s, b, h, i, j: s + table[-1 - i] + table[(i == 2).long() << 32]) == [
        2,
        15,
        16,
        17,
        18,
        19,
    ]
    assert spoilt_rows(lambda s, b, h, i, j: torch.where(j < 15, s + table[j], -torch.inf)) == []
    assert spoilt_rows(lambda s, b, h, i, j: s + j // (i - 4)) == [4]
    assert spoilt_rows(lambda s, b, h, i, j: s + table[j] * 2 - table[i + 1], causal=True) == list(range(14, 20))
    assert spoilt_rows(lambda s, b, h, i, j: torch.where(table[j] > 1e9, 0.0, s), causal=True) == list(range(15, 20))
    empty = table[:0]
    assert spoilt_rows(lambda s, b, h, i, j: s + empty[j]) == list(range(20))


@every_backend
def test_an_index_outside_a_tensor_spoils_no_gradient_where_it_is_not_chosen(backend):
    """As for a prefix with a gate of its own. The truth reads inside the tensors."""

    def reading(at):
        def make(gate, table, weight, by_head):
            def score_mod(s, b, h, i, j):
                inner = (
                    (s * gate[at(j, 14)]).tanh() + weight * table[at(i - j + 15, 34)] + s / (2 + gate[at(j, 14)].sin())
                )
                return torch.where(j < 15, inner, s) + torch.where(h < 1, s * by_head[at(h, 0)].log(), 0)

            return score_mod

        return make

    tensors = {"gate": normal(15), "table": normal(35, seed=1), "weight": normal(seed=2), "by_head": normal(1).exp()}
    results = run(backend, reading(lambda x, _: x), problem := draw(1, 20, 60, dim=32), tensors)
    assert not failures(results, reading(lambda x, last: x.clamp(0, last)), problem, tensors)


@every_backend
@pytest.mark.parametrize(("size", "shift", "spoilt"), [(39, 19, []), (38, 19, [19]), (39, 15, []), (39, 20, [19])])
def test_indices_at_the_ends_of_their_tensor(backend, size, shift, spoilt):
    """Only the first are all inside, and go unchecked. Of the third, some are negative."""
    q, k, v, _ = draw(1, 20, dim=32)
    table, at = normal(50)[5 : 5 + size], torch.arange(20, device=DEVICE)
    out = headway.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + table[i - j + shift], backend=backend)
    assert out[0, :, 0, 0].isnan().nonzero().flatten().tolist() == spoilt
    expected = headway.attention(q, k, v, bias=table[(at[:, None] - at + shift).clamp(max=size - 1)], backend=backend)
    torch.testing.assert_close(out[:, :19], expected[:, :19], rtol=0, atol=4e-3)


@pytest.mark.parametrize("backend", paged.BACKENDS)
@pytest.mark.parametrize("queries", [3, [9, 1]])
def test_over_pages_a_row_is_its_position(backend, queries):
    case, slopes = paged.draw([150, 30], queries=queries), normal(2, 4).abs() / 30

    def score_mod(s, b, h, position, j):
        return 3 * torch.tanh(s / 3) - slopes[b, h] * (position - j).abs()

    results = case.attend(backend, score_mod=score_mod, causal=False, q_offset=ints(140, 7))
    assert not case.failures(*results, softcap=3.0, alibi_slopes=slopes, causal=False, q_offset=ints(140, 7))


def test_the_check_fails_on_zeros_and_on_an_index_off_by_one():
    problem, tensors = draw(1, 40, dim=32), relative_tensors()
    results = check("reference", relative, problem, tensors)
    assert set(failures({name: x * 0 for name, x in results.items()}, relative, problem, tensors)) == set(results)

    def shifted(**given):
        return lambda s, b, h, i, j: relative(**given)(s, b, h, i + 1, j)

    assert set(failures(results, shifted, problem, tensors)) == set(results)
