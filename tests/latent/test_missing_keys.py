"""A key that is not in the cache, a token with no slot, and NaN never pass unnoticed."""

import subprocess
import sys

import pytest
import torch

import headway
from tests.compiling import ROOT
from tests.latent.harness import GPU, HALF, draw, every_backend, every_format, ints, normal, same_bits

# On a GPU, enough rows for each of the Hopper kernels.
both_kernels = pytest.mark.parametrize("heads", [16, 64] if GPU else [4])
on_the_host = pytest.mark.skipif(GPU, reason="needs tensors on the CPU")


def assert_spoilt(results, clean, sequences):
    """Those sequences are NaN, and the others have the bits that they have in `clean`."""
    others = [b for b in range(len(clean[0])) if b not in sequences]
    for result, expected in zip(results, clean, strict=True):
        assert result[sequences].isnan().all() and not expected.isnan().any()
        assert same_bits(result[others], expected[others])


@every_backend
@every_format
@both_kernels
@pytest.mark.usefixtures("unread_indices")
def test_a_page_outside_the_cache_gives_nan(backend, format, heads):
    case = draw([130, 70, 5, 3, 65, 9], format, heads=heads)
    clean, table = case.decode(backend), case.options["block_table"]
    table[0, 1], table[2, 0], table[3, 0], table[4, 1] = -1, len(case.cache), -(2**31), 2**31 - 1
    assert_spoilt(case.decode(backend), clean, [0, 2, 3, 4])


@every_backend
@pytest.mark.parametrize("layout", [64, "contiguous"])
@pytest.mark.usefixtures("unread_indices")
def test_a_length_beyond_the_room_gives_nan_to_every_query(backend, layout):
    case = draw([64, 64, 64, 64], layout=layout, heads=4, queries=3)
    if layout == "contiguous":
        case.cache = case.cache[:, :64]
    else:
        case.options["block_table"] = case.options["block_table"][:, :1]
    case.lengths, case.keys = ints([65, 64, 2**31 - 1, -5]), [case.keys[1], case.keys[3][:0]]
    out, lse = case.decode(backend)
    assert out[::2].isnan().all() and lse[::2].isnan().all()
    case.q = case.q[1::2]
    case.judge(out[1::2], lse[1::2])


@every_backend
@pytest.mark.usefixtures("unread_indices")
def test_a_start_outside_a_packed_cache_gives_nan(backend):
    case = draw([5, 5, 5, 5, 0], layout="packed")
    clean, starts = case.decode(backend), case.options["kv_starts"]
    starts[0], starts[2], starts[3], starts[4] = len(case.cache) - 4, -1, 2**31 - 2, -99
    case.cache.nan_to_num_()
    assert_spoilt(case.decode(backend), clean, [0, 2, 3])


@every_backend
@pytest.mark.parametrize(("pages", "entries"), [(0, 1), (1, 0)])
@pytest.mark.usefixtures("unread_indices")
def test_keys_in_an_empty_cache_or_table_give_nan(backend, pages, entries):
    q, cache, table = normal(2, 1, 4, 576), normal(pages, 64, 576), ints([[0], [0]])[:, :entries]
    out = headway.mla_decode(q, cache, ints([3, 0]), scale=1.0, block_table=table, backend=backend)
    assert out[0].isnan().all() and not out[1].any()


@on_the_host
@every_backend
@pytest.mark.parametrize(
    ("layout", "name", "at", "value", "words"),
    [
        (64, "block_table", (1, 1), -1, "block_table gives sequence 1 the page -1 for its keys from 64 on"),
        (64, "block_table", (0, 0), 5, "block_table gives sequence 0 the page 5 .* has 5 pages"),
        (64, "kv_lengths", 1, 193, "kv_lengths gives sequence 1 193 keys, but block_table has room for 192"),
        ("contiguous", "kv_lengths", 0, 74, "kv_lengths gives sequence 0 74 keys, but cache has room for 73"),
        ("packed", "kv_starts", 1, -1, "kv_starts and kv_lengths give sequence 1 the tokens -1 to 69"),
        (
            "packed",
            "kv_starts",
            0,
            76,
            "kv_starts and kv_lengths give sequence 0 the tokens 76 to 81, but cache has 80",
        ),
    ],
)
def test_on_the_host_a_missing_key_is_an_error(backend, layout, name, at, value, words):
    case = draw([5, 70], layout=layout)
    (case.options | {"kv_lengths": case.lengths})[name][at] = value
    with pytest.raises(ValueError, match=words):
        case.decode(backend)


@every_backend
@both_kernels
def test_a_nan_query_or_key_gives_nan(backend, heads):
    lengths = [130, 5, 130, 5, 70, 70]
    latents = normal(sum(lengths), 576)
    clean = draw(lengths, heads=heads, latents=latents).decode(backend)
    latents[135:270], latents[409, 575] = torch.nan, torch.nan  # all keys of two sequences, and one of the last
    case = draw(lengths, heads=heads, latents=latents)
    case.q[:2, :, :, 3] = torch.nan
    assert_spoilt(case.decode(backend), clean, [0, 1, 2, 3, 5])


@every_backend
@both_kernels
def test_mxfp4_beyond_float16_is_not_taken_for_a_hidden_key(backend, heads):
    """The first key's score is -1. Unpacked to float16 it would be -inf."""
    latents = torch.zeros_like(normal(2, 576, dtype=torch.float32))
    latents[0, :512], latents[0, 575] = 1, 2.0**16
    data, scale = headway.quantize_latents(latents[None], "mxfp4")
    q = torch.zeros_like(normal(1, 1, heads, 576, dtype=torch.float16))
    q[..., 575] = -(2.0**-10)
    cache = {"cache_scale": scale, "scale": 2.0**-6, "backend": backend}
    out = headway.mla_decode(q, data, ints([2]), **cache)
    assert (out - 1 / (1 + torch.e)).abs().max() < 1e-3 if backend == "reference" else out.isnan().all()


@on_the_host
@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("pages", [2, 0])
def test_on_the_host_a_slot_past_the_end_is_an_error(backend, pages):
    cache = torch.zeros(pages, 4, 576, dtype=HALF)
    with pytest.raises(IndexError, match=f"slots holds 8, but cache has {4 * pages} slots"):
        headway.append_latents(cache, normal(3, 576), ints([1, 8, -1]), backend=backend)
    headway.append_latents(cache, normal(2, 576), ints([-9, -1]), backend=backend)
    assert not cache.any()


APPEND_PAST_THE_END = """
import torch, headway
cache, new = torch.zeros(2, 4, 576, device="cuda"), torch.ones(2, 576, device="cuda")
for last in (7, 8):
    headway.append_latents(cache, new, torch.tensor([-1, last], device="cuda"))
    print("written", int(cache.sum()), flush=True)
"""


@pytest.mark.gpu
def test_on_a_gpu_a_slot_past_the_end_fails_an_assertion():
    """That spoils the process's context."""
    done = subprocess.run([sys.executable, "-c", APPEND_PAST_THE_END], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode != 0 and done.stdout.count("written 576") == 1, done.stdout + done.stderr
    assert "device-side assert" in done.stderr and "one of slots lies past the end" in done.stdout + done.stderr
