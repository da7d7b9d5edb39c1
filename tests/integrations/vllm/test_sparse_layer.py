"""vLLM's own sparse MLA layer on headway's kernels, held to the accuracy rule.

Every step is padded, and uses metadata that was built once for decodes, as when a CUDA graph is replayed. On a GPU
it is such a replay.
"""

import pytest
import torch

import headway
from headway.testing.accuracy import attention_standards
from tests.dense.harness import HALF
from tests.integrations.vllm import models

pytestmark = pytest.mark.xdist_group("vllm")

# The positions that three requests bring to each step: pieces of prompts, decodes, drafts, and none.
STEPS = [(range(61, 66), range(99, 100), range(2)), (range(66, 67), range(100, 100), range(2, 5))]
LENGTH, TOP_K, SCALE, CACHE_SCALE = 100, 40, 0.1, 0.25


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    models.make("deepseek_v32", folder)
    return str(folder)


def draw(width):
    """Each list has its token's own position, in any place, and gaps among the others."""
    generator = torch.Generator().manual_seed(0)
    q, latents = (torch.randn(3, LENGTH, *shape, generator=generator).to(HALF) for shape in ((4, width), (width,)))
    lists = (torch.rand(3, LENGTH, LENGTH, generator=generator) + torch.eye(LENGTH)).topk(TOP_K).indices
    lists = lists[..., torch.randperm(TOP_K, generator=generator)]
    return q, latents, lists.masked_fill(lists > torch.arange(LENGTH)[:, None], -1).int()


def is_accurate(out, q, latents, lists):
    """Each token is a batch of its own."""
    requests, positions = torch.tensor([(b, at) for step in STEPS for b, span in enumerate(step) for at in span]).T
    seen = (lists[requests, positions, :, None] == torch.arange(LENGTH)).any(1)[:, None, None]
    q, keys = q[requests, positions, :, None], latents[requests, None]
    return attention_standards(q, keys, keys[..., :512], lambda *_: seen, scale=SCALE)["out"].judge(out[:, :, None]).ok


@pytest.mark.parametrize(
    ("cache", "format", "width"), [("auto", None, 576), ("fp8_ds_mla", "fp8_blocks", 576), ("fp8", "fp8", 512)]
)
def test_a_replay_with_other_requests_and_lists(vllm, folder, cache, format, width):
    """The layer has a scale for every cache, which only one of them may use. Scales are powers of two, and so exact."""
    q, latents, lists = draw(width)
    out = vllm("sparse_layers.attend", folder, q, latents, lists, STEPS, cache, CACHE_SCALE, SCALE)
    if format:
        assert not is_accurate(out, q, latents, lists)
        scale = {"scale": torch.tensor([CACHE_SCALE])} if format == "fp8" else {}
        latents = headway.dequantize_latents(*headway.quantize_latents(latents, format, **scale), HALF)
    assert is_accurate(out, q, latents, lists)
    assert not is_accurate(out, q, latents, lists[..., :-1])


def test_the_host_reads_no_value_and_so_any_batch_may_be_a_graph(vllm, folder):
    assert vllm("sparse_layers.attend_without_values", folder) == ((8, 4 * 512), 1, "ALWAYS")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"dtype": "float32"}}, "dtype not supported"),
        ({"settings": {"kv_cache_dtype": "fp8_e5m2"}}, "kv_cache_dtype not supported"),
        ({"settings": {"block_size": 16}}, "block_size not supported"),
        ({"settings": {"kv_cache_dtype": "fp8_ds_mla"}, "rope": 0}, "fp8_ds_mla.* with latents of 512 . 0"),
        ({"settings": {"attention_config": {"mla_prefill_backend": "CUSTOM"}}}, "mla_prefill_backend"),
        ({"changes": {"attention_config.sparse_mla_shard_q_mode": "fuse_sp"}}, "sparse_mla_shard_q_mode=.fuse_sp"),
        ({"changes": {"parallel_config.prefill_context_parallel_size": 2}}, "prefill_context_parallel_size=2"),
        ({"changes": {"parallel_config.decode_context_parallel_size": 2}}, "decode_context_parallel_size=2|DCP"),
        ({"sinks": torch.zeros(4)}, "sinks"),
        ({"rope": 32}, "head_size not supported"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_layer_is_not_made(vllm, folder, options, message):
    with pytest.raises(RuntimeError, match=f"ValueError: .*({message})"):
        vllm("sparse_layers.construct", folder, **options)


def test_a_layer_with_no_indexer_is_made(vllm, folder):
    assert vllm("sparse_layers.construct", folder, sinks=None) == "HeadwaySparseImpl"
