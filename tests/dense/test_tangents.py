"""The Hopper forward with tangents."""

import pytest
import torch

import headway
from tests.dense.harness import DEVICE, draw, ints, on_hopper

OPTIONS = {
    "plain": dict,
    "band": lambda: {"window": (150, 3), "q_offset": 9, "q_lengths": ints(200, 70), "kv_lengths": ints(0, 290)},
    "every": lambda: {
        "softcap": 3.0,
        "sinks": torch.ones(4, device=DEVICE),
        "mask": torch.rand(200, 300, device=DEVICE) < 0.7,
        "dropout": 0.2,
        "dropout_seed": ints(3, dtype=torch.int64),
    },
}


@on_hopper
@pytest.mark.parametrize(
    ("kind", "dim", "dtype"),
    [("plain", 128, torch.bfloat16), ("band", 40, torch.float16), ("every", 32, torch.bfloat16)],
    ids=str,
)
def test_against_float64(backend, kind, dim, dtype):
    (point, direction), options = (
        (draw(2, 200, 300, 4, 2, dim, dtype=dtype, seed=n)[:3] for n in (0, 1)),
        OPTIONS[kind](),
    )
    direction[1] = direction[1].transpose(1, 2).contiguous().transpose(1, 2)

    def results(backend, dtype):
        def attend(*qkv):
            given = {name: x.to(dtype) if name == "sinks" else x for name, x in options.items()}
            return headway.attention(*qkv, return_lse=True, backend=backend, **given)

        pairs = torch.func.jvp(attend, *(tuple(x.to(dtype) for x in each) for each in (point, direction)))
        return [x for pair in pairs for x in pair]

    for found, truth in zip(results(backend, dtype), results("reference", torch.float64), strict=True):
        bound = torch.finfo(dtype).eps * truth.nan_to_num(0, 0, 0).abs().max().item() if found.dtype == dtype else 2e-3
        torch.testing.assert_close(found.double(), truth, rtol=0, atol=bound)
