"""vLLM's own layer classes on headway's kernels, held to the accuracy rule.

Every step is padded, and uses metadata that was built once for decodes, as when a CUDA graph is replayed. On a GPU
it is such a replay.
"""

import pytest
import torch

from headway.testing.accuracy import attention_standards
from tests.dense.harness import HALF

pytestmark = pytest.mark.xdist_group("vllm")

# How many tokens each of three requests brings to each step: pieces of prompts, decodes, drafts, and none.
STEPS = [(35, 1, 0), (31, 1, 17), (1, 4, 0)]
WHOLE = [(33, 3, 17)]
SLOPES, SINKS = [0.5, 0.25, 0.06, 0.01], torch.tensor([2.0, -1.0, 0.5, 3.0])


def draw(dtype=HALF, length=72):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(3, length, heads, 32, generator=generator).to(dtype) for heads in (4, 2, 2)]


def is_accurate(out, q, k, v, steps, causal=True, window=None, slopes=None, **options):
    """`window` is vLLM's. With no causal mask, a row sees the keys that had come by the end of its step."""
    counts = torch.tensor(steps).T
    reach = torch.zeros(q.shape[:2], dtype=torch.int64)
    for row, own in zip(reach, counts, strict=True):
        row[: own.sum()] = own.cumsum(0).repeat_interleave(own)

    def seen(rows, keys):
        band = ((keys <= rows) | (not causal)) & ((rows - keys).abs() < (window or torch.inf))
        return band & (keys < reach[:, None, rows])

    if slopes:
        options["alibi"] = lambda rows, keys: torch.tensor(slopes)[:, None, None] * (rows - keys).abs()
    out, q, k, v = (x.transpose(1, 2) for x in (out, q, k, v))
    return attention_standards(q, k, v, seen, **options)["out"].judge(out).ok


@pytest.mark.parametrize("order", [(1, 0, 3, 2, 4), (0, 2, 1, 3, 4)], ids=str)
def test_a_replay_with_longer_queries_in_any_layout(vllm, llama, order):
    q, k, v = draw()
    out = vllm("layers.attend", llama, q, k, v, STEPS, runner={"order": order})
    assert is_accurate(out, q, k, v, STEPS)
    assert not is_accurate(out, q, k, v, STEPS, causal=False) and not is_accurate(out * 0, q, k, v, STEPS)


@pytest.mark.parametrize("kind", ["decoder", "decoder with no causal mask", "encoder", "invariant encoder"])
def test_every_option_at_once(vllm, llama, kind):
    (q, k, v), encoder, causal = draw(), kind.endswith("encoder"), kind == "decoder"
    steps, both = WHOLE if encoder else STEPS, {"scale": 0.3, "sinks": SINKS.to(HALF)}
    theirs = {"per_layer_sliding_window": 9, "logits_soft_cap": 2.5, "alibi_slopes": SLOPES}
    how = {"encoder": encoder, "invariant": "invariant" in kind, "runner": {"causal": causal}}
    out = vllm("layers.attend", llama, q, k, v, steps, **both, **theirs, **how)
    right = both | {"causal": causal, "window": 9, "softcap": 2.5, "slopes": SLOPES}
    assert is_accurate(out, q, k, v, steps, **right)
    wrong = [
        ("window", 8),
        ("window", 10),
        ("causal", not causal),
        ("softcap", None),
        ("slopes", None),
        ("sinks", None),
    ]
    for name, value in wrong:
        assert not is_accurate(out, q, k, v, steps, **right | {name: value}), name


@pytest.mark.parametrize(
    ("cache", "dtype", "scales"),
    [
        ("fp8", torch.float8_e4m3fn, {"k": 2**-8, "v": 4.0}),  # the largest keys saturate
        ("fp8_e4m3", torch.float8_e4m3fn, {"k": [0.5, 2**-8], "v": [2**-8, 2.0], "q": 0.25}),
        ("fp8_e5m2", torch.float8_e5m2, {"k": 0.5, "v": 2.0}),
    ],
)
def test_an_fp8_cache_with_the_layers_scales(vllm, llama, cache, dtype, scales):
    """Scales are powers of two, so that the stored values are exact in 16 bits. With one for q, q comes in fp8."""
    tensors, scales = dict(zip("qkv", draw(), strict=True)), {name: torch.tensor(x) for name, x in scales.items()}
    runner = {"q_dtype": dtype} if "q" in scales else {}
    out = vllm("layers.attend", llama, *tensors.values(), STEPS, cache=cache, scales=scales, runner=runner)
    assert not is_accurate(out, *tensors.values(), STEPS)
    for name, scale in scales.items():
        scale, largest = scale.view(-1, 1), torch.finfo(dtype).max
        tensors[name] = ((tensors[name].float() / scale).clamp(-largest, largest).to(dtype).float() * scale).to(HALF)
    assert is_accurate(out, *tensors.values(), STEPS)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("encoder", [False, True])
def test_the_host_reads_no_value_and_so_any_batch_may_be_a_graph(vllm, llama, encoder, invariant):
    assert vllm("layers.attend_without_values", llama, invariant, encoder=encoder) == ((56, 128), 1, "ALWAYS")
